package pointwise

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// count is the kernel of Iota.
type count struct {
	site
	dtype  prim.DType
	length int
}

func (k *count) Launch(*program.Step) {
	out := k.memory(0)
	for i := range k.length {
		if k.dtype == prim.Int64 {
			prim.As[int64](out)[i] = int64(i)
		} else {
			k.dtype.Set(out, i, float64(i))
		}
	}
}

// integers converts Int64 to a float type.
type integers struct {
	site
	dtype  prim.DType
	length int
}

func (k *integers) Launch(*program.Step) {
	out := k.memory(1)
	for i, x := range prim.As[int64](k.memory(0))[:k.length] {
		k.dtype.Set(out, i, float64(x))
	}
}

// nonZero is the kernel of NonZero.
type nonZero struct {
	site
	dtype  prim.DType
	length int
}

func (k *nonZero) Launch(*program.Step) {
	in, list, listed := k.memory(0), prim.As[int64](k.memory(1)), 0
	for i := range k.length {
		if k.dtype.Get(in, i) != 0 {
			list[listed] = int64(i)
			listed++
		}
	}
	if listed < k.length {
		list[listed] = -1
	}
}
