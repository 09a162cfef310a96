package spatial

import (
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/scalar"
	"github.com/lockstep/lockstep/internal/prim"
)

// Set holds the steps of Winograd's F(m, 3), as Lavin and Gray apply it to
// convolutions, for one type at one level. In one direction that makes m results of
// a filter with three taps from m+2 products. For m = 2, with pixels d and taps g:
//
//	input    d0-d2   d1+d2          d2-d1          d3-d1
//	filter   g0      (g0+g1+g2)/2   (g0-g1+g2)/2   g2
//	product  p0      p1             p2             p3
//	output   p0+p1+p2 = d0·g0 + d1·g1 + d2·g2,  p1-p2+p3 = d1·g0 + d2·g1 + d3·g2
//
// Applied down and across, it makes a tile of m×m results from (m+2)² products,
// each of which belongs to one plane. A tile of m = 2 is transformed whole, in
// registers. One of m = 4 does not fit there, and takes one direction at a time.
type Set struct {
	// TileInput turns 4×4 pixels into planes, and TileOutput those into 2×2 pixels.
	// It writes them last to first, so a tile that hangs over the image's edge can be
	// given a Right or Down of 0.
	TileInput, TileOutput func(Tiles)
	// LineInput transforms six pixels. LineOutputGrad turns the gradients of four
	// results into those of six products.
	LineInput, LineOutputGrad func(Lines)
}

// For returns the routines for Float32 or Float64 at a level that the CPU has.
func For(level isa.Level, dtype prim.DType) *Set { return &sets[level][dtype] }

var sets = func() (all [isa.Count][2]Set) {
	all[isa.Portable] = [2]Set{prim.Float32: portableSet[float32](), prim.Float64: portableSet[float64]()}
	installAssembly(&all)
	return all
}()

func portableSet[T scalar.Float]() Set {
	return Set{tileInputGo[T], tileOutputGo[T], lineInputGo[T], lineOutputGradGo[T]}
}

// F(4, 3) interpolates at 0, ±near, ±far and infinity. These round less than
// the usual 1 and 2, and their powers are exact. The generator repeats them.
const near, far = 0.625, 1.5

// Taps is the size of a filter.
const Taps = 9

// FilterWeight returns the share of a filter's tap in a plane of its transform for F(m, 3).
func FilterWeight(m, plane, tap int) float64 {
	weights := filterWeights[m]
	return weights[plane/len(weights)][tap/3] * weights[plane%len(weights)][tap%3]
}

// A row holds the powers of a point, over the product of its distances to the others.
var filterWeights = [...][][3]float64{
	2: {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}},
	4: {{1 / (near * near * far * far), 0, 0}, pointWeights(near, far), pointWeights(-near, far), pointWeights(far, near), pointWeights(-far, near), {0, 0, 1}},
}

func pointWeights(point, other float64) [3]float64 {
	distances := 2 * point * point * (point*point - other*other)
	return [3]float64{1 / distances, point / distances, point * point / distances}
}
