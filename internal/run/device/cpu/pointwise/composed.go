package pointwise

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// The normal distribution function is sigmoid(x·P(x²)), within 7e-8, where P is
// a minimax fit with these coefficients, highest first. Past the square
// normalFlat the function is within 2e-8 of 0 or 1, and P stays constant.
var normalLogit = [...]float64{
	-3.728620042e-11, 5.554373298e-09, -3.056453803e-07, 8.317184358e-06,
	-1.124119905e-04, -6.124356021e-05, 7.266263281e-02, 1.595770758,
}

const normalFlat = 5.5 * 5.5

// composed writes the float32 functions that have no vector kernel in terms of those that do.
func composed(expr *program.Expr, dtype prim.DType) *program.Expr {
	if dtype != prim.Float32 || !slices.ContainsFunc(expr.Terms, func(t program.Term) bool { return t.Fn == prim.NormalCDF }) {
		return expr
	}
	in, terms := program.NewMap(), make([]int, len(expr.Terms))
	for i, term := range expr.Terms {
		switch term.Fn {
		case prim.Load, prim.Const:
			terms[i] = in.Expr.Term(term)
		case prim.NormalCDF:
			terms[i] = normalCDF(in, terms[term.A])
		default:
			terms[i] = in.Apply(term.Fn, []int{terms[term.A], terms[term.B]}[:term.Fn.Arity()]...)
		}
	}
	for _, result := range expr.Results {
		in.Expr.Results = append(in.Expr.Results, program.Result{Term: terms[result.Term], Reduce: result.Reduce})
	}
	return in.Expr
}

func normalCDF(in *program.Instr, x int) int {
	square := in.Apply(prim.Min, in.Apply(prim.Mul, x, x), in.Const(normalFlat))
	sum := in.Const(normalLogit[0])
	for _, coefficient := range normalLogit[1:] {
		sum = in.Apply(prim.Add, in.Apply(prim.Mul, sum, square), in.Const(coefficient))
	}
	return in.Apply(prim.Sigmoid, in.Apply(prim.Mul, sum, x))
}
