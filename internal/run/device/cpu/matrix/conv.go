package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// bandPositions is enough positions to repay reading a filter from memory.
const bandPositions = 256

// correlation slides a filter over the first input. It describes a
// convolution, or one phase of an image's gradient.
type correlation struct {
	y, x                      axis
	images, channels, outputs int
	relu                      bool
	mirrored                  bool // the filter's rows and columns run backwards
	filter                    filterSteps
	// Where the result of a position goes, in bytes.
	result struct{ first, image, y, x int }
}

// filterSteps say where the weight of a source channel, tap and output channel is, in bytes.
type filterSteps struct{ first, source, y, x, output int }

// forward describes the convolution that has the given shapes.
func forward(w prim.Window, image, result []int, size int) correlation {
	c := correlation{
		y: windowAxis(w, 0, image[1], result[1]), x: windowAxis(w, 1, image[2], result[2]),
		images: image[0], channels: image[3], outputs: result[3],
	}
	c.filter.x, c.filter.y, c.filter.source = size, c.x.taps*size, c.taps()*size
	c.filter.output = c.channels * c.filter.source
	c.result.x = c.outputs * size
	c.result.y = c.x.positions * c.result.x
	c.result.image = c.y.positions * c.result.y
	return c
}

func newConv(b base, instr *program.Instr) device.Kernel {
	c := forward(instr.Window, instr.In[0].Shape, instr.Out[0].Shape, b.size)
	c.relu = instr.ReLU
	return c.kernel(b)
}

func (c *correlation) taps() int { return c.y.taps * c.x.taps }

func (c *correlation) kernel(b base) device.Kernel {
	if c.suitsWinograd(resultChannels, resultPositions) {
		return newWinograd(b, c)
	}
	return newDirect(b, c)
}

// packers returns how many tasks share the packing of the filter.
func (c *correlation) packers(b *base) int {
	return min(b.threadsFor(16*c.channels*c.taps()*c.outputs), c.channels)
}

// packFilter gives the panels a row for each tap of some source channels. It
// packs the longest runs of evenly spaced weights.
func (c *correlation) packFilter(e *gemm.Engine, panels gemm.Panels, filter unsafe.Pointer, first, end int) {
	taps, run := c.taps(), c.x.taps
	if c.filter.y == c.x.taps*c.filter.x {
		run = taps
		if c.filter.source == taps*c.filter.x {
			run = (end - first) * taps
		}
	}
	for row := first * taps; row < end*taps; row += run {
		at := unsafe.Add(filter, c.filter.first+row/taps*c.filter.source+row%taps/c.x.taps*c.filter.y)
		e.Pack(panels.Below(row-first*taps), gemm.Matrix{At: at, Row: c.filter.x, Col: c.filter.output}, run)
	}
}

// direct makes a correlation as an implicit product of positions by taps and
// taps by output channels.
type direct struct {
	base
	correlation
	bands        bands
	packedFilter packedFilter

	shared                     layout
	packed, positions, offsets section
	memory                     []byte // the shared memory of the current launch
}

func newDirect(b base, c *correlation) *direct {
	k := &direct{base: b, correlation: *c, bands: b.newBands(c.images, c.channels, c.y, c.x, bandPositions, false)}
	k.packed = k.shared.add(b.engine.PanelBytes(k.bands.depth(), c.outputs))
	k.positions = k.shared.add(k.bands.positions() * intSize)
	k.offsets = k.shared.add(k.bands.depth() * intSize)
	return k
}

func (k *direct) Launch(*program.Step) {
	k.locate()
	k.memory = k.pool.Shared(int(k.shared))
	k.bands.positionOffsets(k.positions.table(k.memory))
	k.bands.tapOffsets(k.offsets.table(k.memory), k.mirrored)
	k.packedFilter.prepare(&k.base, &k.correlation, k.packed.of(k.memory), func() { k.pool.Run(k.packers(&k.base), (*directPacking)(k)) })
	k.run(k.bands.count(), k.bands.stagedBytes(), k)
	k.memory, k.packedFilter.bytes = nil, nil
}

func (k *direct) panels() gemm.Panels {
	return k.engine.Panels(k.packedFilter.bytes, k.bands.depth(), k.outputs)
}

// directPacking is the job that packs the filter.
type directPacking direct

func (k *directPacking) Do(task, _ int) {
	first, end := share(k.channels, 1, task, k.packers(&k.base))
	k.packFilter(k.engine, (*direct)(k).panels().Below(first*k.taps()), k.in[1].at, first, end)
}

func (k *direct) Do(task, worker int) {
	band, staged := k.bands.band(task), k.pool.Scratch(worker, k.bands.stagedBytes())
	k.bands.stage(staged, k.in[0].at, band)

	// One product serves all positions whose results are evenly spaced.
	width, height := k.bands.x.positions, k.bands.y.positions
	run := width
	if k.result.y == width*k.result.x && k.result.image == height*k.result.y {
		run = band.positions
	}
	left := gemm.Left{At: unsafe.Pointer(&staged[0]), Steps: k.offsets.table(k.memory)}
	out := gemm.Output{Row: k.result.x, Bias: k.bias(), ReLU: k.relu}
	panels, ahead := k.panels(), gemm.Queue{k.bands.region(k.in[0].at, task+1)}
	for position := 0; position < band.positions; position += run {
		row := (band.first + position) / width
		out.At = unsafe.Add(k.out[0].at, k.result.first+row/height*k.result.image+row%height*k.result.y)
		left.Rows = k.positions.table(k.memory)[position:][:run]
		k.engine.Apply(out, left, panels, gemm.Once, &ahead)
	}
}
