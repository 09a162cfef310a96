//go:build !amd64 && !arm64

package spatial

import (
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

func installAssembly(*[isa.Count][2]Set) {}

func poolVectors(prim.DType, Pooling, *Windows) { panic("spatial: no assembly on this architecture") }
