package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

// method picks an update loop.
type method uint8

const (
	plain method = iota
	momentum
	nesterov
	adam
	methodCount
)

// factors is the name by which the assembly knows the type.
type factors = prim.Factors

func methodOf(rule *prim.Rule) method {
	switch {
	case rule.Method == prim.Adam:
		return adam
	case rule.Momentum == 0:
		return plain
	case rule.Nesterov:
		return nesterov
	}
	return momentum
}

// Update is Kernels.Update at the active level.
func Update[T Float](rule *prim.Rule, scale T, w, g, m, v []T, clearGrad bool) {
	For[T](active).Update(rule, scale, w, g, m, v, clearGrad)
}

// Update applies the rule in one pass to the weights w and the moments m and
// v, with the gradient g·scale. Moments that the rule does not keep may be nil.
// With clearGrad, g is left zero. In a task of a workers.Pool it is reproducible,
// in the sense of Reproducible.
func (k Kernels[T]) Update(rule *prim.Rule, scale T, w, g, m, v []T, clearGrad bool) {
	method, rates := methodOf(rule), rule.Factors()
	for done := 0; done < len(w); done += stretch {
		n := min(stretch, len(w)-done)
		var first, second unsafe.Pointer
		if method != plain {
			first = start(m[done:], n)
		}
		if method == adam {
			second = start(v[done:], n)
		}
		k.set.update[method](start(w[done:], n), start(g[done:], n), first, second, n, float64(scale), rates, clearGrad)
	}
}
