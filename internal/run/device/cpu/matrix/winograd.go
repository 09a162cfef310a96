package matrix

import (
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/gemm/spatial"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// tiled returns the axis whose positions are tiles, each of which reads the given pixels.
func (a axis) tiled(pixels int) axis {
	return axis{source: a.source, positions: prim.CeilDiv(a.positions, 2), origin: a.origin, stride: 2, taps: pixels, gap: 1}
}

// tiles returns a run that starts at one of the chunk's tiles, and has no image yet.
func (p *planes) tiles(scratch []byte, first int) spatial.Tiles {
	return spatial.Tiles{Planes: unsafe.Add(p.at(scratch), first*p.pitch), Pitch: p.pitch, Plane: p.plane, Channels: p.channels}
}

const (
	resultChannels, resultPositions = 16, 192
	// bandTiles is the tiles that are staged together.
	bandTiles = 64
	// chunkBytes is roughly the planes that are in the cache together.
	chunkBytes = 160 << 10
	// filterChannels is the source channels whose filters are transformed together.
	filterChannels = 16
)

// winograd makes a correlation chunk by chunk: it transforms tiles, multiplies
// each plane by that of the filter, and transforms the products back.
type winograd struct {
	base
	correlation
	transforms   *spatial.Set
	bands        bands
	chunk        int // tiles
	packedFilter packedFilter

	shared, scratch    layout
	filterPlane        int // bytes in a plane of filters
	filters            section
	tileRows, elements section
	staged, packed     section
	inputs, products   planes
	memory             []byte // the shared memory of the current launch
}

func newWinograd(b base, c *correlation) *winograd {
	k := &winograd{base: b, correlation: *c, transforms: spatial.For(b.level, b.dtype), packedFilter: packedFilter{winograd: true}}
	k.bands = b.newBands(c.images, c.channels, c.y.tiled(4), c.x.tiled(4), bandTiles, false)
	tiles := k.bands.positions()
	chunks := min(prim.CeilDiv(tiles*resultPlanes*(c.channels+c.outputs)*b.size, chunkBytes), prim.CeilDiv(tiles, 4*b.engine.TileRows()))
	k.chunk = prim.CeilDiv(tiles, chunks)

	k.filterPlane = oddLines(b.engine.PanelBytes(c.channels, c.outputs))
	k.filters = k.shared.add(resultPlanes * k.filterPlane)
	k.tileRows = k.shared.add(k.chunk * intSize)
	k.elements = k.shared.add(c.channels * intSize)
	k.staged = k.scratch.add(k.bands.stagedBytes())
	k.packed = k.scratch.add(b.engine.PanelBytes(filterChannels*spatial.Taps, c.outputs))
	k.inputs = b.newPlanes(&k.scratch, resultPlanes, k.chunk, c.channels)
	k.products = b.newPlanes(&k.scratch, resultPlanes, k.chunk, c.outputs)
	return k
}

func (k *winograd) Launch(*program.Step) {
	k.locate()
	k.memory = k.pool.Shared(int(k.shared))
	gemm.Offsets(k.tileRows.table(k.memory), k.inputs.pitch)
	gemm.Offsets(k.elements.table(k.memory), k.size)
	k.packedFilter.prepare(&k.base, &k.correlation, k.filters.of(k.memory), func() {
		k.run(k.packers(&k.base), int(k.scratch), (*winogradPacking)(k))
	})
	k.run(k.bands.count(), int(k.scratch), k)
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
	band, scratch := k.bands.band(task), k.pool.Scratch(worker, int(k.scratch))
	k.bands.stage(k.staged.of(scratch), k.in[0].at, band)
	// The planes go in two batches, since each can prefetch only one region.
	filters := [2]gemm.Panels{k.panels(0), k.panels(resultPlanes / 2)}
	batch := gemm.Batch{Count: resultPlanes / 2, Out: k.products.plane, Left: k.inputs.plane, Right: k.filterPlane}
	results := unsafe.Add(k.out[0].at, k.result.first+band.image*k.result.image+2*band.row*k.result.y)
	ahead := gemm.Queue{gemm.Run(results, (band.images-1)*k.result.image+2*band.rows*k.result.y), k.bands.region(k.in[0].at, task+1)}
	for first := 0; first < band.positions; first += k.chunk {
		tiles := span{first, min(first+k.chunk, band.positions)}
		k.readTiles(scratch, tiles)
		left := gemm.Left{Rows: k.tileRows.table(k.memory)[:tiles.len()], Steps: k.elements.table(k.memory), Stride: k.size}
		for half, right := range filters {
			left.At = k.inputs.matrix(scratch, half*batch.Count, k.size).At
			k.engine.Apply(rowsOf(k.products.matrix(scratch, half*batch.Count, k.size), 0), left, right, batch, &ahead)
		}
		k.writeTiles(scratch, span{band.first + tiles.start, band.first + tiles.end})
	}
}

// readTiles fills the planes from some tiles of a staged band.
func (k *winograd) readTiles(scratch []byte, tiles span) {
	s, width := &k.bands, k.bands.x.positions
	for tile := tiles.start; tile < tiles.end; {
		row, x := tile/width, tile%width
		run := k.inputs.tiles(scratch, tile-tiles.start)
		run.Image = unsafe.Add(k.staged.at(scratch), row/s.bandRows*s.image+row%s.bandRows*2*s.row+x*2*s.pixel)
		run.Step, run.Right, run.Down, run.Count = 2*s.pixel, s.pixel, s.row, min(width-x, tiles.end-tile)
		k.transforms.TileInput(run)
		tile += run.Count
	}
}

// writeTiles transforms the products into results; tiles count from the start of the batch.
func (k *winograd) writeTiles(scratch []byte, tiles span) {
	width, height := k.bands.x.positions, k.bands.y.positions
	for tile := tiles.start; tile < tiles.end; {
		image, y, x := tile/width/height, tile/width%height*2, tile%width*2
		run := k.products.tiles(scratch, tile-tiles.start)
		run.Image = unsafe.Add(k.out[0].at, k.result.first+image*k.result.image+y*k.result.y+x*k.result.x)
		run.Step, run.Right, run.Down = 2*k.result.x, k.result.x, k.result.y
		run.Count, run.Bias, run.ReLU = min((k.x.positions-x)/2, tiles.end-tile), k.bias(), k.relu
		if run.Count == 0 {
			run.Count, run.Right = 1, 0
		}
		if y+1 == k.y.positions {
			run.Down = 0
		}
		k.transforms.TileOutput(run)
		tile += run.Count
	}
}
