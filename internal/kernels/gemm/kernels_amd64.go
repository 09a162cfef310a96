package gemm

import "github.com/lockstep/lockstep/internal/kernels/isa"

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

//go:noescape
func listAVX2(args *listing)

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

//go:noescape
func copyPanelsAVX2(args *panelCopy)

//go:noescape
func transposeAVX2F32(args *transposition)

//go:noescape
func transposeAVX2F64(args *transposition)
