// Package scalar is arithmetic on single numbers that gives the same bits on
// every processor, and in every floating-point mode.
//
// Plain Go does not: on arm64 the compiler fuses x*y + z, unless the product is
// converted, as in float32(x*y) + z. Nor do processors agree on denormals. The
// rule here is that of x86 when it flushes them: round as if exponents had no
// limit, and then make zero of whatever is below the least normal number.
package scalar

import (
	"math"
	"unsafe"
)

// Float lists the types that arithmetic is done in.
type Float interface{ ~float32 | ~float64 }

func single[T Float]() bool { return unsafe.Sizeof(T(0)) == 4 }

func leastNormal[T Float]() T {
	if single[T]() {
		return 0x1p-126
	}
	return T(math.Float64frombits(1 << 52))
}

// Flush returns zero, with the same sign, for a denormal. The other functions
// take operands that have been flushed, and flush their results.
func Flush[T Float](x T) T {
	if atLimit(x) && x != leastNormal[T]() && x != -leastNormal[T]() {
		return x * 0
	}
	return x
}

// Mul returns a·b.
func Mul[T Float](a, b T) T {
	product := T(a * b) //nolint:unconvert // it stops Go from fusing the product into a caller's sum
	if !atLimit(product) || a == 0 || b == 0 {
		return product
	}
	return settle(product, a*(b+b))
}

// MulAdd returns a·b + c, rounded once.
func MulAdd[T Float](a, b, c T) T {
	sum := fma(a, b, c)
	if !atLimit(sum) || a == 0 || b == 0 {
		return sum
	}
	return settle(sum, fma(a, b+b, c+c))
}

// Div returns a/b. A quotient never rounds up to a power of two, but with
// gradual underflow it would.
func Div[T Float](a, b T) T {
	quotient := a / b
	if !atLimit(quotient) || a == 0 {
		return quotient
	}
	return settle(quotient, (a+a)/b)
}

func atLimit[T Float](x T) bool { return magnitudeAtMost(x, leastNormal[T]()) }

// magnitudeAtMost takes no branch on the sign, which could not be predicted.
func magnitudeAtMost[T Float](x, limit T) bool {
	if unsafe.Sizeof(x) == 4 {
		return math.Float32bits(float32(x))<<1 <= math.Float32bits(float32(limit))<<1
	}
	return math.Float64bits(float64(x))<<1 <= math.Float64bits(float64(limit))<<1
}

// settle decides between zero and the least normal number by twice the result,
// which is far enough from the limit to be rounded alike everywhere.
func settle[T Float](result, twice T) T {
	if least := leastNormal[T](); twice == 2*least || twice == -2*least {
		return twice / 2
	}
	return result * 0
}

// The bits of a float64 that a float32 lacks, and their value halfway between two.
const dropped, halfway = 1<<29 - 1, 1 << 28

func fma[T Float](a, b, c T) T {
	if !single[T]() {
		return T(math.FMA(float64(a), float64(b), float64(c)))
	}
	// The product is exact as a float64. Rounding the sum twice goes wrong only
	// if the first rounding ends just halfway between two float32s.
	product := float64(a) * float64(b)
	sum := product + float64(c)
	if math.Float64bits(sum)&dropped == halfway {
		sum = towardExact(sum, product, float64(c))
	}
	return T(sum)
}

// towardExact moves the rounded sum of x and y one place toward the true one,
// which it finds by Knuth's two-sum.
func towardExact(sum, x, y float64) float64 {
	fromY := sum - x
	lost := (x - (sum - fromY)) + (y - fromY)
	if lost == 0 {
		return sum
	}
	return math.Nextafter(sum, math.Copysign(math.Inf(1), lost))
}
