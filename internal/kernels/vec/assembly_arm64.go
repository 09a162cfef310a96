package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// transposeBytes is the width of the square blocks that assembly transposes.
const transposeBytes = 16

var assembly = [isa.Count][floatTypes]installers{
	isa.NEON: {
		prim.Float32: {(*Set).useNEONFloat32, (*Set).useReproducibleNEONFloat32},
		prim.Float64: {(*Set).useNEONFloat64, (*Set).useReproducibleNEONFloat64},
	},
}

// sumInOrder calls directly, so that the list of sources can stay on the stack.
func (s *Set) sumInOrder(dst, srcs unsafe.Pointer, count, offset, n int, scale float64) {
	if s.size == 4 {
		sumInOrderNEONFloat32(dst, srcs, count, offset, n, scale)
	} else {
		sumInOrderNEONFloat64(dst, srcs, count, offset, n, scale)
	}
}
