package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/gemm/spatial"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

const (
	// gradPositions is the fewest at which the transforms' rounding, which grows as
	// their square root, is within the bound of a plain sum.
	gradPositions = 512
	gradChannels  = 8
	// gradTiles is the size of a chunk, and sumBytes bounds a task's sums.
	gradTiles, sumBytes = 32, 2400 << 10
	// groupTiles repays taking a sum back, which costs as much as nine tiles.
	groupTiles = 128
)

// winogradGrad finds the gradient of the filter's transform, plane by plane, as a
// sum over tiles. A task does that for some channels and one group of chunks, and
// takes its sum back through the transform.
type winogradGrad struct {
	base
	tiles         tiling
	image, grad   picture
	inputs, grads transformer
	channels      int // of a task

	shared, scratch    layout
	total              filterSums
	tileRows, elements section
	sums               section
	sumRow, sumPlane   int    // bytes to a sum's next channel, and to its next plane
	memory             []byte // the shared memory of the current launch
}

func newWinogradGrad(b base, c *correlation, mode program.Mode) *winogradGrad {
	k := &winogradGrad{base: b, tiles: newTiling(c, gradTiles), image: c.source(b.size), grad: c.results()}
	groups := max(min(k.tiles.count(), k.tiles.lines*k.tiles.cols/groupTiles)&^1, 1)
	k.total = newFilterSums(&k.base, &k.shared, groups, c, mode)
	k.sumRow = prim.RoundUp(c.outputs*b.size, cacheLine)
	most := min(max(sumBytes/(gradPlanes*k.sumRow), 1), prim.CeilDiv(c.channels, prim.CeilDiv(b.pool.Threads(), k.total.groups)))
	k.channels = min(prim.EvenPart(c.channels, prim.RoundUp(most, filterChannels), filterChannels), c.channels)

	transforms := spatial.For(b.level, b.dtype)
	k.tileRows = k.shared.add(k.tiles.chunkTiles() * intSize)
	k.elements = k.shared.add(k.channels * intSize)
	k.inputs = newTransformer(&k.base, &k.scratch, &k.tiles, transforms.LineInput, points, k.image, k.channels)
	k.grads = newTransformer(&k.base, &k.scratch, &k.tiles, transforms.LineOutputGrad, gradSide, k.grad, c.outputs)
	k.sumPlane = oddLines(k.channels * k.sumRow)
	k.sums = k.scratch.add(gradPlanes * k.sumPlane)
	return k
}

func (k *winogradGrad) Launch(step *program.Step) {
	k.locate()
	k.memory, k.image.at, k.grad.at = k.pool.Shared(int(k.shared)), k.in[0].at, k.in[1].at
	gemm.Offsets(k.tileRows.table(k.memory), k.inputs.pitch)
	gemm.Offsets(k.elements.table(k.memory), k.size)
	k.run(k.total.groups*prim.CeilDiv(k.image.channels, k.channels), int(k.scratch), k)
	k.total.write(k.memory, step)
	k.memory = nil
}

func (k *winogradGrad) Do(task, worker int) {
	e, scratch, filters := k.engine, k.pool.Scratch(worker, int(k.scratch)), k.grad.channels
	group, channel, image := task%k.total.groups, task/k.total.groups*k.channels, k.image
	image.at, image.channels = unsafe.Add(image.at, channel*k.size), min(k.channels, image.channels-channel)
	// The planes go in two batches, since each can prefetch only one region.
	batch := gemm.Batch{Count: gradPlanes / 2, Out: k.sumPlane, Left: k.inputs.plane, Right: k.grads.plane}
	first, end := share(k.tiles.count(), 1, group, k.total.groups)
	for index := first; index < end; index++ {
		c, next := k.tiles.chunk(index), k.tiles.chunk(index+1)
		k.inputs.fill(&image, c, scratch)
		k.grads.fill(&k.grad, c, scratch)
		ahead := gemm.Queue{k.inputs.region(&k.image, next), k.grads.region(&k.grad, next)}
		left := gemm.Left{Rows: k.elements.table(k.memory)[:image.channels], Steps: k.tileRows.table(k.memory)[:c.tiles()]}
		for plane := 0; plane < gradPlanes; plane += batch.Count {
			out := gemm.Output{At: unsafe.Add(k.sums.at(scratch), plane*k.sumPlane), Row: k.sumRow, Add: index > first}
			left.At = k.inputs.planes.matrix(scratch, plane, k.size).At
			e.Apply(out, left, e.InPlace(k.grads.planes.matrix(scratch, plane, k.size), filters), batch, &ahead)
		}
	}

	var planes [gradPlanes]int
	var taps [spatial.Taps]int
	weights := gradWeights.left(k.dtype, planes[:], taps[:])
	weights.Rows, weights.Steps = weights.Steps, weights.Rows
	out, sums := rowsOf(k.total.matrix(k.memory, group), channel*spatial.Taps), gemm.Matrix{At: k.sums.at(scratch), Row: k.sumPlane, Col: k.size}
	e.Apply(out, weights, e.InPlace(sums, filters), gemm.Batch{Count: image.channels, Out: spatial.Taps * out.Row, Right: k.sumRow}, nil)
}
