package spatial

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// Transform is a step of Winograd's F(2×2, 3×3), as Lavin and Gray apply it to
// convolutions. It makes a tile of 2×2 results from 16 products, in place of
// 36. Each of the 16 belongs to one plane.
type Transform uint8

const (
	// Input turns 4×4 pixels of the image into planes.
	Input Transform = iota + 1
	// Output turns planes into 2×2 pixels. It writes them last to first, so a
	// tile that hangs over the image's edge can be given a Right or Down of 0.
	Output
	// OutputGrad is the transpose of Output: it turns 2×2 pixels into planes.
	OutputGrad
)

// Planes and Taps are the sides of the matrix FilterWeight.
const (
	Planes = 16
	Taps   = 9
)

// FilterWeight returns the share of a filter's tap in a plane of its transform.
func FilterWeight(plane, tap int) float64 {
	return filterWeights[plane/4][tap/3] * filterWeights[plane%4][tap%3]
}

var filterWeights = [4][3]float64{{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}}

// Tiles is a run of tiles. Distances are in bytes.
type Tiles struct {
	// Image is the first tile's first pixel. Step leads to the next tile, and
	// Right and Down to a tile's other pixels.
	Image             unsafe.Pointer
	Step, Right, Down int
	// Planes is the first tile's row in the first plane. Pitch leads to the next
	// tile, and is a multiple of 32; Plane leads to the next plane.
	Planes          unsafe.Pointer
	Pitch, Plane    int
	Count, Channels int
	// For Output only: Bias is added, if not nil, and then prim.ReLU applied.
	Bias unsafe.Pointer
	ReLU bool
}

// Winograd applies a transform to Float32 or Float64 tiles.
func Winograd(level isa.Level, dtype prim.DType, transform Transform, t *Tiles) {
	switch {
	case level != isa.Portable:
		transformVectors(dtype, transform, t)
	case dtype == prim.Float32:
		transformGo[float32](transform, t)
	default:
		transformGo[float64](transform, t)
	}
}

func transformGo[T float32 | float64](transform Transform, t *Tiles) {
	size, pixels, results := int(unsafe.Sizeof(T(0))), 4, 4
	switch transform {
	case Output:
		results = 2
	case OutputGrad:
		pixels = 2
	}
	for tile := range t.Count {
		for channel := range t.Channels {
			from := square[T]{unsafe.Add(t.Image, tile*t.Step+channel*size), t.Down, t.Right}
			to := square[T]{unsafe.Add(t.Planes, tile*t.Pitch+channel*size), 4 * t.Plane, t.Plane}
			if transform == Output {
				from, to = to, from
			}
			var rows [4][4]T
			for i := range pixels {
				var row [4]T
				for j := range pixels {
					row[j] = *from.at(i, j)
				}
				rows[i] = transformLine(transform, row)
			}
			for j := results - 1; j >= 0; j-- {
				column := transformLine(transform, [4]T{rows[0][j], rows[1][j], rows[2][j], rows[3][j]})
				for i := results - 1; i >= 0; i-- {
					*to.at(i, j) = finish(t, column[i], channel*size)
				}
			}
		}
	}
}

type square[T float32 | float64] struct {
	first       unsafe.Pointer
	down, right int
}

func (s square[T]) at(row, col int) *T { return at[T](s.first, row*s.down+col*s.right) }

// transformLine is a transform in one direction.
func transformLine[T float32 | float64](transform Transform, x [4]T) [4]T {
	switch transform {
	case Input:
		return [4]T{x[0] - x[2], x[1] + x[2], x[2] - x[1], x[3] - x[1]}
	case Output:
		return [4]T{x[0] + x[1] + x[2], x[1] - x[2] + x[3]}
	}
	return [4]T{x[0], x[0] + x[1], x[0] - x[1], x[1]}
}

func finish[T float32 | float64](t *Tiles, x T, biasOffset int) T {
	if t.Bias != nil {
		x += *at[T](t.Bias, biasOffset)
	}
	if t.ReLU {
		return T(prim.ReLU.Eval(float64(x), 0))
	}
	return x
}
