package gemm

import (
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// A ReLU leaves half or more of its results, and of its gradients, exactly zero.
// A sparse product lists the rest of its left operand and multiplies only those,
// by a block of the right operand that stays in L1. It loads a vector for each
// multiply-add, so it is slower than a dense one unless it can skip a good share.
const (
	sparseBlockBytes = 24 << 10
	// Listing the entries and packing a block must be spread over this much work.
	// Either the panels or the columns suffice.
	sparseMinRows, sparseMinDepth, sparseMinPanels, sparseMinCols = 32, 32, 8, 256
	// sparseMaxRows and sparseMaxEntries bound the lists that exist at once.
	sparseMaxRows, sparseMaxEntries = 256, 1 << 18
	// An operand is taken for dense if its first samples hold no zero.
	sparseSamples, firstSamples = 256, 32
)

// entry is an element of the left operand, and the offset of its row in the block.
type entry struct {
	offset uint32
	value  float32
}

// sparseSweep is the argument of the sparse kernel. For each of its rows it loads
// the sums at from, adds as many entries as counts says, and stores them at to.
// Meanwhile it prefetches aheadRows rows.
type sparseSweep struct {
	entries             *entry
	counts              *uint32
	rows                int
	right, from, to     unsafe.Pointer
	fromRow, toRow      int
	ahead               uintptr
	aheadRow, aheadRows int
	minusZero           uint32
	relu                bool
}

// listing is the argument of the routine that lists the entries of some rows.
type listing struct {
	entries      *entry
	counts       *uint32
	src          unsafe.Pointer
	rows, srcRow int
	bytes        int // in a row
	// The rest is for x86.
	mask             *int32
	orders           unsafe.Pointer
	step, vectorStep uint32 // from one entry's offset to the next, and to that a vector on
}

// zeroRow is as wide as the widest sparse product.
var zeroRow [128]float32

// Sparse is the blocking of a sparse product. It covers the first Panels×Width
// columns, Rows rows at a time; the depth is cut into Blocks.
type Sparse struct {
	Rows, Width, Panels, Blocks int

	engine       *Engine
	depth, steps int
}

// Sparse plans an m×k by k×n product, if that can ever gain from zeros.
func (e *Engine) Sparse(m, n, k int) *Sparse {
	width := e.sparseVectors * e.lanes
	rows := min(sparseMaxRows, sparseMaxEntries/k/sparseMinRows*sparseMinRows)
	if width == 0 || min(m, rows) < sparseMinRows || k < sparseMinDepth || n < min(sparseMinPanels*width, sparseMinCols) {
		return nil
	}
	steps := prim.EvenPart(k, sparseBlockBytes/(width*e.size), packBytes/e.size)
	return &Sparse{Rows: prim.EvenPart(m, rows, 1), Width: width, Panels: n / width, Blocks: prim.CeilDiv(k, steps), engine: e, depth: k, steps: steps}
}

// Gains looks at fixed places of the m rows of a, so its answer depends on a alone.
func (s *Sparse) Gains(a Matrix, m int) bool {
	nonzero := uint32(0)
	for i := range uint64(sparseSamples) {
		place := prim.Bits(0, i)
		nonzero += isNonzero(*(*uint32)(a.From(int(place>>32*uint64(m)>>32), int(place&math.MaxUint32*uint64(s.depth)>>32)).At))
		if i+1 == firstSamples && nonzero == firstSamples {
			return false
		}
	}
	return float64(nonzero) <= s.engine.sparseDensity*sparseSamples
}

func isNonzero(bits uint32) uint32 { return (bits&math.MaxInt32 + math.MaxInt32) >> 31 }

// blockBytes is the room for one block's counts and entries, and for the overshoot of vector stores.
func (s *Sparse) blockBytes() int { return prim.RoundUp(s.Rows*(8+8*s.steps), cacheLine) + cacheLine }

// workBytes is the start of the scratch memory, after which come the lists.
func (s *Sparse) workBytes() int {
	return s.engine.layout(s.steps, s.Width, s.Width).bytes() + prim.RoundUp(s.Rows*max(s.Width, s.steps)*s.engine.size, cacheLine) + 2*cacheLine
}

// ScratchBytes returns the memory that List fills and Multiply uses.
func (s *Sparse) ScratchBytes() int { return s.workBytes() + s.Blocks*s.blockBytes() }

func (s *Sparse) list(scratch []byte, block int) (counts *uint32, entries *entry) {
	memory := scratch[s.workBytes()+block*s.blockBytes():]
	return (*uint32)(unsafe.Pointer(&memory[0])), (*entry)(unsafe.Pointer(&memory[8*s.Rows]))
}

// List records the entries of the first rows of a.
func (s *Sparse) List(a Matrix, rows int, scratch []byte) {
	e := s.engine
	l := listing{rows: rows}
	for block := range s.Blocks {
		src, depth := a.From(0, block*s.steps), min(s.steps, s.depth-block*s.steps)
		if src.Col != e.size {
			byRows := e.layout(rows, depth, s.steps)
			byRows.at = unsafe.Pointer(&scratch[0])
			e.Pack(byRows, src, rows)
			src = Matrix{byRows.at, byRows.step, e.size}
		}
		l.src, l.srcRow, l.bytes = src.At, src.Row, depth*e.size
		l.counts, l.entries = s.list(scratch, block)
		if e.level == isa.Portable {
			listGo(&l, s.Width*e.size)
		} else {
			listRows(&l, s.Width*e.size)
		}
	}
}

// Multiply computes one panel of columns for the listed rows.
func (s *Sparse) Multiply(out Output, b Matrix, panel, rows int, scratch []byte) {
	e, rowBytes := s.engine, s.Width*s.engine.size
	out, b = e.From(out, 0, panel*s.Width), b.From(0, panel*s.Width)
	right := e.layout(s.steps, s.Width, s.Width)
	right.at = unsafe.Pointer(&scratch[0])
	sums := unsafe.Pointer(&scratch[right.bytes()])
	sweep := sparseSweep{rows: rows, right: right.at, from: unsafe.Pointer(&zeroRow), to: sums, toRow: rowBytes, minusZero: 1 << 31}
	if out.Add {
		sweep.from, sweep.fromRow = out.At, out.Row
	} else if out.Bias != nil {
		sweep.from = out.Bias
	}
	for block := range s.Blocks {
		k := block * s.steps
		depth := min(s.steps, s.depth-k)
		if b.Col == e.size {
			for i := range depth {
				copy(scratch[i*rowBytes:][:rowBytes], unsafe.Slice((*byte)(b.From(k+i, 0).At), rowBytes))
			}
		} else {
			e.Pack(right, b.From(k, 0), depth)
		}
		sweep.ahead = uintptr(b.At) + uintptr((k+depth)*b.Row)
		if block == s.Blocks-1 {
			sweep.to, sweep.toRow, sweep.relu = out.At, out.Row, out.ReLU
			sweep.ahead = uintptr(b.At) + uintptr(s.Width*b.Col)
		}
		sweep.aheadRow, sweep.aheadRows = b.Row, s.steps
		if b.Col != e.size {
			sweep.aheadRow, sweep.aheadRows = b.Col, s.Width
		}
		sweep.counts, sweep.entries = s.list(scratch, block)
		if e.level == isa.Portable {
			sparseGo(&sweep)
		} else {
			e.sweepSparse(&sweep)
		}
		sweep.from, sweep.fromRow = sums, rowBytes
	}
}
