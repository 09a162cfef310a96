package values

import (
	"math"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Empty takes the elements from a float value that is kept elsewhere from now
// on: a tensor is left with none, and a scalar is NaN. Neither can pass for the real thing.
func Empty(v gorgonia.Value) {
	switch v := v.(type) {
	case *tensor.Dense:
		*v = *Like(v).header()
	case *gorgonia.F32:
		*v = gorgonia.F32(math.NaN())
	case *gorgonia.F64:
		*v = gorgonia.F64(math.NaN())
	}
}

// Refill gives an emptied value its elements again. A tensor keeps the memory.
func Refill(v gorgonia.Value, memory []byte) {
	if dense, ok := v.(*tensor.Dense); ok {
		dense.Raw = memory
		return
	}
	copy(scalarMemory(v), memory)
}

// Hollow returns a float value that is empty from the start.
func (s Spec) Hollow() gorgonia.Value {
	if !s.Scalar {
		return s.header()
	}
	scalar, _ := s.New()
	Empty(scalar)
	return scalar
}
