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
	p.tall = p.rows*p.steps*e.size > 2*e.blockBytes
	if p.tall {
		bytes *= 2
		if prim.RoundUp(n, width)*p.steps*e.size <= 3*e.blockBytes {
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
		p.form, p.left = packed, e.layout(p.steps, kept, max(e.tileHeight(e.tileVectors), packedLeftBytes/e.size))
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

// PanelWidth returns the columns at whose multiples the product is best divided.
func (p *Plan) PanelWidth() int { return p.right.width }

// SliceWidth returns the fewest columns that are worth a call of Multiply, or 0
// if each call would have to copy much of the left operand again.
func (p *Plan) SliceWidth(rows int) int {
	if p.form != inPlace && !p.keepsLeft(rows) {
		return 0
	}
	return 2 * p.right.width
}

func (p *Plan) keepsLeft(rows int) bool { return p.depth <= p.steps && rows <= p.left.cols }

// Part is the rows and columns of a planned product that one call computes.
// Columns are divided at multiples of Lanes.
type Part struct {
	Rows, Cols int
	// Following is how many of the next columns this thread is likely to compute next.
	Following int
	// Resumes says that the last call with this scratch memory had the same left operand.
	Resumes bool
}

// Multiply computes a part of the product; a, b and out start at its first row
// and column. The scratch memory is aligned to a cache line.
func (p *Plan) Multiply(out Output, a, b Matrix, part Part, scratch []byte) {
	e, w, copied := p.engine, p.start(scratch, a), part.Resumes && p.keepsLeft(part.Rows)
	for row := 0; row < part.Rows; row += p.rows {
		for k := 0; k < p.depth; k += p.steps {
			for col := 0; col < part.Cols; col += p.cols {
				rows, depth, cols := min(p.rows, part.Rows-row), min(p.steps, p.depth-k), min(p.cols, part.Cols-col)
				right := w.right.Columns(0, cols)
				if p.packRight {
					e.Pack(right, b.From(k, col), depth)
				} else {
					right = e.InPlace(b.From(k, col), cols)
				}
				block := e.From(out, row, col).stage(k == 0, k+depth == p.depth)
				w.pass(block, a.From(row, k), rows, depth, right, col == 0 && !copied, p.nextRight(b, k, col, part))
			}
		}
	}
}

// nextRight returns the block of b that is packed after the one at (k, col).
func (p *Plan) nextRight(b Matrix, k, col int, part Part) Region {
	end := part.Cols
	col += p.cols
	if col >= end {
		k, col = k+p.steps, 0
	}
	if k >= p.depth {
		k, col, end = 0, end, end+part.Following
	}
	if col == end || !p.packRight {
		return Region{}
	}
	return p.engine.Region(b.From(k, col), min(p.steps, p.depth-k), min(p.cols, end-col))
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
