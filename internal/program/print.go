package program

import (
	"fmt"
	"strings"
)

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
	text += fmt.Sprint(o.Shape)
	if !o.IsContiguous() {
		text += fmt.Sprint("/", o.Strides)
	}
	return text
}
