package gemm

import "unsafe"

// stepsPerPrefetch is how often the kernels move their prefetch cursor.
const stepsPerPrefetch = 4

// Region is Rows runs of Width bytes, Stride bytes apart. The zero Region is empty.
type Region struct {
	At                  unsafe.Pointer
	Rows, Width, Stride int
}

// Run returns contiguous memory, in rows short enough to divide among small products.
func Run(at unsafe.Pointer, bytes int) Region {
	const width = 16 * cacheLine
	return Region{at, divideUp(bytes, width), width, width}
}

// Region returns the memory of a matrix's first rows and columns.
func (e *Engine) Region(m Matrix, rows, cols int) Region {
	if m.Col != e.size {
		m, rows, cols = m.Transposed(), cols, rows
	}
	if m.Row == cols*e.size {
		return Run(m.At, rows*m.Row)
	}
	return Region{m.At, rows, cols * e.size, m.Row}
}

// Queue is memory that will soon be needed. Each product that is given it
// prefetches, and removes, as much of one region as its arithmetic can hide.
type Queue [5]Region

// feed sets a sweep's cursor, which will move the given number of times.
func (q *Queue) feed(s *sweep, moves int) {
	for i := range q {
		region := &q[i]
		if region.Rows == 0 {
			continue
		}
		skew := int(uintptr(region.At) % cacheLine)
		s.aheadWidth, s.aheadRow = region.Width+skew, region.Stride
		s.aheadAt = uintptr(region.At) - uintptr(skew)
		s.aheadEnd = s.aheadAt + uintptr(s.aheadWidth)
		s.aheadPace = min(divideUp(s.aheadWidth, max(moves/region.Rows, 1)), cacheLine)
		rows := moves / divideUp(s.aheadWidth, s.aheadPace)
		if region.Rows = max(region.Rows-rows, 0); region.Rows > 0 {
			region.At = unsafe.Add(region.At, rows*region.Stride)
		}
		return
	}
}
