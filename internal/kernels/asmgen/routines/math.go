package routines

import (
	"math"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// The functions in this file are for float32. The polynomials are those of Stephen Moshier's
// Cephes library.

const (
	mantissaBits = 23
	exponentBias = 127
	// ln2High has so few bits that its product with an exponent is exact.
	ln2High = 0.693359375
	ln2Low  = math.Ln2 - ln2High
)

// expTail approximates (exp(r) - 1 - r)/r² for |r| ≤ ln(2)/2, highest power first.
var expTail = []float64{1.9875691500e-4, 1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2, 1.6666665459e-1, 5.0000001201e-1}

func (g *gen) polynomial(x bundle, coefficients ...float64) bundle {
	sum := g.constant(coefficients[0])
	for _, c := range coefficients[1:] {
		sum = g.mulAdd(sum, x, g.constant(c))
	}
	return sum
}

// splitExponent writes x as n·ln(2) + r, over x. The low bits of exponent hold
// the integer n + bias.
func (g *gen) splitExponent(x bundle, bias int) (exponent, r bundle) {
	rounder := g.constant(float64(3<<(mantissaBits-1) + bias))
	exponent = g.accumulate(rounder, x, g.constant(math.Log2E))
	n := g.sub(exponent, rounder)
	r = g.accumulate(x, n, g.constant(-ln2High))
	return exponent, g.accumulate(r, n, g.constant(-ln2Low))
}

func (g *gen) powerOfTwo(biased bundle) bundle {
	return g.Shift(simd.Left, biased, mantissaBits)
}

func (g *gen) expNearZero(r bundle) bundle { return g.polynomial(r, append(expTail, 1, 1)...) }

func (g *gen) expm1NearZero(r bundle) bundle {
	tail := g.mul(g.polynomial(r, expTail...), r)
	return g.accumulate(r, tail, r)
}

// exp scales in two steps, since 2ⁿ may be out of range when the result is not.
func (g *gen) exp(x bundle) bundle {
	exponent, r := g.splitExponent(g.atMost(g.atLeast(x, -105), 89), 2*exponentBias)
	y := g.expNearZero(r)
	half := g.Shift(simd.Right, exponent, 1)
	rest := g.Apply(simd.IntSub, exponent, half)
	return g.mul(g.mul(y, g.powerOfTwo(half)), g.powerOfTwo(rest))
}

// expNonPositive is quicker than exp, and gives 0 for most denormal results.
func (g *gen) expNonPositive(x bundle) bundle {
	exponent, r := g.splitExponent(g.atLeast(x, -88), exponentBias)
	return g.mul(g.expNearZero(r), g.powerOfTwo(exponent))
}

// scaledExpm1 computes 2ᵏ·(exp(x) - 1) over x.
func (g *gen) scaledExpm1(x bundle, k int) bundle {
	exponent, r := g.splitExponent(x, exponentBias+k)
	y := g.expm1NearZero(r)
	scale := g.powerOfTwo(exponent)
	return g.mulAdd(y, scale, g.sub(scale, g.constant(math.Ldexp(1, k))))
}

// expm1 works on half the result, which cannot overflow early. Below tiny it
// returns x, whose half could be a denormal.
func (g *gen) expm1(x bundle) bundle {
	const tiny = 0x1p-30
	half := g.scaledExpm1(g.atMost(g.atLeast(x, -20), 89), -1)
	y := g.add(half, half)
	return g.choose(g.less(g.abs(x), g.constant(tiny)), x, y)
}

// tanh is e/(e + 2) for e = expm1(2|x|), which keeps its precision near 0.
func (g *gen) tanh(x bundle) bundle {
	magnitude := g.atMost(g.abs(x), 10)
	e := g.scaledExpm1(g.add(magnitude, magnitude), 0)
	y := g.div(e, g.add(e, g.constant(2)))
	return g.Apply(simd.Or, y, g.Apply(simd.And, g.signBit(), x))
}

func (g *gen) expMinusAbs(x bundle) bundle { return g.expNonPositive(g.Apply(simd.Or, g.signBit(), x)) }

func (g *gen) sigmoid(x bundle) bundle {
	e, one := g.expMinusAbs(x), g.constant(1)
	return g.div(g.choose(g.signs(x), e, one), g.add(e, one))
}

// The package prim repeats these.
const (
	geluLinear = 2 * math.Sqrt2 / math.SqrtPi
	geluCubic  = 0.044715 * geluLinear
	geluFlat   = 30
)

// geluGate is the argument of GELU's sigmoid, or with three cubes x times its derivative.
func (g *gen) geluGate(x bundle, cubes float64) bundle {
	x = g.Hold(x)
	return g.mul(g.mulAdd(g.mul(x, x), g.constant(cubes*geluCubic), g.constant(geluLinear)), x)
}

func (g *gen) gelu(x bundle) bundle {
	e, one := g.expMinusAbs(g.geluGate(x, 1)), g.constant(1)
	return g.mul(g.div(g.choose(g.signs(x), e, one), g.add(e, one)), x)
}

// geluSlope is s + s·(1 - s)·gate′·x, where s·(1 - s) = e/(1 + e)² on either side of 0.
func (g *gen) geluSlope(x bundle) bundle {
	x = g.atMost(g.atLeast(x, -geluFlat), geluFlat)
	e, one := g.expMinusAbs(g.geluGate(x, 1)), g.constant(1)
	inverse := g.div(one, g.add(e, one))
	bend := g.mul(g.mul(g.geluGate(x, 3), e), inverse)
	return g.mul(g.add(bend, g.choose(g.signs(x), e, one)), inverse)
}

func (g *gen) softplus(x bundle) bundle {
	y := g.log1p(g.expMinusAbs(x))
	return g.add(y, g.atLeast(x, 0))
}

// log writes x as 2ⁿ·(1 + f), with 1 + f between √½ and √2.
func (g *gen) log(x bundle) bundle {
	exponent := g.Shift(simd.RightSigned, g.Apply(simd.IntSub, x, g.constant(math.Sqrt2/2)), mantissaBits)
	f := g.sub(g.Apply(simd.IntSub, x, g.powerOfTwo(exponent)), g.constant(1))
	n := g.Apply(simd.ToFloat, exponent)
	y := g.polynomial(f, 7.0376836292e-2, -1.1514610310e-1, 1.1676998740e-1, -1.2420140846e-1, 1.4249322787e-1,
		-1.6668057665e-1, 2.0000714765e-1, -2.4999993993e-1, 3.3333331174e-1, -0.5)
	y = g.accumulate(g.mul(g.mul(y, f), f), n, g.constant(ln2Low))
	y = g.accumulate(g.add(y, f), n, g.constant(ln2High))

	const leastNormal = 0x1p-126
	x = g.Hold(x)
	y = g.choose(g.less(x, g.constant(leastNormal)), g.constant(math.Inf(-1)), y)
	y = g.choose(g.less(x, g.constant(0)), g.constant(math.NaN()), y)
	return g.choose(g.less(x, g.constant(math.Inf(1))), y, x)
}

// log1p makes up for the rounding of 1 + x. The correction is NaN only where the
// logarithm is not finite, and Smaller then turns it into 1, which does no harm.
func (g *gen) log1p(x bundle) bundle {
	one := g.constant(1)
	u := g.add(x, one)
	correction := g.Apply(simd.Smaller, g.div(g.sub(x, g.sub(u, one)), u), one)
	return g.add(g.log(u), correction)
}
