package spatial

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/scalar"
)

// Lines is Rows×Count places at which a transform is applied, to all channels.
// Distances are in bytes.
type Lines struct {
	// From and To are the pixels at the first place.
	From, To                [6]unsafe.Pointer
	Channels                int
	Count, FromStep, ToStep int
	Rows, FromDown, ToDown  int
}

// places yields the bytes from the first place to each, on both sides.
func (l *Lines) places(yield func(from, to int) bool) {
	for row := range l.Rows {
		for i := range l.Count {
			if !yield(row*l.FromDown+i*l.FromStep, row*l.ToDown+i*l.ToStep) {
				return
			}
		}
	}
}

func lineInputGo[T scalar.Float](l Lines) {
	for from, to := range l.places {
		inputAt[T](&l, from, to)
	}
}

func lineOutputGradGo[T scalar.Float](l Lines) {
	for from, to := range l.places {
		outputGradAt[T](&l, from, to)
	}
}

// pair returns the channels of two pixels.
func pair[T scalar.Float](pixels []unsafe.Pointer, offset, channels int) (first, second []T) {
	return unsafe.Slice(at[T](pixels[0], offset), channels), unsafe.Slice(at[T](pixels[1], offset), channels)
}

// plusMinus evaluates even + x·odd at a point and at its negative.
func plusMinus[T scalar.Float](even, odd, point T) (T, T) { return even + point*odd, even - point*odd }

func inputAt[T scalar.Float](l *Lines, from, to int) {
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

func outputGradAt[T scalar.Float](l *Lines, from, to int) {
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
