package schedule

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// edge ties an instruction to another that it may not be swapped with.
type edge struct {
	other int
	limit Limit
	kind  hazard
}

type hazard uint8

const (
	ordering       hazard = iota // a write after a read, or a rule of the scheduler
	overwriting                  // a write after a write
	readingResults               // a read after a write
)

// graph lists, for each instruction, the edges to earlier and to later ones.
type graph struct{ before, after [][]edge }

func (g *graph) connect(from, to int, limit Limit, kind hazard) {
	if from >= 0 && from != to {
		g.before[to] = append(g.before[to], edge{from, limit, kind})
		g.after[from] = append(g.after[from], edge{to, limit, kind})
	}
}

// extent returns the elements that an operand may touch. Only state is told
// apart by range, since many buckets share one buffer.
func extent(operand *program.Operand) (lo, hi int) {
	switch {
	case operand.Buffer.Class != program.State:
		return 0, operand.Buffer.Len
	case len(operand.Shifts) > 0:
		return operand.Within[0], operand.Within[1]
	}
	return operand.Offset, operand.Offset + operand.Span()
}

// history tracks one buffer as cells, between the bounds of all its operands.
type history struct {
	bounds []int
	cells  []cell
}

type cell struct {
	writer  int // one more than its index
	readers []int
}

// dependencies finds the order that data requires, and chains the starts so
// that no two collectives are ever swapped.
func dependencies(p program.Program) *graph {
	histories := map[*program.Buffer]*history{}
	for _, in := range p {
		for operand := range in.Operands() {
			h := histories[operand.Buffer]
			if h == nil {
				h = &history{}
				histories[operand.Buffer] = h
			}
			if lo, hi := extent(operand); len(h.bounds) == 0 || operand.Buffer.Class == program.State {
				h.bounds = append(h.bounds, lo, hi)
			}
		}
	}
	for _, h := range histories {
		slices.Sort(h.bounds)
		h.bounds = slices.Compact(h.bounds)
		h.cells = make([]cell, len(h.bounds))
	}

	g, lastStart := &graph{make([][]edge, len(p)), make([][]edge, len(p))}, -1
	for i, in := range p {
		for operand, isOutput := range in.Operands() {
			h := histories[operand.Buffer]
			lo, hi := extent(operand)
			for at, _ := slices.BinarySearch(h.bounds, lo); h.bounds[at] < hi; at++ {
				g.touch(&h.cells[at], i, isOutput)
			}
		}
		if in.Op == program.Start {
			g.connect(lastStart, i, LimitOrder, ordering)
			lastStart = i
		}
	}
	return g
}

func (g *graph) touch(c *cell, i int, writes bool) {
	if !writes {
		g.connect(c.writer-1, i, LimitData, readingResults)
		c.readers = append(c.readers, i)
		return
	}
	g.connect(c.writer-1, i, LimitData, overwriting)
	for _, reader := range c.readers {
		g.connect(reader, i, LimitData, ordering)
	}
	*c = cell{writer: i + 1}
}
