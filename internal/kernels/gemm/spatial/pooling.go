// Package spatial holds the kernels that work on images pixel by pixel, with
// vectors that run along the channels. Nothing here checks bounds.
package spatial

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/scalar"
	"github.com/lockstep/lockstep/internal/prim"
)

// Pooling names what is done with each window.
type Pooling uint8

// The gradients add to the image's gradient. A window's first maximum gets its
// gradient, and NaN counts as the largest number.
const (
	Max Pooling = iota + 1
	MaxGrad
	Avg
	AvgGrad
)

// Windows is a run of pooling windows that have the same taps.
type Windows struct {
	// Image and ImageGrad point at the first window's first tap. One that the
	// pooling does not use must be equal to the other.
	Image, ImageGrad unsafe.Pointer
	// Pooled holds a pixel for each window: its result, or the gradient of that.
	Pooled unsafe.Pointer
	// Taps holds the bytes from a window's first tap to each of them.
	Taps []int
	// Step is the bytes from one window to the next.
	Count, Step int
	// Area is what an average divides by.
	Channels, Area int
}

// Pool applies a pooling to Float32 or Float64 windows.
func Pool(level isa.Level, dtype prim.DType, pooling Pooling, w *Windows) {
	switch {
	case level != isa.Portable:
		poolVectors(dtype, pooling, w)
	case dtype == prim.Float32:
		poolGo[float32](pooling, w)
	default:
		poolGo[float64](pooling, w)
	}
}

func poolGo[T scalar.Float](pooling Pooling, w *Windows) {
	size := int(unsafe.Sizeof(T(0)))
	pooled := unsafe.Slice((*T)(w.Pooled), w.Count*w.Channels)
	for window := range w.Count {
		for channel := range w.Channels {
			offset, result := window*w.Step+channel*size, &pooled[window*w.Channels+channel]
			image, grad := unsafe.Add(w.Image, offset), unsafe.Add(w.ImageGrad, offset)
			switch pooling {
			case Max:
				*result = *at[T](image, firstMax[T](image, w.Taps))
			case MaxGrad:
				*at[T](grad, firstMax[T](image, w.Taps)) += *result
			case Avg:
				var sum T
				for _, tap := range w.Taps {
					sum += *at[T](image, tap)
				}
				*result = sum / T(w.Area)
			case AvgGrad:
				for _, tap := range w.Taps {
					*at[T](grad, tap) += *result / T(w.Area)
				}
			}
		}
	}
}

// firstMax takes no branch on the order of the elements, which could not be predicted.
func firstMax[T scalar.Float](image unsafe.Pointer, taps []int) int {
	winner := taps[0]
	for _, tap := range taps {
		x, larger := *at[T](image, tap), 0
		if x != x {
			return tap
		}
		if x > *at[T](image, winner) {
			larger = 1
		}
		winner ^= (winner ^ tap) & -larger
	}
	return winner
}

func at[T scalar.Float](base unsafe.Pointer, offset int) *T {
	return (*T)(unsafe.Add(base, offset))
}
