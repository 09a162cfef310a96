package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/device"
	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/program"
)

// bandPositions is enough positions to repay reading a filter from memory.
const bandPositions = 256

// correlation slides a filter over the first input, as an implicit product of
// positions by taps and taps by output channels. It serves a convolution, and
// each phase of an image's gradient.
type correlation struct {
	base
	bands    bands
	outputs  int // channels
	relu     bool
	mirrored bool
	// Where the weight of a source channel, tap and output channel is, in bytes.
	filter struct{ first, source, y, x, output int }
	// Where the result of a position goes, in bytes.
	result struct{ first, image, y, x int }

	shared                  layout
	packed, positions, taps section
	memory                  []byte // the shared memory of the current launch
	packers                 int
}

func newConv(b base, instr *program.Instr) device.Kernel {
	image, out, w := instr.In[0].Shape, instr.Out[0].Shape, instr.Window
	y, x := windowAxis(w, 0, image[1], out[1]), windowAxis(w, 1, image[2], out[2])
	k := newCorrelation(b, image[0], image[3], out[3], y, x)
	k.relu = instr.ReLU
	k.filter.x, k.filter.y, k.filter.source = b.size, x.taps*b.size, y.taps*x.taps*b.size
	k.filter.output = image[3] * k.filter.source
	k.result.x = out[3] * b.size
	k.result.y, k.result.image = out[2]*k.result.x, out[1]*out[2]*k.result.x
	return k
}

func newCorrelation(b base, images, channels, outputs int, y, x axis) *correlation {
	k := &correlation{base: b, outputs: outputs, bands: b.newBands(images, channels, y, x, bandPositions, false)}
	depth := k.bands.depth()
	k.packed = k.shared.add(b.engine.PanelBytes(depth, outputs))
	k.positions = k.shared.add(k.bands.positions() * intSize)
	k.taps = k.shared.add(depth * intSize)
	k.packers = min(b.threadsFor(16*depth*outputs), channels)
	return k
}

func (k *correlation) Launch(*program.Step) {
	k.locate()
	k.memory = k.pool.Shared(int(k.shared))
	k.bands.positionOffsets(k.positions.table(k.memory))
	k.bands.tapOffsets(k.taps.table(k.memory), k.mirrored)
	k.pool.Run(k.packers, (*filterPacking)(k))
	k.run(k.bands.count(), k.bands.stagedBytes(), k)
	k.memory = nil
}

func (k *correlation) panels() gemm.Panels {
	return k.engine.Panels(k.packed.of(k.memory), k.bands.depth(), k.outputs)
}

// filterPacking is the job that packs a correlation's filter.
type filterPacking correlation

// Do packs some source channels, in the longest runs of evenly spaced weights.
func (job *filterPacking) Do(task, _ int) {
	k := (*correlation)(job)
	first, end := share(k.bands.channels, 1, task, k.packers)
	width, taps := k.bands.x.taps, k.bands.y.taps*k.bands.x.taps
	run := width
	if k.filter.y == width*k.filter.x {
		run = taps
		if k.filter.source == taps*k.filter.x {
			run = (end - first) * taps
		}
	}
	panels := k.panels()
	for row := first * taps; row < end*taps; row += run {
		at := unsafe.Add(k.in[1].at, k.filter.first+row/taps*k.filter.source+row%taps/width*k.filter.y)
		k.engine.Pack(panels.Below(row), gemm.Matrix{At: at, Row: k.filter.x, Col: k.filter.output}, run)
	}
}

func (k *correlation) Do(task, worker int) {
	band, staged := k.bands.band(task), k.pool.Scratch(worker, k.bands.stagedBytes())
	k.bands.stage(staged, k.in[0].at, band)

	// One product serves all positions whose results are evenly spaced.
	width, height := k.bands.x.positions, k.bands.y.positions
	run := width
	if k.result.y == width*k.result.x && k.result.image == height*k.result.y {
		run = band.positions
	}
	left := gemm.Left{At: unsafe.Pointer(&staged[0]), Steps: k.taps.table(k.memory)}
	out := gemm.Output{Row: k.result.x, Bias: k.bias(), ReLU: k.relu}
	panels, ahead := k.panels(), k.bands.region(k.in[0].at, task+1)
	for position := 0; position < band.positions; position += run {
		row := (band.first + position) / width
		out.At = unsafe.Add(k.out[0].at, k.result.first+row/height*k.result.image+row%height*k.result.y)
		left.Rows = k.positions.table(k.memory)[position:][:run]
		k.engine.Apply(out, left, panels, ahead)
		ahead = gemm.Region{}
	}
}
