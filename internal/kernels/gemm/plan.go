package gemm

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

const (
	// blockTiles bounds the rows of tiles between two packings of the right operand.
	blockTiles = 176
	// stripTiles is the rows of tiles that are packed at a time, just before their first use.
	stripTiles = 8
	// l1Bytes is how much of an operand can be read with any stride at no cost.
	l1Bytes = 16 << 10
	// streamDepth is the number of rows of the right operand that are read side
	// by side when it is not packed: few enough for the hardware to prefetch.
	streamDepth = 16
)

// Plan is the blocking of one shape of product.
type Plan struct {
	engine              *Engine
	depth               int
	blockRows           int
	blockDepth          int
	blockCols           int
	panelWidth          int
	packLeft, packRight bool
}

// Plan prepares for products of an m×k matrix and a k×n matrix with the strides of a and b.
func (e *Engine) Plan(m, n, k int, a, b Matrix) Plan {
	p := Plan{engine: e, depth: k, panelWidth: e.panelWidth(n)}
	p.blockRows = evenBlock(m, blockTiles*e.tileRows, e.tileRows)
	p.blockDepth = evenBlock(k, e.blockDepth, stepsPerPrefetch)
	p.packLeft = a.Col != e.size && k*a.Col > l1Bytes
	small := k*b.Row <= l1Bytes
	p.packRight = b.Col != e.size || n%e.lanes != 0 || !small && m > e.tileRows
	if !p.packRight && !small && n > p.panelWidth {
		p.blockDepth = streamDepth
	}
	p.blockCols = e.blockCols(p.blockDepth, n, p.panelWidth)
	return p
}

// workspace is the scratch memory of one call of Multiply.
type workspace struct {
	rows, steps []int
	left, right Panels
}

// parts returns the layouts of the packed blocks, which are empty if not needed.
func (p *Plan) parts() (left, right Panels) {
	left = p.engine.layout(p.blockDepth, 0, p.engine.tileRows)
	right = p.engine.layout(p.blockDepth, 0, p.panelWidth)
	if p.packLeft {
		left.cols = p.blockRows
	}
	if p.packRight {
		right.cols = p.blockCols
	}
	return left, right
}

// ScratchBytes returns the memory that Multiply needs.
func (p *Plan) ScratchBytes() int {
	left, right := p.parts()
	return left.bytes() + right.bytes() + (p.blockRows+p.blockDepth)*intSize
}

func (p *Plan) workspace(scratch []byte, a Matrix) (w workspace) {
	w.left, w.right = p.parts()
	w.right.at = unsafe.Pointer(&scratch[0])
	w.left.at = unsafe.Pointer(&scratch[w.right.bytes()])
	tables := prim.As[int](scratch[w.right.bytes()+w.left.bytes():])
	w.rows, w.steps = tables[:p.blockRows], tables[p.blockRows:][:p.blockDepth]
	if !p.packLeft {
		Offsets(w.rows, a.Row)
		Offsets(w.steps, a.Col)
		return w
	}
	Offsets(w.steps, w.left.step)
	for row, panel := 0, 0; row < len(w.rows); row, panel = row+w.left.width, panel+w.left.next {
		for i := range w.left.width {
			w.rows[row+i] = panel + i*p.engine.size
		}
	}
	return w
}

// Multiply computes m rows and n columns of the planned product; a, b and out
// start at the first of them. Columns must be divided at multiples of Lanes.
// The scratch memory is aligned to a cache line.
func (p *Plan) Multiply(out Output, a, b Matrix, m, n int, scratch []byte) {
	e, w := p.engine, p.workspace(scratch, a)
	for row := 0; row < m; row += p.blockRows {
		rows := min(p.blockRows, m-row)
		for k := 0; k < p.depth; k += p.blockDepth {
			depth := min(p.blockDepth, p.depth-k)
			left := Left{w.left.at, w.rows[:rows], w.steps[:depth]}
			if !p.packLeft {
				left.At = a.From(row, k).At
			}
			for col := 0; col < n; col += p.blockCols {
				right := p.right(&w, b.From(k, col), depth, min(p.blockCols, n-col))
				block := e.From(out, row, col).stage(k == 0, k+depth == p.depth)
				next := p.nextRight(b, k, col, n)
				if p.packLeft && col == 0 {
					p.packAndMultiply(block, left, w.left, a.From(row, k), right, next)
				} else {
					e.multiplyBlock(block, left, right, next)
				}
			}
		}
	}
}

func (p *Plan) right(w *workspace, b Matrix, depth, cols int) Panels {
	if !p.packRight {
		return p.engine.InPlace(b, cols)
	}
	block := w.right.Columns(0, cols)
	p.engine.Pack(block, b, depth)
	return block
}

// nextRight returns the block of b that is packed after the one at (k, col).
func (p *Plan) nextRight(b Matrix, k, col, n int) Region {
	if col += p.blockCols; col >= n {
		k, col = k+p.blockDepth, 0
	}
	if k >= p.depth || !p.packRight {
		return Region{}
	}
	return p.engine.Region(b.From(k, col), min(p.blockDepth, p.depth-k), min(p.blockCols, n-col))
}

// packAndMultiply packs a block of a strip by strip, and prefetches each strip
// during the product of the one before.
func (p *Plan) packAndMultiply(out Output, left Left, packed Panels, a Matrix, right Panels, next Region) {
	e, rows, depth := p.engine, len(left.Rows), len(left.Steps)
	stripRows := evenBlock(rows, stripTiles*e.tileRows, e.tileRows)
	for row := 0; row < rows; row += stripRows {
		end := min(row+stripRows, rows)
		e.Pack(packed.Columns(row, end-row), a.From(row, 0).Transposed(), depth)
		ahead := next
		if end < rows {
			ahead = e.Region(a.From(end, 0), min(stripRows, rows-end), depth)
		}
		e.multiplyBlock(e.From(out, row, 0), Left{left.At, left.Rows[row:end], left.Steps}, right, ahead)
	}
}
