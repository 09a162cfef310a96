package gemm

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

const (
	// unrolledSteps is the steps in a turn of the kernels' inner loop.
	unrolledSteps = 8
	// prefetchesPerTurn is how many lines such a turn prefetches.
	prefetchesPerTurn = 2
)

// Region is rows of width bytes, stride bytes apart. It is only ever prefetched,
// so it may reach past an operand. The zero Region is empty.
type Region struct {
	at                  uintptr
	rows, width, stride int
}

// Run returns contiguous memory, in rows short enough to divide among small products.
func Run(at unsafe.Pointer, bytes int) Region {
	const width = 16 * cacheLine
	return Region{uintptr(at), prim.CeilDiv(bytes, width), width, width}
}

// Region returns the memory of a matrix's first rows and columns.
func (e *Engine) Region(m Matrix, rows, cols int) Region {
	if m.Col != e.size {
		m, rows, cols = m.Transposed(), cols, rows
	}
	if m.Row == cols*e.size {
		return Run(m.At, rows*m.Row)
	}
	return Region{uintptr(m.At), rows, cols * e.size, m.Row}
}

// Queue is memory that will soon be needed. Each product that is given it
// prefetches, and removes, as much of one region as its arithmetic can hide.
type Queue [5]Region

// feed sets a sweep's cursor, which has the given turns of the inner loop to move in.
func (q *Queue) feed(s *sweep, turns int) {
	if q == nil || turns == 0 {
		return
	}
	for i := range q {
		region := &q[i]
		if region.rows == 0 {
			continue
		}
		skew := int(region.at % cacheLine)
		s.aheadWidth, s.aheadRow = region.width+skew, region.stride
		s.aheadAt = region.at - uintptr(skew)
		s.aheadEnd = s.aheadAt + uintptr(s.aheadWidth)
		s.aheadPace = min(prim.CeilDiv(s.aheadWidth, prefetchesPerTurn*max(turns/region.rows, 1)), cacheLine)
		rows := min(turns/prim.CeilDiv(s.aheadWidth, prefetchesPerTurn*s.aheadPace), region.rows)
		region.at, region.rows = region.at+uintptr(rows*region.stride), region.rows-rows
		return
	}
}
