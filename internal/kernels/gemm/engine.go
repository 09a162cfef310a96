// Package gemm multiplies matrices on one thread.
//
// One kernel does all dense arithmetic. It keeps a tile of the result in
// registers, broadcasts elements of the left operand, which it finds through
// two tables of offsets, and loads rows of the right operand from panels. The
// tables let it read a plain, transposed or packed matrix, or the patches of an
// image, in place.
//
// An element of a result is a chain of multiply-adds in order of depth, cut at
// points that depend on the depth and the plan alone. So any division of rows
// and columns among threads gives the same bits.
//
// Nothing here checks bounds: callers check their operands once.
package gemm

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

const (
	cacheLine = 64
	intSize   = int(unsafe.Sizeof(0))
)

// Engine holds the kernels and block sizes for one instruction set and type.
type Engine struct {
	level isa.Level
	size  int // bytes in an element
	lanes int // elements in a vector
	// A tile has at most these rows and vectors, and this many vectors in all.
	tileRows, tileVectors, tileSums int
	// A block of the right operand stays in L2 while the left one passes by.
	blockBytes int
	// A sparse product is this many vectors wide, or never made if that is 0. It
	// is used up to this share of entries.
	sparseVectors int
	sparseDensity float64
}

// blockDepth is the longest chain of multiply-adds between two visits to the result.
const blockDepth = 256

// For returns the engine of a level for Float32 or Float64.
func For(level isa.Level, dtype prim.DType) *Engine { return &engines[level][dtype] }

// tileHeight returns the rows of the highest tile that has so many vectors.
func (e *Engine) tileHeight(vectors int) int {
	if vectors*e.tileRows <= e.tileSums {
		return e.tileRows
	}
	return e.tileSums / vectors
}

// TileRows returns the number of rows that are best multiplied together.
func (e *Engine) TileRows() int { return e.tileRows }

// Lanes returns the number of columns in a vector.
func (e *Engine) Lanes() int { return e.lanes }

// Left is the left operand of a product. Its element (i, k) lies
// Rows[i]+Steps[k] bytes from At.
type Left struct {
	At          unsafe.Pointer
	Rows, Steps []int
	// Stride, unless it is 0, is the distance between all neighbours in Steps.
	// It changes only the speed.
	Stride int
}

// Output says where a product goes. It is added to the old contents if Add is
// set; then comes the Bias of each column, if not nil, and then prim.ReLU.
type Output struct {
	At   unsafe.Pointer
	Row  int // bytes from one row to the next
	Bias unsafe.Pointer
	Add  bool
	ReLU bool
}

// From returns the part of an output from a row and a column on.
func (e *Engine) From(out Output, row, col int) Output {
	out.At = unsafe.Add(out.At, row*out.Row+col*e.size)
	if out.Bias != nil {
		out.Bias = unsafe.Add(out.Bias, col*e.size)
	}
	return out
}

// stage returns the output for one of the blocks of depth that sum to a product.
func (o Output) stage(first, last bool) Output {
	o.Add = o.Add || !first
	if !last {
		o.Bias, o.ReLU = nil, false
	}
	return o
}

// Offsets fills a table with multiples of stride, and returns it.
func Offsets(table []int, stride int) []int {
	offset := 0
	for i := range table {
		table[i] = offset
		offset += stride
	}
	return table
}
