package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/gemm/spatial"
	"github.com/lockstep/lockstep/internal/prim"
)

// suitsWinograd reports whether a correlation is a plain 3×3 one with enough
// channels to repay transforming its images, and enough positions for its filter.
func (c *correlation) suitsWinograd(fewestChannels, fewestPositions int) bool {
	const mostPairs = 1 << 16
	plain := func(a axis) bool { return a.taps == 3 && a.stride == 1 && a.gap == 1 && a.positions >= 4 }
	return plain(c.y) && plain(c.x) &&
		min(c.channels, c.outputs) >= fewestChannels && c.channels*c.outputs <= mostPairs &&
		c.images*c.y.positions*c.x.positions >= fewestPositions
}

// Results have tiles of 2×2, in which each depends on its own window alone: a
// window of zeros gives exactly zero, where a ReLU would pass or block rounding
// noise at random. A filter's gradient sums over all windows, and can take 4×4.
const (
	resultSide, resultPlanes = 2, 16
	gradSide, gradPlanes     = 4, 36
)

// planes is scratch memory for the transforms of a chunk of tiles.
type planes struct {
	section
	channels     int
	pitch, plane int // bytes to the next tile, and to the next plane
}

func (b *base) newPlanes(scratch *layout, count, tiles, channels int) planes {
	p := planes{channels: channels, pitch: prim.RoundUp(channels*b.size, cacheLine)}
	if p.pitch > 4*cacheLine {
		p.pitch = oddLines(p.pitch)
	}
	p.plane = oddLines(tiles * p.pitch)
	p.section = scratch.add(count * p.plane)
	return p
}

// matrix returns one plane, which has a row for each tile.
func (p *planes) matrix(scratch []byte, plane, size int) gemm.Matrix {
	return gemm.Matrix{At: unsafe.Add(p.at(scratch), plane*p.plane), Row: p.pitch, Col: size}
}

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
