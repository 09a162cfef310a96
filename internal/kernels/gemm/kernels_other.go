//go:build !amd64 && !arm64

package gemm

import "github.com/lockstep/lockstep/internal/kernels/isa"

const packBytes, packedLeftBytes = 16, 32

var engines = [isa.Count][2]Engine{isa.Portable: portableEngines}

func (e *Engine) sweep(s *sweep) { e.sweepPortable(s) }

const noAssembly = "gemm: no assembly on this architecture"

func (*Engine) sweepSparse(*sparseSweep) { panic(noAssembly) }
func listRows(*listing, int)             { panic(noAssembly) }
func copyPanels(*panelCopy)              { panic(noAssembly) }
func transposeF32(*transposition)        { panic(noAssembly) }
func transposeF64(*transposition)        { panic(noAssembly) }
