package gemm

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// packBytes is the size of the vectors that pack and list.
const packBytes = 32

// packedLeftBytes is the narrowest panel of the left operand: whole vectors for packing.
const packedLeftBytes = 32

// Wider vectors have shorter sparse lists, over which each row's overhead is spread.
var engines = [isa.Count][2]Engine{
	isa.Portable: portableEngines,
	isa.AVX2: {
		prim.Float32: {isa.AVX2, 4, 8, 6, 3, 12, 96 << 10, 8, 0.52},
		prim.Float64: {isa.AVX2, 8, 4, 6, 3, 12, 96 << 10, 0, 0},
	},
	isa.AVX512: {
		prim.Float32: {isa.AVX512, 4, 16, 8, 3, 24, 192 << 10, 8, 0.45},
		prim.Float64: {isa.AVX512, 8, 8, 8, 3, 24, 192 << 10, 0, 0},
	},
}

// sweep calls the kernels directly, so that their argument can stay on the stack.
func (e *Engine) sweep(s *sweep) {
	switch {
	case e.level == isa.Portable:
		e.sweepPortable(s)
	case e.level == isa.AVX2 && e.size == 4:
		sweepAVX2F32(s)
	case e.level == isa.AVX2:
		sweepAVX2F64(s)
	case e.size == 4:
		sweepAVX512F32(s)
	default:
		sweepAVX512F64(s)
	}
}

func (e *Engine) sweepSparse(s *sparseSweep) {
	if e.level == isa.AVX2 {
		sparseAVX2F32(s)
	} else {
		sparseAVX512F32(s)
	}
}

// listRows lists entries whose offsets are multiples of step.
func listRows(l *listing, step int) {
	l.mask, l.orders = maskOf(l.bytes%packBytes), unsafe.Pointer(&listOrders)
	l.step, l.vectorStep = uint32(step), uint32(listLanes*step)
	listEntries(l)
}

const listLanes = packBytes / 4

// listOrders holds, for each set of lanes, the permutation that brings them to
// the front once the routine has interleaved values and offsets, half by half.
var listOrders = func() (orders [1 << listLanes][listLanes]uint8) {
	for lanes := range orders {
		places := []int{0, 1, 4, 5, 2, 3, 6, 7}
		for lane := range uint8(listLanes) {
			if lanes>>lane&1 == 1 {
				orders[lanes][places[0]], places = lane, places[1:]
			}
		}
	}
	return orders
}()

//go:noescape
func sparseAVX2F32(args *sparseSweep)

//go:noescape
func sparseAVX512F32(args *sparseSweep)

//go:noescape
func sweepAVX2F32(args *sweep)

//go:noescape
func sweepAVX2F64(args *sweep)

//go:noescape
func sweepAVX512F32(args *sweep)

//go:noescape
func sweepAVX512F64(args *sweep)
