package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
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

// total adds part of every group to that of the first, which it returns. The
// part is some runs of width bytes, from an offset on.
func (p *partialSums) total(b *base, memory []byte, offset, width, runs, stride int) unsafe.Pointer {
	view := func(group int) vec.View {
		return vec.View{At: unsafe.Add(p.group(memory, group), offset), RowStep: stride, ColStep: b.size}
	}
	for group := 1; group < p.groups; group++ {
		b.vectors.Move(view(0), view(group), runs, width/b.size, true)
	}
	return view(0).At
}

// writeFilterGrad writes some rows of the transposed gradient, which has depth in all.
func (b *base) writeFilterGrad(m gemm.Matrix, rows span, depth, filters int, add bool) {
	b.vectors.Move(
		vec.View{At: unsafe.Add(b.out[0].at, rows.start*b.size), RowStep: depth * b.size, ColStep: b.size},
		vec.View{At: m.At, RowStep: m.Col, ColStep: m.Row},
		filters, rows.len(), add)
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
	c := forward(instr.Window, instr.In[0].Shape, instr.In[1].Shape, b.size)
	if c.suitsWinograd() {
		return newWinogradGrad(b, &c, instr.Out[0].Mode)
	}
	k := &filterGrad{base: b, filters: c.outputs, mode: instr.Out[0].Mode}
	// Each tile walks over all the pixels of a band, and they should stay in L1.
	k.bands = b.newBands(c.images, c.channels, c.y, c.x, max(bandPositions/(c.y.stride*c.x.stride), bandPositions/4), true)
	depth, tileRows := k.bands.depth(), b.engine.TileRows()
	k.inPlace = k.filters%b.engine.Lanes() == 0 && (k.filters*b.size <= 2*cacheLine || depth <= 2*tileRows)

	k.sums = newPartialSums(&k.shared, k.bands.count(), depth*k.filters*b.size)
	k.positions = k.shared.add(k.bands.positions() * intSize)
	k.taps = k.shared.add(depth * intSize)
	k.staged = k.scratch.add(k.bands.stagedBytes())
	k.packed = k.scratch.add(b.engine.PanelBytes(k.bands.positions(), k.filters))
	k.rowParts = min(prim.CeilDiv(b.threadsFor(instr.In[1].Count()*depth), k.sums.groups), prim.CeilDiv(depth, tileRows))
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
		ahead := gemm.Queue{1: k.bands.region(k.in[0].at, index+1)}
		if index+1 < end {
			next := k.bands.band(index + 1)
			ahead[0] = e.Region(grad.From(next.first, 0), next.positions, k.filters)
		}
		out.Add, left.Steps = index > first, k.positions.table(k.memory)[:band.positions]
		e.Apply(out, left, right, gemm.Once, &ahead)
	}
}

// filterGradTotal is the job that adds up the groups and transposes their sum.
type filterGradTotal filterGrad

func (k *filterGradTotal) Do(task, _ int) {
	depth := k.bands.depth()
	row, end := share(depth, 1, task, k.finishers)
	total := gemm.Matrix{Row: k.filters * k.size, Col: k.size}
	total.At = k.sums.total(&k.base, k.memory, row*total.Row, total.Row, end-row, total.Row)
	k.writeFilterGrad(total, span{row, end}, depth, k.filters, k.add)
}
