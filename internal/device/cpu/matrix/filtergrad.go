package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/device"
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
	const mostGroups, budget = 8, 2 << 20
	p := partialSums{groups: min(bands, mostGroups, max(budget/bytes&^1, 2)), bytes: bytes}
	p.section = shared.add(p.groups * bytes)
	return p
}

func (p *partialSums) group(memory []byte, group int) unsafe.Pointer {
	return unsafe.Add(p.at(memory), group*p.bytes)
}

// total adds some elements of every group to those of the first, which it returns.
func (p *partialSums) total(vectors *vec.Set, memory []byte, size, first, count int) unsafe.Pointer {
	view := func(group int) vec.View {
		return vec.View{At: unsafe.Add(p.group(memory, group), first*size), ColStep: size}
	}
	for group := 1; group < p.groups; group++ {
		vectors.Move(view(0), view(group), 1, count, true)
	}
	return view(0).At
}

// filterGrad sums, band by band, the implicit product of taps by positions and
// positions by filters. That is the transpose of the filter's gradient.
type filterGrad struct {
	base
	bands   bands
	filters int
	mode    program.Mode
	inPlace bool // the result's gradient needs no packing
	// Each group is cut into rowParts tasks, and the final sum into finishers.
	rowParts, finishers int

	shared, scratch layout
	sums            partialSums
	positions, taps section
	staged, packed  section

	memory []byte // the shared memory of the current launch
	add    bool
}

func newFilterGrad(b base, instr *program.Instr) device.Kernel {
	image, grad, w := instr.In[0].Shape, instr.In[1].Shape, instr.Window
	y, x := windowAxis(w, 0, image[1], grad[1]), windowAxis(w, 1, image[2], grad[2])
	k := &filterGrad{base: b, filters: grad[3], mode: instr.Out[0].Mode}
	k.bands = b.newBands(image[0], image[3], y, x, bandPositions, true)
	depth, tileRows := k.bands.depth(), b.engine.TileRows()
	k.inPlace = k.filters%b.engine.Lanes() == 0 && (k.filters*b.size <= 2*cacheLine || depth <= 2*tileRows)

	k.sums = newPartialSums(&k.shared, k.bands.count(), depth*k.filters*b.size)
	k.positions = k.shared.add(k.bands.positions() * intSize)
	k.taps = k.shared.add(depth * intSize)
	k.staged = k.scratch.add(k.bands.stagedBytes())
	k.packed = k.scratch.add(b.engine.PanelBytes(k.bands.positions(), k.filters))
	k.rowParts = min(divideUp(b.threadsFor(instr.In[1].Count()*depth), k.sums.groups), divideUp(depth, tileRows))
	k.finishers = min(b.threadsFor(16*k.sums.groups*depth*k.filters), depth)
	return k
}

func (k *filterGrad) Launch(step *program.Step) {
	k.locate()
	k.memory, k.add = k.pool.Shared(int(k.shared)), step.Adds(k.mode)
	k.bands.positionOffsets(k.positions.table(k.memory))
	k.bands.tapOffsets(k.taps.table(k.memory), false)
	k.run(k.sums.groups*k.rowParts, int(k.scratch), k)
	k.pool.Run(k.finishers, (*filterGradTotal)(k))
	k.memory = nil
}

func (k *filterGrad) Do(task, worker int) {
	e, scratch := k.engine, k.pool.Scratch(worker, int(k.scratch))
	group := task / k.rowParts
	first, end := share(k.bands.count(), 1, group, k.sums.groups)
	row, rowEnd := share(k.bands.depth(), e.TileRows(), task%k.rowParts, k.rowParts)
	grad := gemm.Matrix{At: k.in[1].at, Row: k.filters * k.size, Col: k.size}
	out := e.From(gemm.Output{At: k.sums.group(k.memory, group), Row: grad.Row}, row, 0)
	left := gemm.Left{At: k.staged.at(scratch), Rows: k.taps.table(k.memory)[row:rowEnd]}
	for index := first; index < end; index++ {
		band := k.bands.band(index)
		k.bands.stage(k.staged.of(scratch), k.in[0].at, band)
		right := e.InPlace(grad.From(band.first, 0), k.filters)
		if !k.inPlace {
			right = e.Panels(k.packed.of(scratch), band.positions, k.filters)
			e.Pack(right, grad.From(band.first, 0), band.positions)
		}
		var ahead gemm.Region
		if index+1 < end {
			next := k.bands.band(index + 1)
			ahead = gemm.Region{At: grad.From(next.first, 0).At, Rows: 1, Width: next.positions * grad.Row}
		}
		out.Add, left.Steps = index > first, k.positions.table(k.memory)[:band.positions]
		e.Apply(out, left, right, ahead)
	}
}

// filterGradTotal is the job that adds up the groups and transposes their sum.
type filterGradTotal filterGrad

func (k *filterGradTotal) Do(task, _ int) {
	depth := k.bands.depth()
	row, end := share(depth, 1, task, k.finishers)
	total := k.sums.total(k.bands.vectors, k.memory, k.size, row*k.filters, (end-row)*k.filters)
	k.bands.vectors.Move(
		vec.View{At: unsafe.Add(k.out[0].at, row*k.size), RowStep: depth * k.size, ColStep: k.size},
		vec.View{At: total, RowStep: k.size, ColStep: k.filters * k.size},
		k.filters, end-row, k.add)
}
