//go:build amd64 || arm64

package spatial

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

// poolArgs is Windows as the assembly reads it.
type poolArgs struct {
	image, imageGrad, pooled     unsafe.Pointer
	taps                         *int
	tapCount, count, step, pixel int
	area                         float64
}

// The routines are called directly, so that what they point at can stay on the stack.

func poolVectors(dtype prim.DType, pooling Pooling, w *Windows) {
	args := poolArgs{
		image: w.Image, imageGrad: w.ImageGrad, pooled: w.Pooled, taps: &w.Taps[0],
		tapCount: len(w.Taps), count: w.Count, step: w.Step, pixel: w.Channels * dtype.Size(), area: float64(w.Area),
	}
	switch single := dtype == prim.Float32; {
	case pooling == Max && single:
		maxPoolFloat32(args)
	case pooling == Max:
		maxPoolFloat64(args)
	case pooling == MaxGrad && single:
		maxPoolGradFloat32(args)
	case pooling == MaxGrad:
		maxPoolGradFloat64(args)
	case pooling == Avg && single:
		avgPoolFloat32(args)
	case pooling == Avg:
		avgPoolFloat64(args)
	case single:
		avgPoolGradFloat32(args)
	default:
		avgPoolGradFloat64(args)
	}
}
