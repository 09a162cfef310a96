package pointwise

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// checkMap refuses a Map that breaks its contract, since no kernel checks bounds.
func checkMap(instr *program.Instr) error {
	expr, first := instr.Expr, instr.Out[0]
	switch {
	case expr == nil || len(expr.Results) != len(instr.Out):
		return errors.New("it needs an expression with one result for each output")
	case len(instr.In)+len(instr.Out) > program.MaxOperands || len(first.Shape) > program.MaxRank:
		return fmt.Errorf("it has more than %d operands or %d axes", program.MaxOperands, program.MaxRank)
	case first.Count() == 0:
		return fmt.Errorf("its shape %v is empty", first.Shape)
	}
	for _, operands := range [...][]program.Operand{instr.In, instr.Out} {
		for _, o := range operands {
			if o.DType() != first.DType() || !slices.Equal(o.Shape, first.Shape) || len(o.Strides) != len(o.Shape) {
				return fmt.Errorf("operand %q is %v%v with strides %v, but the first output is %v%v",
					o.Buffer.Name, o.DType(), o.Shape, o.Strides, first.DType(), first.Shape)
			}
		}
	}
	below := func(index, limit int) bool { return 0 <= index && index < limit }
	for i, t := range expr.Terms {
		if t.Fn >= prim.FnCount || t.Fn == prim.Load && !below(t.A, len(instr.In)) ||
			t.Fn.Arity() > 0 && !below(t.A, i) || t.Fn.Arity() > 1 && !below(t.B, i) {
			return fmt.Errorf("term %d uses something that is not defined before it", i)
		}
	}
	for i, result := range expr.Results {
		if !below(result.Term, len(expr.Terms)) {
			return fmt.Errorf("result %d names no term", i)
		}
	}
	return nil
}
