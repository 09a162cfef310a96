package vec

import (
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/scalar"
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

// portableUpdate repeats the assembly, one rounding for another.
func portableUpdate[T Float](method method) func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool) {
	return func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool) {
		round := func(x float64) T { return scalar.Flush(T(x)) }
		factor, decay, shrink, rate := round(scale), round(k.Decay), round(k.Shrink), round(k.Rate)
		first, keep, second, unbias, epsilon := round(k.First), round(k.Keep), round(k.Second), round(k.Unbias), round(k.Epsilon)
		weights, grads := unsafe.Slice((*T)(w), n), unsafe.Slice((*T)(g), n)
		for i := range weights {
			weight := scalar.Flush(weights[i])
			direction := scalar.MulAdd(weight, decay, scalar.Mul(scalar.Flush(grads[i]), factor))
			switch method {
			case momentum, nesterov:
				velocity := (*T)(unsafe.Add(m, i*sizeOf[T]()))
				*velocity = scalar.MulAdd(scalar.Flush(*velocity), first, direction)
				if method == nesterov {
					direction = scalar.MulAdd(*velocity, first, direction)
				} else {
					direction = *velocity
				}
			case adam:
				mean, square := (*T)(unsafe.Add(m, i*sizeOf[T]())), (*T)(unsafe.Add(v, i*sizeOf[T]()))
				former := scalar.Flush(*mean)
				*mean = scalar.MulAdd(scalar.Flush(direction-former), first, former)
				*square = scalar.MulAdd(scalar.Mul(direction, second), direction, scalar.Mul(scalar.Flush(*square), keep))
				direction = scalar.Div(*mean, scalar.MulAdd(T(math.Sqrt(float64(*square))), unbias, epsilon))
			}
			weights[i] = scalar.MulAdd(direction, -rate, scalar.Mul(weight, shrink))
			if clearGrad {
				grads[i] = 0
			}
		}
	}
}
