package spatial

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/scalar"
	"github.com/lockstep/lockstep/internal/prim"
)

// Transform is a step of Winograd's F(m, 3), as Lavin and Gray apply it to
// convolutions, in one direction. That makes m results of a filter with three
// taps from m+2 products. For m = 2, with pixels d and taps g:
//
//	Input2   d0-d2   d1+d2          d2-d1          d3-d1
//	filter   g0      (g0+g1+g2)/2   (g0-g1+g2)/2   g2
//	product  p0      p1             p2             p3
//	Output2  p0+p1+p2 = d0·g0 + d1·g1 + d2·g2,  p1-p2+p3 = d1·g0 + d2·g1 + d3·g2
//
// Applied down and then across, it makes a tile of m×m results from (m+2)²
// products, each of which belongs to one plane.
type Transform uint8

// Input transforms take m+2 pixels of the image.
const (
	Input2 Transform = iota
	// Output2 turns four products into two results.
	Output2
	Input4
	// OutputGrad4 turns the gradients of four results into those of six products.
	OutputGrad4
	transformCount
)

// Sizes returns a transform's m, and how many pixels it reads and writes.
func (t Transform) Sizes() (m, reads, writes int) {
	sizes := [transformCount][3]int{Input2: {2, 4, 4}, Output2: {2, 4, 2}, Input4: {4, 6, 6}, OutputGrad4: {4, 4, 6}}[t]
	return sizes[0], sizes[1], sizes[2]
}

// F(4, 3) interpolates at 0, ±near, ±far and infinity. These round less than
// the usual 1 and 2, and their powers are exact. The generator repeats them.
const near, far = 0.625, 1.5

const (
	// Taps is the size of a filter.
	Taps = 9
	// MaxPixels is the most that a transform reads or writes.
	MaxPixels = 6
)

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

// Lines is Rows×Count places at which a transform is applied, to all channels.
// Distances are in bytes.
type Lines struct {
	// From and To are the pixels at the first place.
	From, To [MaxPixels]unsafe.Pointer
	// For Output2 only: Bias is added, if not nil, and then prim.ReLU applied.
	Bias                    unsafe.Pointer
	Channels                int
	Count, FromStep, ToStep int
	Rows, FromDown, ToDown  int
	ReLU                    bool
}

// Apply runs a transform on Float32 or Float64 pixels.
func (t Transform) Apply(level isa.Level, dtype prim.DType, l *Lines) {
	switch {
	case level != isa.Portable:
		transformers[level][dtype][t](*l)
	case dtype == prim.Float32:
		transformGo[float32](t, l)
	default:
		transformGo[float64](t, l)
	}
}

func transformGo[T scalar.Float](t Transform, l *Lines) {
	for row := range l.Rows {
		for i := range l.Count {
			switch from, to := row*l.FromDown+i*l.FromStep, row*l.ToDown+i*l.ToStep; t {
			case Input2:
				input2[T](l, from, to)
			case Output2:
				output2[T](l, from, to)
			case Input4:
				input4[T](l, from, to)
			default:
				outputGrad4[T](l, from, to)
			}
		}
	}
}

// pair returns the channels of two pixels.
func pair[T scalar.Float](pixels []unsafe.Pointer, offset, channels int) (first, second []T) {
	return unsafe.Slice(at[T](pixels[0], offset), channels), unsafe.Slice(at[T](pixels[1], offset), channels)
}

func input2[T scalar.Float](l *Lines, from, to int) {
	n := l.Channels
	d0, d1 := pair[T](l.From[0:], from, n)
	d2, d3 := pair[T](l.From[2:], from, n)
	t0, t1 := pair[T](l.To[0:], to, n)
	t2, t3 := pair[T](l.To[2:], to, n)
	for c := range n {
		t0[c], t1[c], t2[c], t3[c] = d0[c]-d2[c], d1[c]+d2[c], d2[c]-d1[c], d3[c]-d1[c]
	}
}

func output2[T scalar.Float](l *Lines, from, to int) {
	n := l.Channels
	p0, p1 := pair[T](l.From[0:], from, n)
	p2, p3 := pair[T](l.From[2:], from, n)
	y0, y1 := pair[T](l.To[0:], to, n)
	for c := range n {
		y0[c], y1[c] = p0[c]+p1[c]+p2[c], p1[c]-p2[c]+p3[c]
	}
	if l.Bias != nil {
		for c, bias := range unsafe.Slice((*T)(l.Bias), n) {
			y0[c], y1[c] = y0[c]+bias, y1[c]+bias
		}
	}
	if l.ReLU {
		scalar.ReLURow(y0, y0)
		scalar.ReLURow(y1, y1)
	}
}

// plusMinus evaluates even + x·odd at a point and at its negative.
func plusMinus[T scalar.Float](even, odd, point T) (T, T) { return even + point*odd, even - point*odd }

func input4[T scalar.Float](l *Lines, from, to int) {
	const product, sum = near * near * far * far, near*near + far*far
	n := l.Channels
	d0, d1 := pair[T](l.From[0:], from, n)
	d2, d3 := pair[T](l.From[2:], from, n)
	d4, d5 := pair[T](l.From[4:], from, n)
	t0, t1 := pair[T](l.To[0:], to, n)
	t2, t3 := pair[T](l.To[2:], to, n)
	t4, t5 := pair[T](l.To[4:], to, n)
	for c := range n {
		x1, x2, x3, x4 := d1[c], d2[c], d3[c], d4[c]
		t0[c], t5[c] = product*d0[c]-sum*x2+x4, product*x1-sum*x3+d5[c]
		t1[c], t2[c] = plusMinus(x4-far*far*x2, x3-far*far*x1, near)
		t3[c], t4[c] = plusMinus(x4-near*near*x2, x3-near*near*x1, far)
	}
}

func outputGrad4[T scalar.Float](l *Lines, from, to int) {
	n := l.Channels
	y0, y1 := pair[T](l.From[0:], from, n)
	y2, y3 := pair[T](l.From[2:], from, n)
	t0, t1 := pair[T](l.To[0:], to, n)
	t2, t3 := pair[T](l.To[2:], to, n)
	t4, t5 := pair[T](l.To[4:], to, n)
	for c := range n {
		x0, x1, x2, x3 := y0[c], y1[c], y2[c], y3[c]
		t0[c], t5[c] = x0, x3
		t1[c], t2[c] = plusMinus(x0+near*near*x2, x1+near*near*x3, near)
		t3[c], t4[c] = plusMinus(x0+far*far*x2, x1+far*far*x3, far)
	}
}
