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

// Batch repeats a product Count times. The other fields are the bytes from one
// product's operand to the next one's.
type Batch struct{ Count, Out, Left, Right int }

// Once is the batch of one product.
var Once = Batch{Count: 1}

// multiplyBlock computes products whose right operands each fit in the cache.
func (e *Engine) multiplyBlock(out Output, left Left, right Panels, batch Batch, ahead *Queue) {
	var s sweep
	s.steps, s.depth, s.rightStep, s.rightNext = &left.Steps[0], len(left.Steps), right.step, right.next
	s.outRow, s.add, s.relu = out.Row, out.Add, out.ReLU
	s.aheadAt, s.aheadEnd = uintptr(left.At), ^uintptr(0)

	var heights [3]run
	rows := e.cutRows(heights[:0], len(left.Rows))
	whole := right.cols / right.width
	cols := [2]run{{right.width, whole}, {right.cols - whole*right.width, 1}}
	moves := (len(left.Rows) + e.tileRows - 1) / e.tileRows * (whole + min(cols[1].size, 1)) * (s.depth / stepsPerPrefetch)
	ahead.feed(&s, batch.Count*moves)

	for i := range batch.Count {
		s.left, s.right = unsafe.Add(left.At, i*batch.Left), unsafe.Add(right.at, i*batch.Right)
		col := 0
		for _, across := range cols {
			if across.size == 0 || across.count == 0 {
				continue
			}
			if col > 0 {
				s.right = unsafe.Add(s.right, whole*right.next)
			}
			s.panels, s.vectors, s.lanes = across.count, 1, across.size
			for s.lanes > e.lanes {
				s.vectors, s.lanes = s.vectors+1, s.lanes-e.lanes
			}
			s.mask, s.partial = maskOf(s.lanes*e.size), s.lanes < e.lanes
			if out.Bias != nil {
				s.bias = unsafe.Add(out.Bias, col*e.size)
			}
			row := 0
			for _, down := range rows {
				s.height, s.tiles, s.rows = down.size, down.count, &left.Rows[row]
				s.out = unsafe.Add(out.At, i*batch.Out+row*out.Row+col*e.size)
				e.sweep(&s)
				row += down.size * down.count
			}
			col += across.size * across.count
		}
	}
}

// run is some adjacent tiles of one height or width.
type run struct{ size, count int }

// cutRows appends the runs of tiles that cover some rows. A low tile cannot
// keep the FMA units busy, so the last two share their rows.
func (e *Engine) cutRows(runs []run, rows int) []run {
	if rows <= e.tileRows {
		return append(runs, run{rows, 1})
	}
	whole, rest := rows/e.tileRows, rows%e.tileRows
	if rest == 0 {
		return append(runs, run{e.tileRows, whole})
	}
	if whole > 1 {
		runs = append(runs, run{e.tileRows, whole - 1})
	}
	if rest += e.tileRows; rest%2 == 0 {
		return append(runs, run{rest / 2, 2})
	}
	return append(runs, run{rest/2 + 1, 1}, run{rest / 2, 1})
}

// Apply multiplies left by the panels, block by block, and meanwhile prefetches
// from a queue, which may be nil.
func (e *Engine) Apply(out Output, left Left, right Panels, batch Batch, ahead *Queue) {
	depth := len(left.Steps)
	if depth <= e.blockDepth && depth*right.cols*e.size <= e.blockBytes {
		e.multiplyBlock(out, left, right, batch, ahead)
		return
	}
	blockDepth := evenBlock(depth, 2*e.blockDepth, stepsPerPrefetch)
	blockCols := e.blockCols(blockDepth, right.cols, right.width)
	for col := 0; col < right.cols; col += blockCols {
		columns := right.Columns(col, min(blockCols, right.cols-col))
		for k := 0; k < depth; k += blockDepth {
			end := min(k+blockDepth, depth)
			part := Left{left.At, left.Rows, left.Steps[k:end]}
			e.multiplyBlock(e.From(out, 0, col).stage(k == 0, end == depth), part, columns.Below(k), batch, ahead)
		}
	}
}

// blockCols returns the columns in a block of the right operand.
func (e *Engine) blockCols(depth, cols, panelWidth int) int {
	return evenBlock(cols, max(e.blockBytes/(depth*e.size*panelWidth), 1)*panelWidth, panelWidth)
}
