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

// coefficients is a rule reduced to the factors that its loop needs.
type coefficients struct {
	scale, decay float64 // the gradient is g·scale + w·decay
	shrink, rate float64 // the new weight is w·shrink - direction·rate
	first        float64 // the momentum, or Adam's 1 - β1
	keep, second float64 // Adam's β2 and 1 - β2
	unbias       float64 // Adam's divisor is √v·unbias + epsilon
	epsilon      float64
}

func reduceRule(rule *prim.Rule, scale float64) (method, coefficients) {
	k := coefficients{scale: scale, decay: rule.WeightDecay, shrink: 1, rate: rule.LearningRate, first: rule.Momentum}
	if rule.Decoupled {
		k.decay, k.shrink = 0, 1-rule.LearningRate*rule.WeightDecay
	}
	switch {
	case rule.Method == prim.Adam:
		step := float64(rule.Step)
		k.rate /= 1 - math.Pow(rule.Beta1, step)
		k.first, k.keep, k.second = 1-rule.Beta1, rule.Beta2, 1-rule.Beta2
		k.unbias, k.epsilon = 1/math.Sqrt(1-math.Pow(rule.Beta2, step)), rule.Epsilon
		return adam, k
	case rule.Momentum == 0:
		return plain, k
	case rule.Nesterov:
		return nesterov, k
	}
	return momentum, k
}

// Update is Kernels.Update at the active level.
func Update[T Float](rule *prim.Rule, scale T, w, g, m, v []T, clearGrad bool) {
	For[T](active).Update(rule, scale, w, g, m, v, clearGrad)
}

// Update applies the rule in one pass to the weights w and the moments m and
// v, with the gradient g·scale. Moments that the rule does not keep may be nil.
// With clearGrad, g is left zero.
func (k Kernels[T]) Update(rule *prim.Rule, scale T, w, g, m, v []T, clearGrad bool) {
	method, factors := reduceRule(rule, float64(scale))
	for done := 0; done < len(w); done += stretch {
		n := min(stretch, len(w)-done)
		var first, second unsafe.Pointer
		if method != plain {
			first = start(m[done:], n)
		}
		if method == adam {
			second = start(v[done:], n)
		}
		k.set.update[method](start(w[done:], n), start(g[done:], n), first, second, n, factors, clearGrad)
	}
}

func portableUpdate[T Float](method method) func(w, g, m, v unsafe.Pointer, n int, k coefficients, clearGrad bool) {
	return func(w, g, m, v unsafe.Pointer, n int, k coefficients, clearGrad bool) {
		scale, decay, shrink, rate := T(k.scale), T(k.decay), T(k.shrink), T(k.rate)
		first, keep, second, unbias, epsilon := T(k.first), T(k.keep), T(k.second), T(k.unbias), T(k.epsilon)
		weights, grads := unsafe.Slice((*T)(w), n), unsafe.Slice((*T)(g), n)
		for i, weight := range weights {
			direction := grads[i]*scale + weight*decay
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
