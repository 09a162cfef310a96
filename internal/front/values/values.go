// Package values moves data between Gorgonia's values and plain memory.
package values

import (
	"fmt"
	"slices"
	"unsafe"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/prim"
)

// Spec is the type and shape of a node's value.
type Spec struct {
	Dtype tensor.Dtype
	Shape tensor.Shape
	// Scalar values are Gorgonia's own small types, not tensors.
	Scalar bool
}

// SpecOf describes a node.
func SpecOf(n *gorgonia.Node) Spec { return Spec{n.Dtype(), n.Shape(), n.IsScalar()} }

// Like describes an existing value.
func Like(v gorgonia.Value) Spec {
	_, isTensor := v.(tensor.Tensor)
	return Spec{v.Dtype(), v.Shape().Clone(), !isTensor}
}

// Element returns the type that devices hold the value in.
func (s Spec) Element() (prim.DType, error) {
	switch s.Dtype {
	case tensor.Float32:
		return prim.Float32, nil
	case tensor.Float64:
		return prim.Float64, nil
	case tensor.Int, tensor.Int64:
		return prim.Int64, nil
	case tensor.Int32:
		return prim.Int32, nil
	case tensor.Bool, tensor.Uint8:
		return prim.Byte, nil
	}
	return 0, fmt.Errorf("the element type %v is not supported", s.Dtype)
}

// Bytes returns the size of the value.
func (s Spec) Bytes() int { return prim.Count(s.Shape) * int(s.Dtype.Size()) }

// Check says why v cannot be a value of this kind, if it cannot.
func (s Spec) Check(v gorgonia.Value) error {
	dense, isDense := v.(*tensor.Dense)
	switch {
	case v == nil || isDense && dense == nil:
		return fmt.Errorf("has no value; bind one with gorgonia.Let or WithValue")
	case v.Dtype() != s.Dtype:
		return fmt.Errorf("is %v but its value is %v", s.Dtype, v.Dtype())
	case !s.Shape.Eq(v.Shape()) && (prim.Count(s.Shape) != 1 || prim.Count(v.Shape()) != 1):
		return fmt.Errorf("has the shape %v but its value has the shape %v", s.Shape, v.Shape())
	case !isDense && scalarMemory(v) == nil:
		return fmt.Errorf("has a value of type %T; only dense tensors and scalars are supported", v)
	case isDense && len(dense.Raw) == 0:
		return fmt.Errorf("is held by a machine's optimizer; call that machine's SyncWeights first")
	case isDense && dense.IsMasked():
		return fmt.Errorf("has a masked tensor as its value, which is not supported")
	}
	if _, whole := Memory(v); !whole && len(dense.Strides()) != len(dense.Shape()) {
		return fmt.Errorf("has a value whose strides %v do not fit its shape; pass a Materialize()d copy", dense.Strides())
	}
	return nil
}

// New returns a zero value and its memory.
func (s Spec) New() (gorgonia.Value, []byte) {
	memory := make([]byte, s.Bytes())
	return s.Over(memory), memory
}

// Over returns a value that lives in the given memory.
func (s Spec) Over(memory []byte) gorgonia.Value {
	if !s.Scalar {
		dense := s.header()
		dense.Raw = memory[:s.Bytes():s.Bytes()]
		return dense
	}
	first := unsafe.Pointer(&memory[0])
	switch s.Dtype {
	case tensor.Float32:
		return (*gorgonia.F32)(first)
	case tensor.Float64:
		return (*gorgonia.F64)(first)
	case tensor.Int:
		return (*gorgonia.I)(first)
	case tensor.Int64:
		return (*gorgonia.I64)(first)
	case tensor.Int32:
		return (*gorgonia.I32)(first)
	case tensor.Bool:
		return (*gorgonia.B)(first)
	}
	return (*gorgonia.U8)(first)
}

// header makes a tensor with no memory, which tensor.New cannot.
func (s Spec) header() *tensor.Dense {
	dense := tensor.New(tensor.Of(s.Dtype), tensor.WithShape(1))
	dense.AP = tensor.MakeAP(s.Shape.Clone(), prim.RowMajor(s.Shape), dense.DataOrder(), tensor.NotTriangle)
	dense.Raw = nil
	return dense
}

// Memory returns the elements of a checked value where they lie, if they are
// row-major with no gaps. It allocates nothing.
func Memory(v gorgonia.Value) (memory []byte, whole bool) {
	dense, ok := v.(*tensor.Dense)
	if !ok {
		return scalarMemory(v), true
	}
	shape, strides := dense.Shape(), dense.Strides()
	size := prim.Count(shape) * int(dense.Dtype().Size())
	if len(strides) != len(shape) {
		return dense.Raw, len(dense.Raw) == size
	}
	stride := 1
	for axis, length := range slices.Backward(shape) {
		if length > 1 && strides[axis] != stride {
			return nil, false
		}
		stride *= length
	}
	return dense.Raw[:size], true
}

func scalarMemory(v gorgonia.Value) []byte {
	switch scalar := v.(type) {
	case *gorgonia.F32:
		return memoryOf(scalar)
	case *gorgonia.F64:
		return memoryOf(scalar)
	case *gorgonia.I:
		return memoryOf(scalar)
	case *gorgonia.I64:
		return memoryOf(scalar)
	case *gorgonia.I32:
		return memoryOf(scalar)
	case *gorgonia.B:
		return memoryOf(scalar)
	case *gorgonia.U8:
		return memoryOf(scalar)
	}
	return nil
}

func memoryOf[T prim.Element](scalar *T) []byte { return prim.Bytes(unsafe.Slice(scalar, 1)) }

// Read copies a checked value to row-major memory.
func Read(dst []byte, v gorgonia.Value) { transfer(v, dst, false) }

// Write copies row-major memory into a checked value.
func Write(v gorgonia.Value, src []byte) { transfer(v, src, true) }

func transfer(v gorgonia.Value, flat []byte, intoValue bool) {
	if memory, whole := Memory(v); whole {
		walk(memory, flat, nil, nil, len(memory), intoValue)
		return
	}
	dense := v.(*tensor.Dense)
	shape, strides := dense.Shape(), dense.Strides()
	if len(strides) == 1 { // rows and columns have a single stride
		shape = tensor.Shape{prim.Count(shape)}
	}
	walk(dense.Raw, flat, shape, strides, int(dense.Dtype().Size()), intoValue)
}

// walk copies between strided and flat memory, whose elements have the given size.
func walk(strided, flat []byte, shape, strides []int, size int, intoStrided bool) {
	if len(shape) == 0 || len(shape) == 1 && strides[0] == 1 {
		size *= prim.Count(shape)
		if intoStrided {
			copy(strided[:size], flat)
		} else {
			copy(flat, strided[:size])
		}
		return
	}
	row := prim.Count(shape[1:]) * size
	for i := range shape[0] {
		walk(strided[i*strides[0]*size:], flat[i*row:], shape[1:], strides[1:], size, intoStrided)
	}
}

// Flat returns a checked value's elements in row-major order: its own memory if
// that is so arranged, and otherwise a copy.
func Flat(v gorgonia.Value) []byte {
	memory, whole := Memory(v)
	if !whole {
		_, memory = Like(v).New()
		Read(memory, v)
	}
	return memory
}
