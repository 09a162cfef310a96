package autodiff

import (
	"math"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// isStepFunction reports whether fn is flat wherever it has a slope.
func isStepFunction(fn prim.Fn) bool {
	switch fn {
	case prim.Sign, prim.Ceil, prim.Floor, prim.Less, prim.LessEq, prim.Equal, prim.NotEqual:
		return true
	}
	return false
}

// slope returns dy times the derivative of y, an Apply, by its argument i.
func (d *differentiator) slope(y *ir.Node, i int, dy *ir.Node) *ir.Node {
	x := y.Args[i]
	oneMinus := func(v *ir.Node) *ir.Node { return d.Apply(prim.Sub, d.Fill(v, 1), v) }
	switch y.Fn {
	case prim.Neg:
		return d.Apply(prim.Neg, dy)
	case prim.Abs:
		return d.Mul(dy, d.Apply(prim.Sign, x))
	case prim.Sqrt:
		return d.Apply(prim.Div, d.With(prim.Mul, dy, 0.5), y)
	case prim.Exp:
		return d.Mul(dy, y)
	case prim.Expm1:
		return d.Mul(dy, d.Apply(prim.Exp, x))
	case prim.Log:
		return d.Apply(prim.Div, dy, x)
	case prim.Log1p:
		return d.Apply(prim.Div, dy, d.With(prim.Add, x, 1))
	case prim.Sin:
		return d.Mul(dy, d.Apply(prim.Cos, x))
	case prim.Cos:
		return d.Apply(prim.Neg, d.Mul(dy, d.Apply(prim.Sin, x)))
	case prim.Tanh:
		return d.Mul(dy, oneMinus(d.Mul(y, y)))
	case prim.Sigmoid:
		return d.Mul(dy, y, oneMinus(y))
	case prim.GELU:
		return d.Mul(dy, d.Apply(prim.GELUSlope, x))
	case prim.Softplus:
		return d.Mul(dy, d.Apply(prim.Sigmoid, x))
	case prim.NormalCDF:
		return d.Mul(dy, d.With(prim.Mul, d.Apply(prim.Exp, d.With(prim.Mul, d.Mul(x, x), -0.5)), 1/math.Sqrt(2*math.Pi)))
	case prim.ReLU:
		return d.Apply(prim.ReLUGrad, y, dy)
	}
	return d.binarySlope(y, i, dy)
}

func (d *differentiator) binarySlope(y *ir.Node, i int, dy *ir.Node) *ir.Node {
	x, other := y.Args[i], y.Args[1-i]
	switch {
	case y.Fn == prim.Add, y.Fn == prim.Sub && i == 0:
		return dy
	case y.Fn == prim.Sub:
		return d.Apply(prim.Neg, dy)
	case y.Fn == prim.Mul:
		return d.Mul(dy, other)
	case y.Fn == prim.Div && i == 0:
		return d.Apply(prim.Div, dy, other)
	case y.Fn == prim.Div:
		return d.Apply(prim.Neg, d.Mul(d.Apply(prim.Div, dy, x), y))
	case y.Fn == prim.Pow && i == 0:
		// Where the exponent is 0 it is not lowered, or 0⁰ would have the slope 0·∞.
		lowered := d.Apply(prim.Sub, other, d.With(prim.NotEqual, other, 0))
		return d.Mul(dy, other, d.Apply(prim.Pow, x, lowered))
	case y.Fn == prim.Pow:
		// A base of 0 is read as 1, or its slope would be 0·∞.
		base := d.Apply(prim.Add, other, d.With(prim.Equal, other, 0))
		return d.Mul(dy, y, d.Apply(prim.Log, base))
	case y.Fn == prim.Max, y.Fn == prim.Min: // a tie gives each side half
		share := d.Apply(prim.Sub, d.Apply(prim.Equal, x, y), d.With(prim.Mul, d.Apply(prim.Equal, x, other), 0.5))
		return d.Mul(dy, share)
	}
	panic("autodiff: " + y.Fn.String() + " is not a forward function")
}
