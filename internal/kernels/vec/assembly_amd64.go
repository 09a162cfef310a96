package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
)

// useAssembly replaces portable routines with the best that the level allows.
func (s *Set) useAssembly() {
	single := s.size == 4
	switch {
	case s.level >= isa.AVX2 && single:
		s.useAVX2Float32()
	case s.level >= isa.AVX2:
		s.useAVX2Float64()
	}
	switch {
	case s.level == isa.AVX512 && single:
		s.useAVX512Float32()
	case s.level == isa.AVX512:
		s.useAVX512Float64()
	}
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
