package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/program"
)

// partialSums divides a sum over bands into groups, which threads can make
// side by side. The groups depend on shapes alone, and are added in order.
type partialSums struct {
	groups int
	bytes  int // in one group's sum
	section
}

func newPartialSums(shared *layout, bands, bytes int) partialSums {
	const mostGroups, budget = 16, 2 << 20
	p := partialSums{groups: min(bands, mostGroups, max(budget/bytes&^1, 2)), bytes: bytes}
	p.section = shared.add(p.groups * bytes)
	return p
}

func (p *partialSums) group(memory []byte, group int) unsafe.Pointer {
	return unsafe.Add(p.at(memory), group*p.bytes)
}

// total adds some bytes of every group, from an offset on, to those of the first, which it returns.
func (p *partialSums) total(b *base, memory []byte, offset, bytes int) unsafe.Pointer {
	view := func(group int) vec.View {
		return vec.View{At: unsafe.Add(p.group(memory, group), offset), ColStep: b.size}
	}
	for group := 1; group < p.groups; group++ {
		b.vectors.Move(view(0), view(group), 1, bytes/b.size, true)
	}
	return view(0).At
}

// filterSums holds partial sums of the transpose of a filter's gradient, and is
// the job that adds them up.
type filterSums struct {
	partialSums
	base                  *base
	mode                  program.Mode
	depth, filters, tasks int

	memory []byte // the shared memory of the current launch
	add    bool
}

func newFilterSums(b *base, shared *layout, bands int, c *correlation, mode program.Mode) filterSums {
	s := filterSums{base: b, mode: mode, depth: c.channels * c.taps(), filters: c.outputs}
	s.partialSums = newPartialSums(shared, bands, s.depth*s.filters*b.size)
	s.tasks = min(b.threadsFor(16*s.groups*s.depth*s.filters), s.depth)
	return s
}

// matrix returns a group's sum, which has a row for each channel and tap.
func (s *filterSums) matrix(memory []byte, group int) gemm.Matrix {
	return gemm.Matrix{At: s.group(memory, group), Row: s.filters * s.base.size, Col: s.base.size}
}

// write puts the total in the instruction's output.
func (s *filterSums) write(memory []byte, step *program.Step) {
	s.memory, s.add = memory, step.Adds(s.mode)
	s.base.pool.Run(s.tasks, s)
	s.memory = nil
}

func (s *filterSums) Do(task, _ int) {
	b, rowBytes := s.base, s.filters*s.base.size
	row, end := share(s.depth, 1, task, s.tasks)
	b.vectors.Move(
		vec.View{At: unsafe.Add(b.out[0].at, row*b.size), RowStep: s.depth * b.size, ColStep: b.size},
		vec.View{At: s.total(b, s.memory, row*rowBytes, (end-row)*rowBytes), RowStep: b.size, ColStep: rowBytes},
		s.filters, end-row, s.add)
}
