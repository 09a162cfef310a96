package spatial

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/scalar"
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

func transformGo[T scalar.Float](transform Transform, t *Tiles) {
	size := int(unsafe.Sizeof(T(0)))
	for tile := range t.Count {
		image, planes := unsafe.Add(t.Image, tile*t.Step), unsafe.Add(t.Planes, tile*t.Pitch)
		for offset := 0; offset < t.Channels*size; offset += size {
			pixel, plane := unsafe.Add(image, offset), unsafe.Add(planes, offset)
			switch transform {
			case Input:
				inputGo[T](t, pixel, plane)
			case Output:
				outputGo[T](t, pixel, plane, offset)
			default:
				outputGradGo[T](t, pixel, plane)
			}
		}
	}
}

// line is a row of one channel of a tile: of its pixels, or of its planes.
type line[T scalar.Float] struct{ a, b, c, d T }

func loadLine[T scalar.Float](first unsafe.Pointer, offset, step int) line[T] {
	return line[T]{*at[T](first, offset), *at[T](first, offset+step), *at[T](first, offset+2*step), *at[T](first, offset+3*step)}
}

func storeLine[T scalar.Float](first unsafe.Pointer, offset, step int, a, b, c, d T) {
	*at[T](first, offset), *at[T](first, offset+step), *at[T](first, offset+2*step), *at[T](first, offset+3*step) = a, b, c, d
}

func inputGo[T scalar.Float](t *Tiles, pixel, plane unsafe.Pointer) {
	right, down, apart := t.Right, t.Down, t.Plane
	across := func(row int) line[T] {
		x := loadLine[T](pixel, row*down, right)
		return line[T]{x.a - x.c, x.b + x.c, x.c - x.b, x.d - x.b}
	}
	second, third := across(1), across(2)
	storeLine(plane, 4*apart, apart, second.a+third.a, second.b+third.b, second.c+third.c, second.d+third.d)
	storeLine(plane, 8*apart, apart, third.a-second.a, third.b-second.b, third.c-second.c, third.d-second.d)
	x := across(0)
	storeLine(plane, 0, apart, x.a-third.a, x.b-third.b, x.c-third.c, x.d-third.d)
	x = across(3)
	storeLine(plane, 12*apart, apart, x.a-second.a, x.b-second.b, x.c-second.c, x.d-second.d)
}

func outputGo[T scalar.Float](t *Tiles, pixel, plane unsafe.Pointer, biasOffset int) {
	apart := t.Plane
	fold := func(m line[T]) (T, T) { return m.a + m.b + m.c, m.b - m.c + m.d }
	var left, right, y line[T]
	left.a, right.a = fold(loadLine[T](plane, 0, apart))
	left.b, right.b = fold(loadLine[T](plane, 4*apart, apart))
	left.c, right.c = fold(loadLine[T](plane, 8*apart, apart))
	left.d, right.d = fold(loadLine[T](plane, 12*apart, apart))
	y.a, y.c = fold(left)
	y.b, y.d = fold(right)
	if t.Bias != nil {
		bias := *at[T](t.Bias, biasOffset)
		y = line[T]{y.a + bias, y.b + bias, y.c + bias, y.d + bias}
	}
	if t.ReLU {
		y = line[T]{scalar.ReLU(y.a), scalar.ReLU(y.b), scalar.ReLU(y.c), scalar.ReLU(y.d)}
	}
	*at[T](pixel, t.Down+t.Right), *at[T](pixel, t.Down), *at[T](pixel, t.Right), *at[T](pixel, 0) = y.d, y.c, y.b, y.a
}

func outputGradGo[T scalar.Float](t *Tiles, pixel, plane unsafe.Pointer) {
	apart := t.Plane
	a, b, c, d := *at[T](pixel, 0), *at[T](pixel, t.Right), *at[T](pixel, t.Down), *at[T](pixel, t.Down+t.Right)
	storeLine(plane, 0, apart, a, a+b, a-b, b)
	storeLine(plane, 4*apart, apart, a+c, (a+c)+(b+d), (a+c)-(b+d), b+d)
	storeLine(plane, 8*apart, apart, a-c, (a-c)+(b-d), (a-c)-(b-d), b-d)
	storeLine(plane, 12*apart, apart, c, c+d, c-d, d)
}
