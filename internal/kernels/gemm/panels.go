package gemm

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// Matrix is a strided matrix. Row and Col are in bytes.
type Matrix struct {
	At       unsafe.Pointer
	Row, Col int
}

// From returns the part of the matrix from a row and a column on.
func (m Matrix) From(row, col int) Matrix {
	m.At = unsafe.Add(m.At, row*m.Row+col*m.Col)
	return m
}

// Transposed returns the same memory with rows and columns exchanged.
func (m Matrix) Transposed() Matrix { return Matrix{m.At, m.Col, m.Row} }

// Panels is the right operand of a product, cut into strips as wide as a tile.
// Its rows can be read in whole vectors; lanes past the last column hold anything.
type Panels struct {
	at          unsafe.Pointer
	cols, width int // columns in all, and in a panel
	step, next  int // bytes to the next row, and to the next panel
}

// Below returns the panels from a row on.
func (p Panels) Below(row int) Panels {
	p.at = unsafe.Add(p.at, row*p.step)
	return p
}

// Columns returns count columns from the start of a panel on.
func (p Panels) Columns(first, count int) Panels {
	p.at, p.cols = unsafe.Add(p.at, first/p.width*p.next), count
	return p
}

// Width returns the columns in a panel.
func (p Panels) Width() int { return p.width }

// panelWidth picks the widest panels, unless the matrix is narrow and panels of
// two vectors cover it evenly, with tiles as large or a last one that is larger.
func (e *Engine) panelWidth(cols int) int {
	vectors := prim.CeilDiv(cols, e.lanes)
	even := vectors == 4 || vectors <= 16 && vectors%2 == 0 && vectors%3 != 0 && 2*e.tileRows == e.tileSums
	if even && e.tileVectors == 3 {
		vectors = 2
	}
	return min(vectors, e.tileVectors) * e.lanes
}

// layout returns packed panels with no memory yet. A spare cache line after
// each takes the overshoot of vector stores, and spreads them over cache sets.
func (e *Engine) layout(depth, cols, width int) Panels {
	step := width * e.size
	return Panels{cols: cols, width: width, step: step, next: prim.RoundUp(depth*step, cacheLine) + cacheLine}
}

func (p Panels) bytes() int { return prim.CeilDiv(p.cols, p.width) * p.next }

// PanelBytes returns the memory that Panels needs, a multiple of the cache line.
func (e *Engine) PanelBytes(depth, cols int) int {
	return e.layout(depth, cols, e.panelWidth(cols)).bytes()
}

// Panels lays out a right operand in memory, for Pack to fill.
func (e *Engine) Panels(memory []byte, depth, cols int) Panels {
	p := e.layout(depth, cols, e.panelWidth(cols))
	p.at = unsafe.Pointer(&memory[:p.bytes()][0])
	return p
}

// InPlace views a matrix as panels. Its rows must be contiguous, and readable
// up to a whole number of vectors.
func (e *Engine) InPlace(m Matrix, cols int) Panels {
	width := e.panelWidth(cols)
	return Panels{at: m.At, cols: cols, width: width, step: m.Row, next: width * e.size}
}

// Combine reads the rows of src in groups, one row for each column of weights,
// and multiplies each group by the weights. Row i of the product for group g
// becomes row g of the panels that lie i*stride bytes after dst.
func (e *Engine) Combine(dst Panels, stride int, weights Left, src Panels, groups int) {
	for col := 0; col < src.cols; col += src.width {
		// With each group as a panel of its own, that is one wide product.
		wide := src.Columns(col, groups*src.width)
		wide.next = len(weights.Steps) * src.step
		e.multiplyBlock(Output{At: dst.Columns(col, dst.width).at, Row: stride}, weights, wide, Once, nil)
	}
}

// panelCopy is the argument of the routine that packs contiguous rows.
type panelCopy struct {
	dst, src                unsafe.Pointer
	rows, panels            int
	srcRow, dstRow, dstNext int
	width, vectors          int // bytes and packing vectors in a row of a panel
	mask                    *int32
}

// transposition is the argument of the routine that packs contiguous columns.
type transposition struct {
	dst, src       unsafe.Pointer
	rows, depth    int
	srcRow, dstRow int
}

// transposedBytes is the least of each column that the assembly can transpose.
const transposedBytes = 16

// Pack copies the first rows of a matrix into panels.
func (e *Engine) Pack(dst Panels, src Matrix, depth int) {
	switch {
	case e.level != isa.Portable && src.Col == e.size:
		e.copyRows(dst, src, depth)
	case e.level != isa.Portable && src.Row == e.size && depth*e.size >= transposedBytes:
		e.transposeColumns(dst, src, depth)
	case e.size == 4:
		gather[uint32](dst, src, depth)
	default:
		gather[uint64](dst, src, depth)
	}
}

func gather[T uint32 | uint64](dst Panels, src Matrix, depth int) {
	for col := 0; col < dst.cols; col += dst.width {
		panel := dst.Columns(col, min(dst.width, dst.cols-col))
		first := 0
		for ; first+4 <= panel.cols; first += 4 {
			to, from := unsafe.Add(panel.at, first*int(unsafe.Sizeof(T(0)))), src.From(0, col+first).At
			for k := range depth {
				row, at := element[[4]T](to, k*panel.step), unsafe.Add(from, k*src.Row)
				row[0], row[1], row[2], row[3] = *element[T](at, 0), *element[T](at, src.Col), *element[T](at, 2*src.Col), *element[T](at, 3*src.Col)
			}
		}
		for ; first < panel.cols; first++ {
			to, from := unsafe.Add(panel.at, first*int(unsafe.Sizeof(T(0)))), src.From(0, col+first).At
			for k := range depth {
				*element[T](to, k*panel.step) = *element[T](from, k*src.Row)
			}
		}
	}
}

func (e *Engine) copyRows(dst Panels, src Matrix, depth int) {
	for col := 0; col < dst.cols; {
		width := min(dst.width, dst.cols-col)
		c := panelCopy{
			dst: dst.Columns(col, width).at, src: src.From(0, col).At,
			rows: depth, panels: (dst.cols - col) / width,
			srcRow: src.Row, dstRow: dst.step, dstNext: dst.next,
			width: width * e.size, vectors: prim.CeilDiv(width*e.size, packBytes),
		}
		c.mask = maskOf(c.width - (c.vectors-1)*packBytes)
		copyPanels(&c)
		col += c.panels * width
	}
}

func (e *Engine) transposeColumns(dst Panels, src Matrix, depth int) {
	group := packBytes / e.size
	t := transposition{depth: depth, srcRow: src.Col, dstRow: dst.step}
	for col, panel := 0, 0; col < dst.cols; panel += dst.next {
		for lane := 0; lane < dst.width && col < dst.cols; lane, col = lane+group, col+group {
			t.dst, t.src, t.rows = unsafe.Add(dst.at, panel+lane*e.size), src.From(0, col).At, dst.cols-col
			if e.size == 4 {
				transposeF32(&t)
			} else {
				transposeF64(&t)
			}
		}
	}
}
