package program

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
)

// IsContiguous reports whether the view is row-major with no gaps.
func (o Operand) IsContiguous() bool {
	stride := 1
	for axis, size := range slices.Backward(o.Shape) {
		if size > 1 && o.Strides[axis] != stride {
			return false
		}
		stride *= size
	}
	return true
}

// SameView reports whether both address the same elements in the same order.
func (o Operand) SameView(other Operand) bool {
	return o.Buffer == other.Buffer && o.Offset == other.Offset && slices.Equal(o.Shape, other.Shape) &&
		slices.Equal(o.Strides, other.Strides) && slices.Equal(o.Shifts, other.Shifts)
}

// With returns the view as an output in the given mode.
func (o Operand) With(mode Mode) Operand {
	o.Mode = mode
	return o
}

// Select returns a view of the given axes, in their order. Any axis left out
// must have size 1.
func (o Operand) Select(axes []int) Operand {
	shape, strides := make([]int, len(axes)), make([]int, len(axes))
	for i, axis := range axes {
		shape[i], strides[i] = o.Shape[axis], o.Strides[axis]
	}
	o.Shape, o.Strides = shape, strides
	return o
}

// Expand repeats axes of size 1 to fill a shape of the same rank.
func (o Operand) Expand(shape []int) Operand {
	strides := slices.Clone(o.Strides)
	for axis, size := range shape {
		if o.Shape[axis] != size {
			strides[axis] = 0
		}
	}
	o.Shape, o.Strides = shape, strides
	return o
}

// Slice takes count positions of an axis. A slot above zero makes it movable.
func (o Operand) Slice(axis, start, step, count, slot int) Operand {
	stride := o.Strides[axis]
	o.Offset += start * stride
	o.Shape, o.Strides = slices.Clone(o.Shape), slices.Clone(o.Strides)
	o.Shape[axis], o.Strides[axis] = count, stride*step
	if slot > 0 {
		o.Shifts = append(slices.Clip(o.Shifts), Shift{slot, stride})
	}
	return o
}

// Reshape returns the same elements under another shape, if strides can say it.
func (o Operand) Reshape(shape []int) (Operand, bool) {
	strides := prim.RowMajor(shape)
	to := len(shape) - 1
	for from := len(o.Shape) - 1; from >= 0; {
		if o.Shape[from] == 1 {
			from--
			continue
		}
		// Take the longest run of axes that one stride walks, and deal it out.
		stride, run := o.Strides[from], o.Shape[from]
		for from--; from >= 0 && (o.Shape[from] == 1 || o.Strides[from] == stride*run); from-- {
			run *= o.Shape[from]
		}
		dealt := 1
		for ; dealt < run; to-- {
			strides[to] = stride * dealt
			dealt *= shape[to]
		}
		if dealt != run {
			return o, false
		}
	}
	o.Shape, o.Strides = shape, strides
	return o, true
}
