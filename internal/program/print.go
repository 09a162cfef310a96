package program

import (
	"fmt"
	"iter"
	"strings"
)

// Program is the instructions of one step, in order.
type Program []*Instr

// Operands yields the inputs, then the outputs, with whether each is an output.
func (in *Instr) Operands() iter.Seq2[*Operand, bool] {
	return func(yield func(*Operand, bool) bool) {
		for i := range in.In {
			if !yield(&in.In[i], false) {
				return
			}
		}
		for i := range in.Out {
			if !yield(&in.Out[i], true) {
				return
			}
		}
	}
}

// String prints one instruction a line.
func (p Program) String() string {
	var text strings.Builder
	for _, in := range p {
		fmt.Fprintln(&text, in)
	}
	return text.String()
}

func (in *Instr) String() string {
	name := in.Op.String()
	if in.Expr != nil {
		var fns []string
		for _, term := range in.Expr.Terms {
			if term.Fn.Arity() > 0 {
				fns = append(fns, term.Fn.String())
			}
		}
		name += "(" + strings.Join(fns, " ") + ")"
	}
	return fmt.Sprintf("%v = %s %v", in.Out, name, in.In)
}

func (o Operand) String() string {
	text := o.Buffer.Name
	if o.Offset != 0 {
		text += fmt.Sprint("+", o.Offset)
	}
	if text += fmt.Sprint(o.Shape); !o.IsContiguous() {
		text += fmt.Sprint("/", o.Strides)
	}
	return text
}
