package routines

import (
	"math"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

func (g *gen) add(a, b bundle) bundle  { return g.Apply(simd.Add, a, b) }
func (g *gen) sub(a, b bundle) bundle  { return g.Apply(simd.Sub, a, b) }
func (g *gen) div(a, b bundle) bundle  { return g.Apply(simd.Div, a, b) }
func (g *gen) less(a, b bundle) bundle { return g.Apply(simd.Less, a, b) }
func (g *gen) sqrt(x bundle) bundle    { return g.Apply(simd.Sqrt, x) }
func (g *gen) signs(x bundle) bundle   { return g.Apply(simd.Signs, x) }

// choose takes yes where the mask holds, and no elsewhere.
func (g *gen) choose(mask, yes, no bundle) bundle { return g.Apply(simd.Choose, mask, yes, no) }

// A product just below the least normal number rounds up to it on x86, but Arm
// flushes it to zero first. A reproducible product is therefore computed at twice
// its size, where both round alike, and then halved, which is exact.
func (g *gen) doubles() bool { return g.reproducible && g.Traits().FlushesEarly }

func (g *gen) mul(a, b bundle) bundle {
	if !g.doubles() {
		return g.Apply(simd.Mul, a, b)
	}
	if len(a) < len(b) {
		a, b = b, a
	}
	return g.Apply(simd.Mul, g.Apply(simd.Mul, a, g.add(b, b)), g.constant(0.5))
}

// fused applies one of the ops that multiply a and b, and add c.
func (g *gen) fused(op simd.Op, a, b, c bundle) bundle {
	if !g.doubles() {
		return g.Apply(op, a, b, c)
	}
	return g.Apply(simd.Mul, g.Apply(op, a, g.add(b, b), g.add(c, c)), g.constant(0.5))
}

// mulAdd computes a·b + c over a.
func (g *gen) mulAdd(a, b, c bundle) bundle { return g.fused(simd.Horner, a, b, c) }

// accumulate computes sum + a·b over sum.
func (g *gen) accumulate(sum, a, b bundle) bundle { return g.fused(simd.Accumulate, a, b, sum) }

func (g *gen) signBit() bundle { return g.constant(math.Copysign(0, -1)) }

func (g *gen) abs(x bundle) bundle { return g.Apply(simd.Clear, g.signBit(), x) }

func (g *gen) truth(mask bundle) bundle { return g.choose(mask, g.constant(1), g.constant(0)) }

func (g *gen) sign(x bundle) bundle {
	x, zero := g.Hold(x), g.constant(0)
	return g.sub(g.truth(g.less(zero, x)), g.truth(g.less(x, zero)))
}

func (g *gen) relu(x bundle) bundle {
	x = g.Hold(x)
	return g.choose(g.less(x, g.constant(0)), g.signBit(), g.abs(x))
}

// atLeast and atMost pass a NaN in x on.

func (g *gen) atLeast(x bundle, limit float64) bundle {
	return g.Apply(simd.AtLeast, x, g.constant(limit))
}

func (g *gen) atMost(x bundle, limit float64) bundle {
	return g.Apply(simd.AtMost, x, g.constant(limit))
}
