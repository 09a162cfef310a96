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
	kind                         int
	image, imageGrad, pooled     unsafe.Pointer
	taps                         *int
	tapCount, count, step, pixel int
	area                         uint64 // the bits of a float
	mask                         *int32
}

func poolVectors(dtype prim.DType, pooling Pooling, w *Windows) {
	pixel := w.Channels * dtype.Size()
	args := poolArgs{
		kind: int(pooling), image: w.Image, imageGrad: w.ImageGrad, pooled: w.Pooled, taps: &w.Taps[0],
		tapCount: len(w.Taps), count: w.Count, step: w.Step, pixel: pixel,
		area: math.Float64bits(float64(w.Area)), mask: tailMask(pixel),
	}
	if dtype == prim.Float32 {
		args.area = uint64(math.Float32bits(float32(w.Area)))
		poolAVX2F32(&args)
	} else {
		poolAVX2F64(&args)
	}
}

// tileArgs is Tiles as the assembly reads it.
type tileArgs struct {
	kind                     int
	image, planes, bias      unsafe.Pointer
	count, step, right, down int
	plane, pitch, pixel      int
	relu                     bool
	mask                     *int32
}

func transformVectors(dtype prim.DType, transform Transform, t *Tiles) {
	pixel := t.Channels * dtype.Size()
	args := tileArgs{
		kind: int(transform), image: t.Image, planes: t.Planes, bias: t.Bias,
		count: t.Count, step: t.Step, right: t.Right, down: t.Down,
		plane: t.Plane, pitch: t.Pitch, pixel: pixel, relu: t.ReLU, mask: tailMask(pixel),
	}
	if dtype == prim.Float32 {
		winogradAVX2F32(&args)
	} else {
		winogradAVX2F64(&args)
	}
}

//go:noescape
func poolAVX2F32(args *poolArgs)

//go:noescape
func poolAVX2F64(args *poolArgs)

//go:noescape
func winogradAVX2F32(args *tileArgs)

//go:noescape
func winogradAVX2F64(args *tileArgs)
