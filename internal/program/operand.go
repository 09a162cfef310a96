package program

import "github.com/lockstep/lockstep/internal/prim"

// Class says who owns a buffer and how long it lasts.
type Class uint8

const (
	// Temp lives within one run, in the program's arena.
	Temp Class = iota
	// External is memory that the caller binds before each run.
	External
	// State is device memory that lasts from run to run; it starts as zeros.
	State
)

// Buffer is a flat array. Its identity is its address.
type Buffer struct {
	Name  string
	DType prim.DType
	Len   int
	Class Class
	// Constant promises that the contents stay the same from run to run, so that
	// a device may keep a copy in a layout of its own.
	Constant bool
}

// Bytes returns the buffer's size.
func (b *Buffer) Bytes() int { return b.Len * b.DType.Size() }

// Mode says how an output is written.
type Mode uint8

// AddIfAccumulating is for the first write to a gradient: see Step.Adds. When
// not adding, the old contents may be NaN and must not be used.
const (
	Overwrite Mode = iota
	Add
	AddIfAccumulating
)

// Operand is a strided view of a buffer, measured in elements. Strides are
// never negative.
type Operand struct {
	Buffer         *Buffer
	Offset         int
	Shape, Strides []int
	// Shifts move the view when slice bounds change between steps. The
	// executor applies them; devices see only the resulting address.
	Shifts []Shift
	// Within bounds a view of a State buffer, wherever Shifts may move it.
	Within [2]int
	Mode   Mode
}

// Shift adds Stride elements to an offset for each position that the slice
// numbered Slot has moved since the program was built.
type Shift struct{ Slot, Stride int }

// Contiguous returns a row-major view of the buffer from offset on.
func Contiguous(buffer *Buffer, offset int, shape ...int) Operand {
	return Operand{Buffer: buffer, Offset: offset, Shape: shape, Strides: prim.RowMajor(shape)}
}

// DType returns the element type.
func (o Operand) DType() prim.DType { return o.Buffer.DType }

// Count returns the number of points in the view.
func (o Operand) Count() int { return prim.Count(o.Shape) }

// Span returns the elements from the view's first to its last, both included.
func (o Operand) Span() int {
	span := 1
	for axis, size := range o.Shape {
		span += (size - 1) * o.Strides[axis]
	}
	return span
}
