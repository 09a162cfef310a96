package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

// Unary sets dst to fn(a), element by element. The two may be the same slice.
// Like Binary, it is reproducible in the sense of Reproducible.
func (k Kernels[T]) Unary(fn prim.Fn, dst, a []T) { k.along(fn, 0, dst, a, a) }

// Binary sets dst to fn(a, b), element by element, and may overwrite either. One
// operand may hold a single element, which then stands for all.
func (k Kernels[T]) Binary(fn prim.Fn, dst, a, b []T) {
	var form Form
	switch {
	case len(a) < len(dst):
		form = ScalarA
	case len(b) < len(dst):
		form = ScalarB
	}
	k.along(fn, form, dst, a, b)
}

func (k Kernels[T]) along(fn prim.Fn, form Form, dst, a, b []T) {
	kernel := Reproducible(dtypeOf[T](), k.set.level).Kernel(Op(fn), form)
	for done := 0; done < len(dst); done += stretch {
		n := min(stretch, len(dst)-done)
		tile := func(operand []T, scalar bool) Tile {
			if scalar {
				return Tile{At: unsafe.Pointer(&operand[0])}
			}
			return Tile{At: start(operand[done:], n)}
		}
		out := tile(dst, false)
		kernel(out, tile(a, form == ScalarA), tile(b, form == ScalarB), out, 1, n)
	}
}
