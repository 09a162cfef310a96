package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

// Uniform sets element (r, c) of a tile to prim.Uniform's draw number first + r·apart + c.
func (s *Set) Uniform(dst Tile, rows, cols int, key uint64, first, apart int) {
	s.uniform(dst, rows, cols, key+uint64(first+1)*prim.Golden, uint64(apart)*prim.Golden, unsafe.Pointer(&evenSteps))
}

// evenSteps leads from a state to those of the even elements of the widest vector.
var evenSteps = func() (steps [8]uint64) {
	for i := range steps {
		steps[i] = uint64(2*i) * prim.Golden
	}
	return steps
}()

// uniform leaves out the last step of prim.Bits, which does not change the top 24 bits.
func uniform[T Float](dst Tile, rows, cols int, first, skip uint64, _ unsafe.Pointer) {
	for row := range rows {
		out, state := unsafe.Slice((*T)(unsafe.Add(dst.At, row*dst.Step)), cols), first+uint64(row)*skip
		for i := range out {
			out[i] = T(int32(prim.Mix(state)>>40)) * 0x1p-24
			state += prim.Golden
		}
	}
}
