package routines

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// These are spatial's points of interpolation.
const near, far = 0.625, 1.5

// transform is the work on some channels at one place of spatial.Lines.
type transform struct {
	window
	from, to simd.Word // bytes from the first place's first channel
}

// winograd writes the routines of spatial.Transform, and lists them in its order.
func (g *gen) winograd() {
	fmt.Fprint(&g.glue.Installers, "{")
	for _, kind := range []struct {
		name string
		body func(transform)
	}{{"input2", transform.input2}, {"output2", transform.output2}, {"input4", transform.input4}, {"outputGrad4", transform.outputGrad4}} {
		fmt.Fprint(&g.glue.Installers, kind.name, g.suffix, ", ")
		g.routine(kind.name, "", "l Lines", func() {
			unroll := 2
			if g.width == 32 { // AVX2 has half the registers
				unroll = 1
			}
			fromRow, toRow, bytes := g.Zero(), g.Zero(), g.length("l.Channels")
			g.repeat(g.Argument("l.Rows"), 1, func() {
				from, to := g.copyOf(fromRow), g.copyOf(toRow)
				g.repeat(g.Argument("l.Count"), 1, func() {
					g.sweep(bytes, unroll, func(w window) { kind.body(transform{w, g.Locate(w.in(from)), g.Locate(w.in(to))}) })
					g.AdvanceByArgument(from, "l.FromStep")
					g.AdvanceByArgument(to, "l.ToStep")
				})
				g.AdvanceByArgument(fromRow, "l.FromDown")
				g.AdvanceByArgument(toRow, "l.ToDown")
			})
		})
	}
	fmt.Fprint(&g.glue.Installers, "},\n")
}

func (t transform) take(pixels int) (x []bundle) {
	for i := range pixels {
		x = append(x, t.Hold(t.readAt(address{Base: t.Argument(fmt.Sprint("l.From.", i)), Index: t.from})))
	}
	return x
}

func (t transform) put(pixel int, v bundle) {
	t.writeAt(address{Base: t.Argument(fmt.Sprint("l.To.", pixel)), Index: t.to}, v)
}

func (t transform) input2() {
	d := t.take(4)
	t.put(0, t.sub(d[0], d[2]))
	t.put(1, t.add(d[1], d[2]))
	t.put(2, t.sub(d[2], d[1]))
	t.put(3, t.sub(d[3], d[1]))
}

func (t transform) output2() {
	p := t.take(4)
	y := []bundle{t.add(t.add(p[0], p[1]), p[2]), t.add(t.sub(p[1], p[2]), p[3])}
	biases := t.Argument("l.Bias")
	t.unlessZero(biases, func() {
		bias := t.Hold(t.read(biases))
		for _, v := range y {
			t.AddTo(v, bias)
		}
	})
	t.unlessZero(t.Argument("l.ReLU"), func() {
		for _, v := range y {
			t.Set(v, t.relu(v))
		}
	})
	t.put(0, y[0])
	t.put(1, y[1])
}

// plus returns a + factor·b.
func (t transform) plus(a bundle, factor float64, b bundle) bundle {
	return t.Apply(simd.MulAdd, b, t.constant(factor), a)
}

// putBoth writes even + x·odd at a point, and then at its negative.
func (t transform) putBoth(pixel int, even, odd bundle, point float64) {
	t.put(pixel, t.plus(even, point, odd))
	t.put(pixel+1, t.plus(even, -point, odd))
}

func (t transform) input4() {
	const product, sum = near * near * far * far, near*near + far*far
	d := t.take(6)
	t.put(0, t.plus(t.plus(d[4], -sum, d[2]), product, d[0]))
	t.putBoth(1, t.plus(d[4], -far*far, d[2]), t.plus(d[3], -far*far, d[1]), near)
	t.putBoth(3, t.plus(d[4], -near*near, d[2]), t.plus(d[3], -near*near, d[1]), far)
	t.put(5, t.plus(t.plus(d[5], -sum, d[3]), product, d[1]))
}

func (t transform) outputGrad4() {
	y := t.take(4)
	t.put(0, y[0])
	t.putBoth(1, t.plus(y[0], near*near, y[2]), t.plus(y[1], near*near, y[3]), near)
	t.putBoth(3, t.plus(y[0], far*far, y[2]), t.plus(y[1], far*far, y[3]), far)
	t.put(5, y[3])
}
