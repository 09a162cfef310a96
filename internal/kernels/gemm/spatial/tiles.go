package spatial

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/scalar"
)

// Tiles is a run of tiles. Distances are in bytes.
type Tiles struct {
	// Image is the first tile's first pixel. Step leads to the next tile, and
	// Right and Down to a tile's other pixels.
	Image             unsafe.Pointer
	Step, Right, Down int
	// Planes is the first tile's row in the first plane. Pitch leads to the next
	// tile, and is a multiple of 64; Plane leads to the next plane.
	Planes          unsafe.Pointer
	Pitch, Plane    int
	Count, Channels int
	// For TileOutput only: Bias is added, if not nil, and then prim.ReLU applied.
	Bias unsafe.Pointer
	ReLU bool
}

func tileInputGo[T scalar.Float](t Tiles) {
	size := int(unsafe.Sizeof(T(0)))
	for tile := range t.Count {
		for offset := 0; offset < t.Channels*size; offset += size {
			inputGo[T](&t, unsafe.Add(t.Image, tile*t.Step+offset), unsafe.Add(t.Planes, tile*t.Pitch+offset))
		}
	}
}

func tileOutputGo[T scalar.Float](t Tiles) {
	size := int(unsafe.Sizeof(T(0)))
	for tile := range t.Count {
		image := unsafe.Add(t.Image, tile*t.Step)
		for offset := 0; offset < t.Channels*size; offset += size {
			outputGo[T](&t, unsafe.Add(image, offset), unsafe.Add(t.Planes, tile*t.Pitch+offset), offset)
		}
		// A pixel that stands for two must not be rectified twice: its -0 would become +0.
		for y := 0; t.ReLU && y <= min(t.Down, 1); y++ {
			for x := 0; x <= min(t.Right, 1); x++ {
				pixel := unsafe.Slice(at[T](image, y*t.Down+x*t.Right), t.Channels)
				scalar.ReLURow(pixel, pixel)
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
	*at[T](pixel, t.Down+t.Right), *at[T](pixel, t.Down), *at[T](pixel, t.Right), *at[T](pixel, 0) = y.d, y.c, y.b, y.a
}
