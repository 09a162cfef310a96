package gemm

import "unsafe"

// sweep is the argument of a kernel: a grid of tiles of one size. Strides are in bytes.
type sweep struct {
	left        unsafe.Pointer
	rows, steps *int
	depth       int

	right                unsafe.Pointer
	rightStep, rightNext int

	out    unsafe.Pointer
	outRow int
	bias   unsafe.Pointer

	height, tiles   int // rows in a tile, and tiles down the grid
	vectors, panels int // vectors in a tile, and tiles across the grid
	// A tile's last vector has this many lanes, which mask selects; partial
	// means that they are not all.
	lanes              int
	mask               *int32
	partial, add, relu bool

	// The prefetch cursor moves by aheadPace along a row that stops at aheadEnd.
	aheadAt, aheadEnd               uintptr
	aheadPace, aheadRow, aheadWidth int
}

var masks = [32]int32{-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1}

// maskOf returns a vector whose first bytes are all ones.
func maskOf(bytes int) *int32 { return &masks[16-bytes/4] }

// multiplyBlock computes a product whose right operand fits in the cache.
func (e *Engine) multiplyBlock(out Output, left Left, right Panels, ahead *Queue) {
	s := sweep{
		left: left.At, steps: &left.Steps[0], depth: len(left.Steps),
		rightStep: right.step, rightNext: right.next,
		outRow: out.Row, add: out.Add, relu: out.ReLU,
	}
	rows := len(left.Rows)
	s.aheadAt, s.aheadEnd = uintptr(left.At), ^uintptr(0)
	if ahead != nil {
		ahead.feed(&s, divideUp(rows, e.tileRows)*divideUp(right.cols, right.width)*(s.depth/stepsPerPrefetch))
	}

	for col := 0; col < right.cols; {
		width := min(right.width, right.cols-col)
		s.panels = (right.cols - col) / width
		s.vectors = divideUp(width, e.lanes)
		s.lanes = width - (s.vectors-1)*e.lanes
		s.mask, s.partial = maskOf(s.lanes*e.size), s.lanes < e.lanes
		s.right = right.Columns(col, width).at
		for row := 0; row < rows; row += s.height * s.tiles {
			s.height, s.tiles = e.nextTiles(rows - row)
			corner := e.From(out, row, col)
			s.rows, s.out, s.bias = &left.Rows[row], corner.At, corner.Bias
			e.sweep(&s)
		}
		col += s.panels * width
	}
}

// nextTiles returns the height and number of the tiles that the given rows start
// with. A low tile cannot keep the FMA units busy, so the last two share their rows.
func (e *Engine) nextTiles(rows int) (height, count int) {
	switch {
	case rows <= e.tileRows:
		return rows, 1
	case rows < 2*e.tileRows:
		return (rows + 1) / 2, 2 - rows%2
	}
	count = rows / e.tileRows
	if count*e.tileRows < rows {
		count--
	}
	return e.tileRows, count
}

// Apply multiplies left by the panels, block by block, and meanwhile prefetches
// from a queue, which may be nil.
func (e *Engine) Apply(out Output, left Left, right Panels, ahead *Queue) {
	depth := len(left.Steps)
	if depth <= e.blockDepth && depth*right.cols*e.size <= e.blockBytes {
		e.multiplyBlock(out, left, right, ahead)
		return
	}
	blockDepth := evenBlock(depth, 2*e.blockDepth, stepsPerPrefetch)
	blockCols := e.blockCols(blockDepth, right.cols, right.width)
	for col := 0; col < right.cols; col += blockCols {
		columns := right.Columns(col, min(blockCols, right.cols-col))
		for k := 0; k < depth; k += blockDepth {
			end := min(k+blockDepth, depth)
			part := Left{left.At, left.Rows, left.Steps[k:end]}
			e.multiplyBlock(e.From(out, 0, col).stage(k == 0, end == depth), part, columns.Below(k), ahead)
		}
	}
}

// blockCols returns the columns in a block of the right operand.
func (e *Engine) blockCols(depth, cols, panelWidth int) int {
	return evenBlock(cols, max(e.blockBytes/(depth*e.size*panelWidth), 1)*panelWidth, panelWidth)
}
