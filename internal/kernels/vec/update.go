package vec

import (
	"math"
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
// With clearGrad, g is left zero.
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

func portableUpdate[T Float](method method) func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool) {
	return func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool) {
		factor, decay, shrink, rate := T(scale), T(k.Decay), T(k.Shrink), T(k.Rate)
		first, keep, second, unbias, epsilon := T(k.First), T(k.Keep), T(k.Second), T(k.Unbias), T(k.Epsilon)
		weights, grads := unsafe.Slice((*T)(w), n), unsafe.Slice((*T)(g), n)
		for i, weight := range weights {
			direction := grads[i]*factor + weight*decay
			switch method {
			case momentum, nesterov:
				velocity := (*T)(unsafe.Add(m, i*sizeOf[T]()))
				*velocity = *velocity*first + direction
				if method == nesterov {
					direction += *velocity * first
				} else {
					direction = *velocity
				}
			case adam:
				mean, square := (*T)(unsafe.Add(m, i*sizeOf[T]())), (*T)(unsafe.Add(v, i*sizeOf[T]()))
				*mean += (direction - *mean) * first
				*square = *square*keep + direction*second*direction
				direction = *mean / (T(math.Sqrt(float64(*square)))*unbias + epsilon)
			}
			weights[i] = weight*shrink - direction*rate
			if clearGrad {
				grads[i] = 0
			}
		}
	}
}
