package matrix

import (
	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// filterGrad sums, band by band, the implicit product of taps by positions and
// positions by filters. That is the transpose of the filter's gradient.
type filterGrad struct {
	base
	bands    bands
	filters  int
	inPlace  bool // the result's gradient needs no packing
	rowParts int  // tasks in each group

	shared, scratch layout
	sums            filterSums
	positions, taps section
	staged, packed  section

	memory []byte // the shared memory of the current launch
}

func newFilterGrad(b base, instr *program.Instr) device.Kernel {
	c := forward(instr.Window, instr.In[0].Shape, instr.In[1].Shape, b.size)
	if c.suitsWinograd(gradChannels, gradPositions) {
		return newWinogradGrad(b, &c, instr.Out[0].Mode)
	}
	k := &filterGrad{base: b, filters: c.outputs}
	// Each tile walks over all the pixels of a band, and they should stay in L1.
	k.bands = b.newBands(c.images, c.channels, c.y, c.x, max(bandPositions/(c.y.stride*c.x.stride), bandPositions/4), true)
	depth, tileRows := k.bands.depth(), b.engine.TileRows()
	k.inPlace = k.filters%b.engine.Lanes() == 0 && (k.filters*b.size <= 2*cacheLine || depth <= 2*tileRows)

	k.sums = newFilterSums(&k.base, &k.shared, k.bands.count(), &c, instr.Out[0].Mode)
	k.positions = k.shared.add(k.bands.positions() * intSize)
	k.taps = k.shared.add(depth * intSize)
	k.staged = k.scratch.add(k.bands.stagedBytes())
	k.packed = k.scratch.add(b.engine.PanelBytes(k.bands.positions(), k.filters))
	k.rowParts = min(prim.CeilDiv(b.threadsFor(instr.In[1].Count()*depth), k.sums.groups), prim.CeilDiv(depth, tileRows))
	return k
}

func (k *filterGrad) Launch(step *program.Step) {
	k.locate()
	k.memory = k.pool.Shared(int(k.shared))
	k.bands.positionOffsets(k.positions.table(k.memory))
	k.bands.tapOffsets(k.taps.table(k.memory), false)
	k.run(k.sums.groups*k.rowParts, int(k.scratch), k)
	k.sums.write(k.memory, step)
	k.memory = nil
}

func (k *filterGrad) Do(task, worker int) {
	e, scratch := k.engine, k.pool.Scratch(worker, int(k.scratch))
	group := task / k.rowParts
	first, end := share(k.bands.count(), 1, group, k.sums.groups)
	row, rowEnd := share(k.bands.depth(), e.TileRows(), task%k.rowParts, k.rowParts)
	grad := gemm.Matrix{At: k.in[1].at, Row: k.filters * k.size, Col: k.size}
	out := rowsOf(k.sums.matrix(k.memory, group), row)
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
