package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/gemm/spatial"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// winogradGrad finds the gradient of the filter's transform, plane by plane,
// as a sum over tiles, and takes that back through the transform at the end.
type winogradGrad struct {
	base
	image, grad bands
	mode        program.Mode
	chunk       int // tiles
	// Each group is cut into planeParts tasks, and the final sum into finishers.
	planeParts, finishers int

	shared, scratch         layout
	sums                    partialSums
	sumRow, sumPlane        int // bytes to a sum's next channel, and to its next plane
	tileRows, elements      section
	stagedImage, stagedGrad section
	inputs, grads           planes
	taps                    section // of the final sum, for filterChannels

	memory []byte // the shared memory of the current launch
	add    bool
}

func newWinogradGrad(b base, c *correlation, mode program.Mode) *winogradGrad {
	k := &winogradGrad{base: b, mode: mode}
	results := func(a axis) axis { return axis{source: a.positions, positions: a.positions}.tiled(2) }
	k.image = b.newBands(c.images, c.channels, c.y.tiled(4), c.x.tiled(4), bandTiles, false)
	k.grad = b.newBands(c.images, c.outputs, results(c.y), results(c.x), bandTiles, false)
	k.chunk = prim.EvenPart(k.image.positions(), bandTiles, 1)

	k.sumRow = prim.RoundUp(c.outputs*b.size, cacheLine)
	k.sumPlane = oddLines(c.channels * k.sumRow)
	k.sums = newPartialSums(&k.shared, k.image.count(), spatial.Planes*k.sumPlane)
	k.tileRows = k.shared.add(k.chunk * intSize)
	k.elements = k.shared.add(c.channels * intSize)
	k.stagedImage, k.stagedGrad = k.scratch.add(k.image.stagedBytes()), k.scratch.add(k.grad.stagedBytes())
	k.inputs, k.grads = b.newPlanes(&k.scratch, k.chunk, c.channels), b.newPlanes(&k.scratch, k.chunk, c.outputs)
	k.taps = k.scratch.add(filterChannels * spatial.Taps * k.sumRow)
	k.planeParts = min(prim.CeilDiv(b.pool.Threads(), k.sums.groups), spatial.Planes/2)
	k.finishers = min(b.threadsFor(4*k.sums.groups*k.sums.bytes), c.channels)
	return k
}

func (k *winogradGrad) Launch(step *program.Step) {
	k.locate()
	k.memory, k.add = k.pool.Shared(int(k.shared)), step.Adds(k.mode)
	gemm.Offsets(k.tileRows.table(k.memory), k.inputs.pitch)
	gemm.Offsets(k.elements.table(k.memory), k.size)
	k.run(k.sums.groups*k.planeParts, int(k.scratch), k)
	k.run(k.finishers, int(k.scratch), (*winogradGradTotal)(k))
	k.memory = nil
}

func (k *winogradGrad) Do(task, worker int) {
	e, scratch, group := k.engine, k.pool.Scratch(worker, int(k.scratch)), task/k.planeParts
	first, end := share(k.image.count(), 1, group, k.sums.groups)
	firstPlane, endPlane := share(spatial.Planes, 1, task%k.planeParts, k.planeParts)
	// The planes go in two batches, since each can prefetch only one region.
	middle := (firstPlane + endPlane) / 2
	halves := [2]span{{firstPlane, middle}, {middle, endPlane}}
	out := gemm.Output{Row: k.sumRow}
	for index := first; index < end; index++ {
		band := k.image.band(index)
		k.image.stage(k.stagedImage.of(scratch), k.in[0].at, band)
		k.grad.stage(k.stagedGrad.of(scratch), k.in[1].at, band)
		ahead := gemm.Queue{k.image.region(k.in[0].at, index+1), k.grad.region(k.in[1].at, index+1)}
		for tile := 0; tile < band.positions; tile += k.chunk {
			tiles := span{tile, min(tile+k.chunk, band.positions)}
			k.transform(spatial.Input, &k.inputs, scratch, &k.image, k.stagedImage, tiles)
			k.transform(spatial.OutputGrad, &k.grads, scratch, &k.grad, k.stagedGrad, tiles)
			left := gemm.Left{Rows: k.elements.table(k.memory), Steps: k.tileRows.table(k.memory)[:tiles.len()]}
			for _, half := range halves {
				out.At = unsafe.Add(k.sums.group(k.memory, group), half.start*k.sumPlane)
				left.At = k.inputs.matrix(scratch, half.start, k.size).At
				right := e.InPlace(k.grads.matrix(scratch, half.start, k.size), k.grad.channels)
				e.Apply(out, left, right, gemm.Batch{Count: half.len(), Out: k.sumPlane, Left: k.inputs.plane, Right: k.grads.plane}, &ahead)
			}
			out.Add = true
		}
	}
}

// winogradGradTotal is the job that adds up the groups and turns planes into taps.
type winogradGradTotal winogradGrad

func (k *winogradGradTotal) Do(task, worker int) {
	e, filters := k.engine, k.grad.channels
	var tables weightTables
	weights := tables.left(k.dtype)
	weights.Rows, weights.Steps = weights.Steps, weights.Rows
	taps := gemm.Matrix{At: k.taps.at(k.pool.Scratch(worker, int(k.scratch))), Row: k.sumRow, Col: k.size}
	sums := gemm.Matrix{Row: k.sumPlane, Col: k.size}
	first, end := share(k.image.channels, 1, task, k.finishers)
	for channel := first; channel < end; channel += filterChannels {
		count := min(filterChannels, end-channel)
		sums.At = k.sums.total(&k.base, k.memory, channel*k.sumRow, count*k.sumRow, spatial.Planes, k.sumPlane)
		e.Apply(rowsOf(taps, 0), weights, e.InPlace(sums, filters), gemm.Batch{Count: count, Out: spatial.Taps * k.sumRow, Right: k.sumRow}, nil)
		rows := span{channel * spatial.Taps, (channel + count) * spatial.Taps}
		k.writeFilterGrad(taps, rows, k.image.channels*spatial.Taps, filters, k.add)
	}
}
