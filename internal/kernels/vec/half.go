package vec

import (
	"math"
	"unsafe"

	"github.com/x448/float16"

	"github.com/lockstep/lockstep/internal/prim"
)

// ToFloat16 rounds each element of src, to nearest even, into dst.
func ToFloat16(dst []uint16, src []float32) {
	SetFor(prim.Float32, active).Narrow(prim.Float16, dst, src)
}

// ToBFloat16 rounds each element of src, to nearest even, into dst.
func ToBFloat16(dst []uint16, src []float32) {
	SetFor(prim.Float32, active).Narrow(prim.BFloat16, dst, src)
}

// FromFloat16 widens each element of src into dst.
func FromFloat16(dst []float32, src []uint16) {
	SetFor(prim.Float32, active).Widen(prim.Float16, dst, src)
}

// FromBFloat16 widens each element of src into dst.
func FromBFloat16(dst []float32, src []uint16) {
	SetFor(prim.Float32, active).Widen(prim.BFloat16, dst, src)
}

// converter is assembly that converts a multiple of halfBlock elements.
type converter func(dst, src unsafe.Pointer, n int)

const halfBlock = 16

// Narrow rounds each element of src to Float16 or BFloat16, with the same bits
// at every level. NaN stays NaN.
func (s *Set) Narrow(half prim.DType, dst []uint16, src []float32) {
	if half == prim.Float16 {
		convert(dst, src, s.toFloat16, func(x float32) uint16 { return float16.Fromfloat32(x).Bits() })
		return
	}
	convert(dst, src, s.toBFloat16, func(x float32) uint16 {
		bits := math.Float32bits(x)
		if math.IsNaN(float64(x)) {
			const quiet = 0x40
			return uint16(bits>>16) | quiet
		}
		return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
	})
}

// Widen is the reverse of Narrow, and exact.
func (s *Set) Widen(half prim.DType, dst []float32, src []uint16) {
	if half == prim.Float16 {
		convert(dst, src, s.fromFloat16, func(x uint16) float32 { return float16.Frombits(x).Float32() })
		return
	}
	convert(dst, src, s.fromBFloat16, func(x uint16) float32 { return math.Float32frombits(uint32(x) << 16) })
}

func convert[To, From uint16 | float32](dst []To, src []From, blocks converter, one func(From) To) {
	for blocks != nil && len(src) >= halfBlock {
		n := min(stretch, len(src)&-halfBlock)
		blocks(start(dst, n), start(src, n), n)
		dst, src = dst[n:], src[n:]
	}
	for i, x := range src {
		dst[i] = one(x)
	}
}
