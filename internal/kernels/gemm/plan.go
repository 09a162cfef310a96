package gemm

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

const (
	// blockRows bounds the rows between two packings of the right operand.
	blockRows = 22 * stripRows
	// stripRows is how many rows of the left operand are fetched at a time.
	// Every height of tile and of packed panel divides it.
	stripRows = 48
	// copyVectors is the narrowest result that repays a copy of the left operand.
	copyVectors = 16
	// Rows at a multiple of crowdedStride compete for the same few sets of L1.
	crowdedStride = 2048
	// l1Bytes is how much of an operand can be read with any stride at no cost.
	l1Bytes = 16 << 10
	// streamDepth is the number of rows of the right operand that are read side
	// by side when it is not packed: few enough for the hardware to prefetch.
	streamDepth = 16
	// streamRows is the most rows for which the right operand is not packed.
	streamRows = 12
)

// leftForm says where the kernel reads the left operand.
type leftForm uint8

const (
	inPlace leftForm = iota
	// copied rows have a stride that spreads them over the cache.
	copied
	// packed is for a transposed operand: the rows of each tile are interleaved.
	packed
)

// Plan is the blocking of one shape of product.
type Plan struct {
	engine *Engine
	depth  int
	// The size of a block.
	rows, steps, cols int
	form              leftForm
	packRight         bool
	// tall means that a block of the left operand does not stay in L2.
	tall bool
	// The layouts of the copies, which have no columns if they are not made.
	left, right Panels
}

// Plan prepares for products of an m×k matrix and a k×n matrix with the strides
// of a and b. One of the two strides of each is the size of an element.
func (e *Engine) Plan(m, n, k int, a, b Matrix) Plan {
	p := Plan{engine: e, depth: k, rows: prim.EvenPart(m, blockRows, stripRows), steps: prim.EvenPart(k, blockDepth, unrolledSteps)}
	p.rows = min(p.rows, m)
	width, small := e.panelWidth(n), k*b.Row <= l1Bytes
	p.packRight = b.Col != e.size || n%e.lanes != 0 || !small && m > streamRows
	if !p.packRight && !small && n > width {
		p.steps = streamDepth
	}
	// A tall operand comes from L3 once for each block of the right one, so those
	// are larger, and larger still if one can hold it all.
	bytes := e.blockBytes
	if p.tall = p.rows*p.steps*e.size > 2*e.blockBytes; p.tall {
		if bytes *= 2; prim.RoundUp(n, width)*p.steps*e.size <= 3*e.blockBytes {
			bytes = 3 * e.blockBytes
		}
	}
	p.cols = e.blockCols(bytes, p.steps, n, width)
	p.right = e.layout(p.steps, 0, width)
	if p.packRight {
		p.right.cols = p.cols
	}

	kept := p.rows
	if n <= p.cols {
		kept = min(kept, stripRows)
	}
	switch {
	case a.Col != e.size && k*a.Col > l1Bytes:
		p.form, p.left = packed, e.layout(p.steps, kept, max(e.tileHeight(e.tileVectors), packBytes/e.size))
	case a.Col == e.size && a.Row%crowdedStride == 0 && m*a.Row > l1Bytes && n >= copyVectors*e.lanes:
		p.form, p.left = copied, e.layout(p.steps, kept, 1)
	default:
		p.left.width = 1
	}
	return p
}

// ScratchBytes returns the memory that Multiply needs.
func (p *Plan) ScratchBytes() int { return p.right.bytes() + p.left.bytes() + (p.rows+p.steps)*intSize }

// product is the state of one call of Multiply.
type product struct {
	*Plan
	left, right Panels
	tables      Left
}

func (p *Plan) start(scratch []byte, a Matrix) product {
	w := product{Plan: p, left: p.left, right: p.right}
	w.right.at = unsafe.Pointer(&scratch[0])
	w.left.at = unsafe.Pointer(&scratch[w.right.bytes()])
	tables := prim.As[int](scratch[w.right.bytes()+w.left.bytes():])
	if p.form == inPlace {
		w.tables = Left{Rows: Offsets(tables[:p.rows], a.Row), Stride: a.Col}
	} else {
		w.tables = Left{Rows: tables[:w.left.cols], Stride: w.left.step}
		for row, panel := 0, 0; row < w.left.cols; row, panel = row+w.left.width, panel+w.left.next {
			for i := range min(w.left.width, w.left.cols-row) {
				tables[row+i] = panel + i*p.engine.size
			}
		}
	}
	w.tables.Steps = Offsets(tables[p.rows:][:p.steps], w.tables.Stride)
	return w
}

// Multiply computes m rows and n columns of the planned product; a, b and out
// start at the first of them. Columns must be divided at multiples of Lanes.
// The scratch memory is aligned to a cache line.
func (p *Plan) Multiply(out Output, a, b Matrix, m, n int, scratch []byte) {
	e, w := p.engine, p.start(scratch, a)
	for row := 0; row < m; row += p.rows {
		for k := 0; k < p.depth; k += p.steps {
			for col := 0; col < n; col += p.cols {
				rows, depth, cols := min(p.rows, m-row), min(p.steps, p.depth-k), min(p.cols, n-col)
				right := w.right.Columns(0, cols)
				if p.packRight {
					e.Pack(right, b.From(k, col), depth)
				} else {
					right = e.InPlace(b.From(k, col), cols)
				}
				block := e.From(out, row, col).stage(k == 0, k+depth == p.depth)
				w.pass(block, a.From(row, k), rows, depth, right, col == 0, p.nextRight(b, k, col, n))
			}
		}
	}
}

// nextRight returns the block of b that is packed after the one at (k, col).
func (p *Plan) nextRight(b Matrix, k, col, n int) Region {
	if col += p.cols; col >= n {
		k, col = k+p.steps, 0
	}
	if k >= p.depth || !p.packRight {
		return Region{}
	}
	return p.engine.Region(b.From(k, col), min(p.steps, p.depth-k), min(p.cols, n-col))
}

// pass multiplies a block of a by one of the right operand. Unless the first is
// already in L2 it goes strip by strip, and prefetches each during the one before.
func (w *product) pass(out Output, a Matrix, rows, depth int, right Panels, first bool, next Region) {
	e, strip := w.engine, rows
	if first || w.tall {
		strip = stripRows
	}
	left, ahead := w.tables, Queue{1: next}
	left.Steps = left.Steps[:depth]
	for row := 0; row < rows; row += strip {
		count := min(strip, rows-row)
		left.Rows = w.tables.Rows[:count]
		if w.form == inPlace {
			left.At = a.From(row, 0).At
		} else {
			left.At = w.stripCopy(a, row, count, depth, first)
		}
		switch after := min(strip, rows-row-count); {
		case after == 0:
			ahead[0] = Region{}
		case first || w.form == inPlace:
			ahead[0] = e.Region(a.From(row+count, 0), after, depth)
		default:
			following := w.left.Columns(row+count, after)
			ahead[0] = Run(following.at, following.bytes())
		}
		e.multiplyBlock(e.From(out, row, 0), left, right, Once, &ahead)
	}
}

// stripCopy returns the copy of some rows of a block, which the first pass makes.
// If there is only one pass, all strips use the same memory.
func (w *product) stripCopy(a Matrix, row, count, depth int, first bool) unsafe.Pointer {
	dst := w.left.Columns(row%w.left.cols, count)
	switch {
	case !first:
	case w.form == packed:
		w.engine.Pack(dst, a.From(row, 0).Transposed(), depth)
	default:
		bytes := depth * w.engine.size
		for i := range count {
			copy(unsafe.Slice((*byte)(unsafe.Add(dst.at, i*dst.next)), bytes), unsafe.Slice((*byte)(a.From(row+i, 0).At), bytes))
		}
	}
	return dst.at
}
