package vec

import (
	"math"
	"unsafe"
)

// Softmax sets row to softmax(scale·row + mask); mask may be nil. An entry far
// below the largest gives exactly 0.
func (k Kernels[T]) Softmax(row, mask []T, scale T) {
	var offsets unsafe.Pointer
	if mask != nil {
		offsets = start(mask, len(row))
	}
	k.set.softmax(start(row, len(row)), offsets, len(row), float64(scale))
}

// SoftmaxGrad sets dp to scale·p·(dp - Σ dp·p).
func (k Kernels[T]) SoftmaxGrad(dp, p []T, scale T) {
	k.set.softmaxGrad(start(dp, len(dp)), start(p, len(dp)), len(dp), float64(scale))
}

func softmax[T Float](row, mask unsafe.Pointer, n int, scale float64) {
	values := unsafe.Slice((*T)(row), n)
	top := T(math.Inf(-1))
	for i := range values {
		values[i] *= T(scale)
		if mask != nil {
			values[i] += *(*T)(unsafe.Add(mask, i*sizeOf[T]()))
		}
		top = max(top, values[i])
	}
	sum, exp := 0.0, math.Exp
	if sizeOf[T]() == 4 {
		exp = quickExp
	}
	for i, x := range values {
		values[i] = T(exp(float64(x - top)))
		sum += float64(values[i])
	}
	inverse := T(1 / sum)
	for i := range values {
		values[i] *= inverse
	}
}

func softmaxGrad[T Float](dp, p unsafe.Pointer, n int, scale float64) {
	mean := reduceLine(RowDot, line[T]{dp, -1}, line[T]{p, -1}, 0, n)
	grads := unsafe.Slice((*T)(dp), n)
	for i, probability := range unsafe.Slice((*T)(p), n) {
		grads[i] = (grads[i] - mean) * probability * T(scale)
	}
}
