package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
)

// SumInOrder is Kernels.SumInOrder at the active level.
func SumInOrder[T Float](dst []T, srcs [][]T, scale T) { For[T](active).SumInOrder(dst, srcs, scale) }

// SumInOrder sets dst to ((srcs[0] + srcs[1]) + ...)·scale, with the same bits
// at every level. There is at least one source, none is shorter than dst, and
// dst may be exactly one of them.
func (k Kernels[T]) SumInOrder(dst []T, srcs [][]T, scale T) {
	first, rest := srcs[0][:len(dst)], srcs[1:]
	if k.set.level == isa.Portable {
		for i, sum := range first {
			for _, src := range rest {
				sum += src[i]
			}
			dst[i] = sum * scale
		}
		return
	}
	for _, src := range srcs {
		start(src, len(dst))
	}
	for done := 0; done < len(dst); done += stretch {
		k.set.sumInOrder(unsafe.Pointer(&dst[done]), unsafe.Pointer(&srcs[0]), len(srcs),
			done*sizeOf[T](), min(stretch, len(dst)-done), float64(scale))
	}
}
