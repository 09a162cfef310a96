package vec

import (
	"math"

	"github.com/lockstep/lockstep/internal/prim"
)

// quickFunctions are exact enough for float32, and faster than package math's.
var quickFunctions = [prim.FnCount]func(float64) float64{
	prim.Exp: quickExp,
	prim.Tanh: func(x float64) float64 {
		scale, rest := splitExp(2 * math.Abs(x))
		e := scale*rest + (scale - 1)
		return math.Copysign(e/(e+2), x)
	},
	prim.Sigmoid: func(x float64) float64 { return 1 / (1 + quickExp(-x)) },
	prim.GELU: func(x float64) float64 {
		if x < -prim.GELUFlat {
			return x * 0
		}
		return x / (1 + quickExp(-x*(prim.GELULinear+prim.GELUCubic*x*x)))
	},
	prim.GELUSlope: func(x float64) float64 {
		x = min(max(x, -prim.GELUFlat), prim.GELUFlat)
		e := quickExp(-x * (prim.GELULinear + prim.GELUCubic*x*x))
		gate := 1 / (1 + e)
		return gate * (1 + e*gate*x*(prim.GELULinear+3*prim.GELUCubic*x*x))
	},
}

func quickExp(x float64) float64 {
	scale, rest := splitExp(x)
	return scale*rest + scale
}

// splitExp gives exp(x) as scale·(1 + rest), where scale is a power of two. It
// stops at arguments whose results are far outside the range of float32.
func splitExp(x float64) (scale, rest float64) {
	const (
		limit = 300
		// Adding rounder leaves the nearest integer, with its bias, in the low bits.
		rounder = 3<<51 + 1023
	)
	if x > limit {
		x = limit
	} else if x < -limit {
		x = -limit
	}
	biased := x*math.Log2E + rounder
	r := x - (biased-rounder)*math.Ln2
	// Taylor's series, in pairs of terms so that they can be worked out side by side.
	square := r * r
	tail := (1./2 + r*(1./6)) + square*((1./24+r*(1./120))+square*((1./720+r*(1./5040))+square*(1./40320)))
	return math.Float64frombits(math.Float64bits(biased) << 52), r + square*tail
}
