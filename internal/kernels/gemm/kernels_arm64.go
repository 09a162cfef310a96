package gemm

import (
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// packBytes is the size of the vectors that pack and list.
const packBytes = 16

// packedLeftBytes is the narrowest panel of the left operand: whole vectors for packing,
// and whole tiles, whose rows are then loaded together.
const packedLeftBytes = 48

// No Arm processor was at hand to tune these. The caches are taken to be at least a
// Neoverse N1's. A sparse product loads a vector for each multiply-add, and a V2 does
// three loads to four of those, so it must skip a third, and a tenth more for each row's overhead.
var engines = [isa.Count][2]Engine{
	isa.Portable: portableEngines,
	isa.NEON: {
		prim.Float32: {isa.NEON, 4, 4, 6, 4, 24, 192 << 10, 16, 0.58},
		prim.Float64: {isa.NEON, 8, 2, 6, 4, 24, 192 << 10, 0, 0},
	},
}

// sweep calls the kernels directly, so that their argument can stay on the stack.
func (e *Engine) sweep(s *sweep) {
	switch {
	case e.level == isa.Portable:
		e.sweepPortable(s)
	case e.size == 4:
		sweepNEONF32(s)
	default:
		sweepNEONF64(s)
	}
}

func (*Engine) sweepSparse(s *sparseSweep) { sparseNEON(s) }

// listRows has no use for the step, since the assembly knows the one width.
func listRows(l *listing, _ int) { listEntries(l) }

//go:noescape
func sparseNEON(args *sparseSweep)

//go:noescape
func sweepNEONF32(args *sweep)

//go:noescape
func sweepNEONF64(args *sweep)
