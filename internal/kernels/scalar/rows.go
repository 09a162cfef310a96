package scalar

import (
	"math"
	"unsafe"
)

// The functions in this file apply those of the same names along rows, several
// times as fast as a call for each element. A b of one element stands for all, and
// dst may be one of the operands.

func indexMask[T Float](b []T) int { return -min(len(b)-1, 1) }

// FlushRow is Flush, in place.
func FlushRow[T Float](row []T) {
	for i, x := range row {
		row[i] = Flush(x)
	}
}

// MulRow is Mul.
func MulRow[T Float](dst, a, b []T) {
	least, mask := leastNormal[T](), indexMask(b)
	for i, x := range a[:len(dst)] {
		product := x * b[i&mask]
		if magnitudeAtMost(product, least) && x != 0 {
			product = Mul(x, b[i&mask])
		}
		dst[i] = product
	}
}

// DivRow is Div.
func DivRow[T Float](dst, a, b []T) {
	least, mask := leastNormal[T](), indexMask(b)
	for i, x := range a[:len(dst)] {
		quotient := x / b[i&mask]
		if magnitudeAtMost(quotient, least) && x != 0 {
			quotient = Div(x, b[i&mask])
		}
		dst[i] = quotient
	}
}

// MulAddRow is MulAdd.
func MulAddRow[T Float](dst, a, b, c []T) {
	mask := indexMask(b)
	a, c = a[:len(dst)], c[:len(dst)]
	for i := range a {
		if single[T]() {
			// The second test is for a magnitude above 0 and below 2⁻¹²⁵.
			sum := float64(a[i])*float64(b[i&mask]) + float64(c[i])
			if bits := math.Float64bits(sum); bits&dropped != halfway && bits<<1-1 >= (1023-125)<<53 {
				dst[i] = T(sum)
				continue
			}
		}
		dst[i] = MulAdd(a[i], b[i&mask], c[i])
	}
}

// SqrtRow is the square root, which is never denormal.
func SqrtRow[T Float](dst, a []T) {
	for i, x := range a[:len(dst)] {
		dst[i] = T(math.Sqrt(float64(x)))
	}
}

// ReLURow is prim.ReLU without a branch, which would be mispredicted half the time.
func ReLURow[T Float](dst, a []T) {
	if single[T]() {
		reluBits(bitsOf[uint32](dst), bitsOf[uint32](a), 1<<31, 0x7F80_0000)
	} else {
		reluBits(bitsOf[uint64](dst), bitsOf[uint64](a), 1<<63, 0x7FF0<<48)
	}
}

func bitsOf[U uint32 | uint64, T Float](row []T) []U {
	return unsafe.Slice((*U)(unsafe.Pointer(unsafe.SliceData(row))), len(row))
}

// The numbers below zero are those whose bits are above -0's, up to -Inf's.
func reluBits[U uint32 | uint64](dst, a []U, sign, infinity U) {
	for i, bits := range a[:len(dst)] {
		result := bits &^ sign
		if bits-sign-1 < infinity {
			result = sign
		}
		dst[i] = result
	}
}
