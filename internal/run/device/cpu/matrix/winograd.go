package matrix

import (
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/gemm/spatial"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// suitsWinograd reports whether a correlation is a plain 3×3 one with enough
// channels to repay transforming its images, and enough tiles for its filter.
func (c *correlation) suitsWinograd() bool {
	const fewestChannels, fewestPositions, mostPairs = 16, 192, 1 << 16
	plain := func(a axis) bool { return a.taps == 3 && a.stride == 1 && a.gap == 1 && a.positions >= 4 }
	return plain(c.y) && plain(c.x) &&
		min(c.channels, c.outputs) >= fewestChannels && c.channels*c.outputs <= mostPairs &&
		c.positions() >= fewestPositions
}

// Results have tiles of 2×2, in which each depends on its own window alone: a
// window of zeros gives exactly zero, where a ReLU would pass or block rounding
// noise at random. A filter's gradient sums over all windows, and can take 4×4.
const (
	resultSide, resultPlanes = 2, 16
	gradSide, gradPlanes     = 4, 36
)

// filterWeights is the matrix that transforms a filter, by plane and tap, in both types.
type filterWeights [2][gradPlanes * spatial.Taps]float64

var resultWeights, gradWeights = newFilterWeights(resultSide), newFilterWeights(gradSide)

func newFilterWeights(side int) *filterWeights {
	var weights filterWeights
	for _, dtype := range []prim.DType{prim.Float32, prim.Float64} {
		for i := range (side + 2) * (side + 2) * spatial.Taps {
			dtype.Set(prim.Bytes(weights[dtype][:]), i, spatial.FilterWeight(side, i/spatial.Taps, i%spatial.Taps))
		}
	}
	return &weights
}

// left fills two tables, through which gemm reads the weights.
func (w *filterWeights) left(dtype prim.DType, planes, taps []int) gemm.Left {
	return gemm.Left{At: unsafe.Pointer(&w[dtype]), Rows: gemm.Offsets(planes, spatial.Taps*dtype.Size()), Steps: gemm.Offsets(taps, dtype.Size())}
}

const (
	// resultTiles is the size of a chunk: enough to repay reading the filter, in planes that stay in L2.
	resultTiles = 56
	// filterChannels is the source channels whose filters are transformed together.
	filterChannels = 16
)

// winograd makes a correlation chunk by chunk: it transforms tiles, multiplies
// each plane by that of the filter, and transforms the products back.
type winograd struct {
	base
	correlation
	tiles            tiling
	from, to         picture
	inputs, products transformer
	packedFilter     packedFilter

	shared, scratch    layout
	filterPlane        int // bytes in a plane of filters
	filters, packed    section
	tileRows, elements section
	memory             []byte // the shared memory of the current launch
}

func newWinograd(b base, c *correlation) *winograd {
	k := &winograd{base: b, correlation: *c, from: c.source(b.size), to: c.results(), packedFilter: packedFilter{winograd: true}}
	k.tiles = newTiling(c, resultSide, resultTiles)
	k.filterPlane = oddLines(b.engine.PanelBytes(c.channels, c.outputs))
	k.filters = k.shared.add(resultPlanes * k.filterPlane)
	k.tileRows = k.shared.add(k.tiles.chunkTiles() * intSize)
	k.elements = k.shared.add(c.channels * intSize)
	k.packed = k.scratch.add(b.engine.PanelBytes(filterChannels*spatial.Taps, c.outputs))
	k.inputs = newTransformer(&k.base, &k.scratch, &k.tiles, spatial.Input2, k.from, c.channels)
	k.products = newTransformer(&k.base, &k.scratch, &k.tiles, spatial.Output2, k.to, c.outputs)
	return k
}

func (k *winograd) Launch(*program.Step) {
	k.locate()
	k.from.at, k.to.at = k.in[0].at, unsafe.Add(k.out[0].at, k.result.first)
	k.memory = k.pool.Shared(int(k.shared))
	gemm.Offsets(k.tileRows.table(k.memory), k.inputs.pitch)
	gemm.Offsets(k.elements.table(k.memory), k.size)
	k.packedFilter.prepare(&k.base, &k.correlation, k.filters.of(k.memory), func() {
		k.run(k.packers(&k.base), int(k.scratch), (*winogradPacking)(k))
	})
	k.run(k.tiles.count(), int(k.scratch), k)
	k.memory, k.packedFilter.bytes = nil, nil
}

func (k *winograd) panels(plane int) gemm.Panels {
	return k.engine.Panels(k.packedFilter.bytes[plane*k.filterPlane:], k.channels, k.outputs)
}

// winogradPacking is the job that transforms the filter.
type winogradPacking winograd

func (k *winogradPacking) Do(task, worker int) {
	var planes [resultPlanes]int
	var taps [spatial.Taps]int
	weights := resultWeights.left(k.dtype, planes[:], taps[:])
	if k.mirrored {
		slices.Reverse(weights.Steps)
	}
	packed := k.engine.Panels(k.packed.of(k.pool.Scratch(worker, int(k.scratch))), filterChannels*spatial.Taps, k.outputs)
	first, end := share(k.channels, 1, task, k.packers(&k.base))
	for channel := first; channel < end; channel += filterChannels {
		count := min(filterChannels, end-channel)
		k.packFilter(k.engine, packed, k.in[1].at, channel, channel+count)
		k.engine.Combine((*winograd)(k).panels(0).Below(channel), k.filterPlane, weights, packed, count)
	}
}

func (k *winograd) Do(task, worker int) {
	c, scratch := k.tiles.chunk(task), k.pool.Scratch(worker, int(k.scratch))
	k.inputs.fill(&k.from, c, scratch)
	// The planes go in two batches, since each can prefetch only one region.
	batch := gemm.Batch{Count: resultPlanes / 2, Out: k.products.plane, Left: k.inputs.plane, Right: k.filterPlane}
	ahead := gemm.Queue{k.products.region(&k.to, c), k.inputs.region(&k.from, k.tiles.chunk(task+1))}
	left := gemm.Left{Rows: k.tileRows.table(k.memory)[:c.tiles()], Steps: k.elements.table(k.memory), Stride: k.size}
	for plane := 0; plane < resultPlanes; plane += batch.Count {
		left.At = k.inputs.planeOf(scratch, plane).At
		k.engine.Apply(rowsOf(k.products.planeOf(scratch, plane), 0), left, k.panels(plane), batch, &ahead)
	}
	k.products.drain(&k.to, c, scratch, k.bias(), k.relu)
}
