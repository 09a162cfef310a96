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
	// copyVectors is the narrowest result that repays a copy of the left operand.
	copyVectors = 16
	// l1Bytes is how much of an operand can be read with any stride at no cost.
	l1Bytes = 16 << 10
	// streamDepth is the number of rows of the right operand that are read side
	// by side when it is not packed: few enough for the hardware to prefetch.
	streamDepth = 16
)

// Plan is the blocking of one shape of product.
type Plan struct {
	engine     *Engine
	depth      int
	blockRows  int
	blockDepth int
	blockCols  int
	panelWidth int
	left       leftForm
	packRight  bool
}

// leftForm says where the kernel reads the left operand.
type leftForm uint8

const (
	inPlace leftForm = iota
	// copied rows no longer share cache sets, as they do at a stride like 4096.
	copied
	// packed is for a transposed operand: the rows of each tile are interleaved.
	packed
)

// Plan prepares for products of an m×k matrix and a k×n matrix with the strides of a and b.
func (e *Engine) Plan(m, n, k int, a, b Matrix) Plan {
	p := Plan{engine: e, depth: k, panelWidth: e.panelWidth(n)}
	p.blockRows = evenBlock(m, blockTiles*e.tileRows, e.tileRows)
	p.blockDepth = evenBlock(k, e.blockDepth, stepsPerPrefetch)
	switch {
	case a.Col != e.size && k*a.Col > l1Bytes:
		p.left = packed
	case a.Col == e.size && m*a.Row > l1Bytes && n >= copyVectors*e.lanes:
		p.left = copied
	}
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
	switch p.left {
	case inPlace:
		left.width = 1
	case copied:
		left = p.engine.layout(p.blockDepth, p.blockRows, 1)
	case packed:
		left = p.engine.layout(p.blockDepth, p.blockRows, p.engine.tileRows)
	}
	right = p.engine.layout(p.blockDepth, 0, p.panelWidth)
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
	if p.left == inPlace {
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
			if p.left == inPlace {
				left.At = a.From(row, k).At
			}
			for col := 0; col < n; col += p.blockCols {
				right := p.right(&w, b.From(k, col), depth, min(p.blockCols, n-col))
				block := e.From(out, row, col).stage(k == 0, k+depth == p.depth)
				next := p.nextRight(b, k, col, n)
				if col == 0 {
					p.firstPass(block, left, w.left, a.From(row, k), right, next)
				} else {
					e.multiplyBlock(block, left, right, Once, &Queue{next})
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

// firstPass multiplies a block of a for the first time. It brings the block in
// strip by strip, and prefetches each during the product of the one before.
func (p *Plan) firstPass(out Output, left Left, block Panels, a Matrix, right Panels, next Region) {
	e, rows, depth := p.engine, len(left.Rows), len(left.Steps)
	stripRows := evenBlock(rows, stripTiles*e.tileRows, e.tileRows)
	for row := 0; row < rows; row += stripRows {
		end := min(row+stripRows, rows)
		switch p.left {
		case copied:
			for i := row; i < end; i++ {
				copy(unsafe.Slice((*byte)(block.Columns(i, 1).at), depth*e.size), unsafe.Slice((*byte)(a.From(i, 0).At), depth*e.size))
			}
		case packed:
			e.Pack(block.Columns(row, end-row), a.From(row, 0).Transposed(), depth)
		}
		ahead := next
		if end < rows {
			ahead = e.Region(a.From(end, 0), min(stripRows, rows-end), depth)
		}
		e.multiplyBlock(e.From(out, row, 0), Left{left.At, left.Rows[row:end], left.Steps}, right, Once, &Queue{ahead})
	}
}
