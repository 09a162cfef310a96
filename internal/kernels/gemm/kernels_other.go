//go:build !amd64

package gemm

func (e *Engine) sweep(s *sweep) { e.sweepPortable(s) }

const amd64Only = "gemm: vector kernels need amd64"

func (*Engine) sweepSparse(*sparseSweep) { panic(amd64Only) }
func listAVX2(*listing)                  { panic(amd64Only) }
func copyPanelsAVX2(*panelCopy)          { panic(amd64Only) }
func transposeAVX2F32(*transposition)    { panic(amd64Only) }
func transposeAVX2F64(*transposition)    { panic(amd64Only) }
