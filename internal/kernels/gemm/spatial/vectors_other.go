//go:build !amd64 && !arm64

package spatial

import (
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

var transformers [isa.Count][2][transformCount]func(Lines)

func poolVectors(prim.DType, Pooling, *Windows) { panic("spatial: no assembly on this architecture") }
