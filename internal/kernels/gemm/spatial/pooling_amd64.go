package spatial

import (
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

const vectorBytes = 32

var masks = [16]int32{-1, -1, -1, -1, -1, -1, -1, -1}

// tailMask selects what is left of a pixel after its whole vectors.
func tailMask(pixelBytes int) *int32 { return &masks[(vectorBytes-pixelBytes%vectorBytes)/4] }

// poolArgs is Windows as the assembly reads it.
type poolArgs struct {
	image, imageGrad, pooled     unsafe.Pointer
	taps                         *int
	tapCount, count, step, pixel int
	area                         uint64 // the bits of a float
	mask                         *int32
}

func poolVectors(dtype prim.DType, pooling Pooling, w *Windows) {
	pixel := w.Channels * dtype.Size()
	args := poolArgs{
		image: w.Image, imageGrad: w.ImageGrad, pooled: w.Pooled, taps: &w.Taps[0],
		tapCount: len(w.Taps), count: w.Count, step: w.Step, pixel: pixel,
		area: math.Float64bits(float64(w.Area)), mask: tailMask(pixel),
	}
	single := dtype == prim.Float32
	if single {
		args.area = uint64(math.Float32bits(float32(w.Area)))
	}
	switch {
	case pooling == Max && single:
		maxPoolAVX2F32(&args)
	case pooling == Max:
		maxPoolAVX2F64(&args)
	case pooling == MaxGrad && single:
		maxPoolGradAVX2F32(&args)
	case pooling == MaxGrad:
		maxPoolGradAVX2F64(&args)
	case pooling == Avg && single:
		avgPoolAVX2F32(&args)
	case pooling == Avg:
		avgPoolAVX2F64(&args)
	case single:
		avgPoolGradAVX2F32(&args)
	default:
		avgPoolGradAVX2F64(&args)
	}
}

//go:noescape
func maxPoolAVX2F32(args *poolArgs)

//go:noescape
func maxPoolAVX2F64(args *poolArgs)

//go:noescape
func maxPoolGradAVX2F32(args *poolArgs)

//go:noescape
func maxPoolGradAVX2F64(args *poolArgs)

//go:noescape
func avgPoolAVX2F32(args *poolArgs)

//go:noescape
func avgPoolAVX2F64(args *poolArgs)

//go:noescape
func avgPoolGradAVX2F32(args *poolArgs)

//go:noescape
func avgPoolGradAVX2F64(args *poolArgs)
