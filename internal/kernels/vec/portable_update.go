package vec

import (
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/scalar"
)

// updater holds an update's factors, rounded as the assembly rounds them.
type updater[T Float] struct {
	method                               method
	scale, decay, shrink, rate           T
	first, keep, second, unbias, epsilon T
}

func portableUpdate[T Float](method method) func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool) {
	return func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool) {
		round := func(x float64) T { return scalar.Flush(T(x)) }
		u := updater[T]{
			method, round(scale), round(k.Decay), round(k.Shrink), round(k.Rate),
			round(k.First), round(k.Keep), round(k.Second), round(k.Unbias), round(k.Epsilon),
		}
		weights, grads := unsafe.Slice((*T)(w), n), unsafe.Slice((*T)(g), n)
		// A moment that is not kept stands in the weights' place, which are written last.
		means, squares := weights, weights
		if method != plain {
			means = unsafe.Slice((*T)(m), n)
		}
		if method == adam {
			squares = unsafe.Slice((*T)(v), n)
		}
		for i := 0; i < n; i++ {
			if sizeOf[T]() == 4 {
				i += u.quickly(weights[i:], grads[i:], means[i:], squares[i:])
			}
			if i < n {
				squares[i], means[i], weights[i] = u.exactly(weights[i], grads[i], means[i], squares[i])
			}
		}
		if clearGrad {
			clear(grads)
		}
	}
}

// exactly repeats the assembly, one rounding for another.
func (u *updater[T]) exactly(w, g, m, v T) (square, mean, weight T) {
	w, g, m, v = scalar.Flush(w), scalar.Flush(g), scalar.Flush(m), scalar.Flush(v)
	direction := scalar.MulAdd(w, u.decay, scalar.Mul(g, u.scale))
	switch u.method {
	case momentum:
		m = scalar.MulAdd(m, u.first, direction)
		direction = m
	case nesterov:
		m = scalar.MulAdd(m, u.first, direction)
		direction = scalar.MulAdd(m, u.first, direction)
	case adam:
		m = scalar.MulAdd(scalar.Flush(direction-m), u.first, m)
		v = scalar.MulAdd(scalar.Mul(direction, u.second), direction, scalar.Mul(v, u.keep))
		direction = scalar.Div(m, scalar.MulAdd(T(math.Sqrt(float64(v))), u.unbias, u.epsilon))
	}
	return v, m, scalar.MulAdd(direction, -u.rate, scalar.Mul(w, u.shrink))
}

// quickly is exactly for float32, several times as fast. It works in float64, where
// products are exact, and returns how many elements it did before one was in doubt:
// because some result was near the denormals, or might have been rounded twice.
func (u *updater[T]) quickly(weights, grads, means, squares []T) int {
	const dropped, halfway, tiny = 1<<29 - 1, 1 << 28, (1023 - 125) << 53
	scale, decay, shrink, rate := float64(u.scale), float64(u.decay), float64(u.shrink), float64(u.rate)
	first, keep, second, unbias, epsilon := float64(u.first), float64(u.keep), float64(u.second), float64(u.unbias), float64(u.epsilon)
	grads, means, squares = grads[:len(weights)], means[:len(weights)], squares[:len(weights)]
	for i := range weights {
		doubt := false
		check := func(x float64) float64 {
			if math.Float64bits(x)<<1-1 < tiny {
				doubt = true
			}
			return x
		}
		round := func(x float64) float64 { return float64(float32(check(x))) }
		roundSum := func(x float64) float64 {
			if math.Float64bits(x)&dropped == halfway {
				doubt = true
			}
			return round(x)
		}
		w, m, v := check(float64(weights[i])), check(float64(means[i])), check(float64(squares[i]))
		direction := roundSum(w*decay + round(check(float64(grads[i]))*scale))
		switch u.method {
		case momentum:
			m = roundSum(m*first + direction)
			direction = m
		case nesterov:
			m = roundSum(m*first + direction)
			direction = roundSum(m*first + direction)
		case adam:
			m = roundSum(round(direction-m)*first + m)
			v = roundSum(round(direction*second)*direction + round(v*keep))
			direction = round(m / roundSum(float64(float32(math.Sqrt(v)))*unbias+epsilon))
		}
		w = roundSum(round(w*shrink) - direction*rate)
		if doubt {
			return i
		}
		squares[i], means[i], weights[i] = T(v), T(m), T(w)
	}
	return len(weights)
}
