package routines

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// These are spatial's points of interpolation.
const near, far = 0.625, 1.5

// line is the work on some channels at one place of spatial.Lines.
type line struct {
	window
	from, to simd.Word // bytes from the first place's first channel
}

func (g *gen) lineRoutine(name string, body func(line)) {
	unroll := 2
	if g.width == 32 { // AVX2 has half the registers
		unroll = 1
	}
	g.routine("winograd"+name, name, "l Lines", func() {
		fromRow, toRow, bytes := g.Zero(), g.Zero(), g.length("l.Channels")
		g.repeat(g.Argument("l.Rows"), 1, func() {
			from, to := g.copyOf(fromRow), g.copyOf(toRow)
			g.repeat(g.Argument("l.Count"), 1, func() {
				g.sweep(bytes, unroll, func(w window) { body(line{w, g.Locate(w.in(from)), g.Locate(w.in(to))}) })
				g.AdvanceByArgument(from, "l.FromStep")
				g.AdvanceByArgument(to, "l.ToStep")
			})
			g.AdvanceByArgument(fromRow, "l.FromDown")
			g.AdvanceByArgument(toRow, "l.ToDown")
		})
	})
}

func (t line) take(pixels int) (x []bundle) {
	for i := range pixels {
		x = append(x, t.Hold(t.readAt(address{Base: t.Argument(fmt.Sprint("l.From.", i)), Index: t.from})))
	}
	return x
}

func (t line) put(pixel int, v bundle) {
	t.writeAt(address{Base: t.Argument(fmt.Sprint("l.To.", pixel)), Index: t.to}, v)
}

// plus returns a + factor·b.
func (t line) plus(a bundle, factor float64, b bundle) bundle {
	return t.Apply(simd.MulAdd, b, t.constant(factor), a)
}

// putBoth writes even + x·odd at a point, and then at its negative.
func (t line) putBoth(pixel int, even, odd bundle, point float64) {
	t.put(pixel, t.plus(even, point, odd))
	t.put(pixel+1, t.plus(even, -point, odd))
}

func (t line) input() {
	const product, sum = near * near * far * far, near*near + far*far
	d := t.take(6)
	t.put(0, t.plus(t.plus(d[4], -sum, d[2]), product, d[0]))
	t.putBoth(1, t.plus(d[4], -far*far, d[2]), t.plus(d[3], -far*far, d[1]), near)
	t.putBoth(3, t.plus(d[4], -near*near, d[2]), t.plus(d[3], -near*near, d[1]), far)
	t.put(5, t.plus(t.plus(d[5], -sum, d[3]), product, d[1]))
}

func (t line) outputGrad() {
	y := t.take(4)
	t.put(0, y[0])
	t.putBoth(1, t.plus(y[0], near*near, y[2]), t.plus(y[1], near*near, y[3]), near)
	t.putBoth(3, t.plus(y[0], far*far, y[2]), t.plus(y[1], far*far, y[3]), far)
	t.put(5, y[3])
}
