package vec

import (
	"runtime"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/scalar"
)

// updateTile is the elements that go through each operation of an update together.
const updateTile = 256

// portableUpdate repeats the assembly, one rounding for another.
func portableUpdate[T Float](method method) func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool) {
	return func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool) {
		var memory [2][updateTile]T
		one := func(x float64) [1]T { return [1]T{scalar.Flush(T(x))} }
		factor, decay, shrink, descent := one(scale), one(k.Decay), one(k.Shrink), one(-k.Rate)
		first, keep, second, unbias, epsilon := one(k.First), one(k.Keep), one(k.Second), one(k.Unbias), one(k.Epsilon)
		for done := 0; done < n; done += updateTile {
			count := min(updateTile, n-done)
			part := func(all unsafe.Pointer) []T { return unsafe.Slice((*T)(all), n)[done:][:count] }
			flushed := func(all unsafe.Pointer) []T { return flush(part(all)) }
			weights, direction, spare := flushed(w), memory[0][:count], memory[1][:count]
			copy(direction, part(g))
			scaleRow(flush(direction), factor)
			scalar.MulAddRow(direction, weights, decay[:], direction)
			switch method {
			case momentum:
				scalar.MulAddRow(direction, flushed(m), first[:], direction)
				copy(part(m), direction)
			case nesterov:
				scalar.MulAddRow(part(m), flushed(m), first[:], direction)
				scalar.MulAddRow(direction, part(m), first[:], direction)
			case adam:
				means, squares := flushed(m), flushed(v)
				for i, mean := range means {
					spare[i] = direction[i] - mean
				}
				scalar.MulAddRow(means, flush(spare), first[:], means)
				scaleRow(squares, keep)
				scalar.MulRow(spare, direction, second[:])
				scalar.MulAddRow(squares, spare, direction, squares)
				scalar.SqrtRow(direction, squares)
				for i := range spare {
					spare[i] = epsilon[0]
				}
				scalar.MulAddRow(direction, direction, unbias[:], spare)
				scalar.DivRow(direction, means, direction)
			}
			scaleRow(weights, shrink)
			scalar.MulAddRow(weights, direction, descent[:], weights)
			if clearGrad {
				clear(part(g))
			}
		}
	}
}

// flush has nothing to do where a workers.Pool makes the hardware ignore denormals.
func flush[T Float](row []T) []T {
	if runtime.GOARCH != "amd64" && runtime.GOARCH != "arm64" {
		scalar.FlushRow(row)
	}
	return row
}

func scaleRow[T Float](row []T, factor [1]T) {
	if factor[0] != 1 {
		scalar.MulRow(row, row, factor[:])
	}
}
