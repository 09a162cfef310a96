package gemm

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

// sweep is the argument of a kernel: a grid of tiles of one size. Strides are in bytes.
type sweep struct {
	left        unsafe.Pointer
	rows, steps *int
	depth       int
	// leftStep is 0, or promises even steps, and panels no wider than the tile.
	leftStep int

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

	whole := right.cols / right.width
	var strips [2]strip
	count, tiles := 0, 0
	for _, across := range [2]run{{right.width, whole}, {right.cols - whole*right.width, 1}} {
		if across.size > 0 && across.count > 0 {
			tiles += strips[count].cut(e, across, len(left.Rows))
			count++
		}
	}
	ahead.feed(&s, batch.Count*tiles*(s.depth/unrolledSteps))

	for i := range batch.Count {
		s.left = unsafe.Add(left.At, i*batch.Left)
		for j := range count {
			strip, panel := &strips[j], j*whole
			col := panel * right.width
			s.right = unsafe.Add(right.at, i*batch.Right+panel*right.next)
			s.panels, s.vectors, s.lanes = strip.panels, strip.vectors, strip.lanes
			s.mask, s.partial, s.leftStep = maskOf(s.lanes*e.size), s.lanes < e.lanes, 0
			if right.step == s.vectors*e.lanes*e.size {
				s.leftStep = left.Stride
			}
			if out.Bias != nil {
				s.bias = unsafe.Add(out.Bias, col*e.size)
			}
			row := 0
			for _, down := range strip.rows {
				if down.count > 0 {
					s.height, s.tiles, s.rows = down.size, down.count, &left.Rows[row]
					s.out = unsafe.Add(out.At, i*batch.Out+row*out.Row+col*e.size)
					e.sweep(&s)
					row += down.size * down.count
				}
			}
		}
	}
}

// strip is the tiles of some panels of one width.
type strip struct {
	panels, vectors int
	lanes           int // in a tile's last vector
	rows            [3]run
}

// cut lays out the tiles, and returns their number.
func (s *strip) cut(e *Engine, across run, rows int) int {
	s.panels, s.vectors, s.lanes = across.count, 1, across.size
	for s.lanes > e.lanes {
		s.vectors, s.lanes = s.vectors+1, s.lanes-e.lanes
	}
	s.rows = cutRows(rows, e.tileHeight(s.vectors))
	return s.panels * (s.rows[0].count + s.rows[1].count + s.rows[2].count)
}

// run is some adjacent tiles of one height or width.
type run struct{ size, count int }

// cutRows returns the runs of tiles that cover some rows. A low tile cannot
// keep the FMA units busy, so the last two share their rows.
func cutRows(rows, height int) [3]run {
	if rows <= height {
		return [3]run{{rows, 1}}
	}
	whole, last := rows/height, rows%height+height
	switch {
	case last == height:
		return [3]run{{height, whole}}
	case last%2 == 0:
		return [3]run{{height, whole - 1}, {last / 2, 2}}
	}
	return [3]run{{height, whole - 1}, {last/2 + 1, 1}, {last / 2, 1}}
}

// Apply multiplies left by the panels, block by block, and meanwhile prefetches
// from a queue, which may be nil.
func (e *Engine) Apply(out Output, left Left, right Panels, batch Batch, ahead *Queue) {
	depth := len(left.Steps)
	if depth <= blockDepth && depth*right.cols*e.size <= e.blockBytes {
		e.multiplyBlock(out, left, right, batch, ahead)
		return
	}
	partDepth := prim.EvenPart(depth, 2*blockDepth, unrolledSteps)
	blockCols := e.blockCols(e.blockBytes, partDepth, right.cols, right.width)
	for col := 0; col < right.cols; col += blockCols {
		columns := right.Columns(col, min(blockCols, right.cols-col))
		for k := 0; k < depth; k += partDepth {
			end := min(k+partDepth, depth)
			part := Left{left.At, left.Rows, left.Steps[k:end], left.Stride}
			e.multiplyBlock(e.From(out, 0, col).stage(k == 0, end == depth), part, columns.Below(k), batch, ahead)
		}
	}
}

// blockCols returns the columns in a block of the right operand.
func (e *Engine) blockCols(bytes, depth, cols, panelWidth int) int {
	return prim.EvenPart(cols, max(bytes/(depth*e.size*panelWidth), 1)*panelWidth, panelWidth)
}
