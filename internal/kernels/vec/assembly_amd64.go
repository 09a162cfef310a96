package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// transposeBytes is the width of the square blocks that assembly transposes.
const transposeBytes = 32

var assembly = [isa.Count][floatTypes]installers{
	isa.AVX2: {
		prim.Float32: {(*Set).useAVX2Float32, (*Set).useReproducibleAVX2Float32},
		prim.Float64: {(*Set).useAVX2Float64, (*Set).useReproducibleAVX2Float64},
	},
	// AVX-512 has only the routines that gain from its width.
	isa.AVX512: {
		prim.Float32: {usual: func(s *Set) { s.useAVX2Float32(); s.useAVX512Float32() }},
		prim.Float64: {usual: func(s *Set) { s.useAVX2Float64(); s.useAVX512Float64() }},
	},
}

// sumInOrder calls directly, so that the list of sources can stay on the stack.
func (s *Set) sumInOrder(dst, srcs unsafe.Pointer, count, offset, n int, scale float64) {
	switch single := s.size == 4; {
	case s.level == isa.AVX512 && single:
		sumInOrderAVX512Float32(dst, srcs, count, offset, n, scale)
	case s.level == isa.AVX512:
		sumInOrderAVX512Float64(dst, srcs, count, offset, n, scale)
	case single:
		sumInOrderAVX2Float32(dst, srcs, count, offset, n, scale)
	default:
		sumInOrderAVX2Float64(dst, srcs, count, offset, n, scale)
	}
}
