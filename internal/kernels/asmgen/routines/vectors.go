package routines

import (
	"math"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// updates writes the optimizers' loops. vec.portableUpdate repeats their roundings.
func (g *gen) updates() {
	g.reproducible = true
	defer func() { g.reproducible = false }()
	for _, method := range []string{"plain", "momentum", "nesterov", "adam"} {
		g.routine(method+"Update", "update["+method+"]", "w, grad, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool", func() {
			g.update(method)
		})
	}
}

func (g *gen) update(method string) {
	weights, grads := g.Argument("w"), g.Argument("grad")
	scale, decay, shrink, rate := g.Factor("scale"), g.Factor("k.Decay"), g.Factor("k.Shrink"), g.Factor("k.Rate")
	direct, unroll := func(_ window, gradient bundle) bundle { return gradient }, 2
	switch method {
	case "momentum", "nesterov":
		velocities, momentum := g.Argument("m"), g.Factor("k.First")
		direct = func(w window, gradient bundle) bundle {
			velocity := g.mulAdd(w.read(velocities), momentum, gradient)
			w.write(velocities, velocity)
			if method == "nesterov" {
				return g.accumulate(gradient, velocity, momentum)
			}
			return velocity
		}
	case "adam":
		means, squares := g.Argument("m"), g.Argument("v")
		first, keep, second := g.Factor("k.First"), g.Factor("k.Keep"), g.Factor("k.Second")
		unbias, epsilon := g.Factor("k.Unbias"), g.Factor("k.Epsilon")
		unroll = 1
		direct = func(w window, gradient bundle) bundle {
			mean := g.Hold(w.read(means))
			mean = g.accumulate(mean, g.sub(gradient, mean), first)
			square := g.accumulate(g.mul(keep, w.read(squares)), g.mul(gradient, second), gradient)
			w.write(means, mean)
			w.write(squares, square)
			return g.div(mean, g.mulAdd(g.sqrt(square), unbias, epsilon))
		}
	}
	if g.width == 16 {
		unroll = 4 // NEON has the registers, and doubles its factors once in a turn
	}
	clears := g.Argument("clearGrad")
	g.sweep(g.length("n"), unroll, func(w window) {
		weight := g.Hold(w.read(weights))
		direction := direct(w, g.accumulate(g.mul(scale, w.read(grads)), weight, decay))
		w.write(weights, g.fused(simd.Deduct, direction, rate, g.mul(weight, shrink)))
		g.unlessZero(clears, func() { w.write(grads, g.constant(0)) })
	})
}

// sumInOrder reads count slices from srcs, each from offset bytes on.
func (g *gen) sumInOrder() {
	const sliceBytes = 24
	g.routine("sumInOrder", "", "dst, srcs unsafe.Pointer, count, offset, n int, scale float64", func() {
		dst, first, end, offset, scale := g.Argument("dst"), g.Argument("srcs"), g.Argument("count"), g.Argument("offset"), g.Factor("scale")
		g.Scale(end, sliceBytes)
		g.AdvanceBy(end, first)
		g.sweep(g.length("n"), 4, func(w window) {
			slice := g.copyOf(first)
			read := func() bundle {
				src := g.LoadWord(address{Base: slice})
				g.AdvanceBy(src, offset)
				g.Advance(slice, sliceBytes)
				return w.read(src)
			}
			sum, summed := g.Hold(read()), g.newLabel("summed")
			g.JumpIf(slice, simd.Same, end, summed)
			next := g.here("source")
			g.AddTo(sum, read())
			g.JumpIf(slice, simd.Different, end, next)
			g.Place(summed)
			w.write(dst, g.mul(sum, scale))
		})
	})
}

func (g *gen) softmax() {
	g.routine("softmax", "softmax", "row, mask unsafe.Pointer, n int, scale float64", func() {
		row, mask, bytes, scale := g.Argument("row"), g.Argument("mask"), g.length("n"), g.Factor("scale")
		// A NaN may miss the maximum, but it reaches the sum.
		top := g.fold(bytes, math.Inf(-1), simd.Larger, func(w window) bundle {
			x := g.mul(scale, w.read(row))
			g.unlessZero(mask, func() { g.AddTo(x, w.read(mask)) })
			w.write(row, x)
			return x
		})
		sum := g.fold(bytes, 0, simd.Add, func(w window) bundle {
			e := g.expNonPositive(g.sub(w.read(row), top))
			w.write(row, e)
			return e
		})
		inverse := g.div(g.constant(1), sum)
		g.sweep(bytes, 4, func(w window) { w.write(row, g.mul(inverse, w.read(row))) })
	})
}

func (g *gen) softmaxGrad() {
	g.routine("softmaxGrad", "softmaxGrad", "dp, p unsafe.Pointer, n int, scale float64", func() {
		dp, p, bytes, scale := g.Argument("dp"), g.Argument("p"), g.length("n"), g.Factor("scale")
		mean := g.fold(bytes, 0, simd.Add, func(w window) bundle { return g.mul(w.read(dp), w.read(p)) })
		g.sweep(bytes, 4, func(w window) { w.write(dp, g.mul(g.mul(g.sub(w.read(dp), mean), w.read(p)), scale)) })
	})
}

func (g *gen) halves() {
	for _, c := range []struct {
		name             string
		conversion       simd.Conversion
		dstSize, srcSize int
	}{
		{"fromFloat16", simd.FromFloat16, 4, 2},
		{"fromBFloat16", simd.FromBFloat16, 4, 2},
		{"toFloat16", simd.ToFloat16, 2, 4},
		{"toBFloat16", simd.ToBFloat16, 2, 4},
	} {
		g.routine(c.name, c.name, "dst, src unsafe.Pointer, n int", func() {
			dst, src := g.Argument("dst"), g.Argument("src")
			g.repeat(g.Argument("n"), simd.ConversionBlock, func() {
				g.Convert(c.conversion, address{Base: dst}, address{Base: src})
				g.Advance(dst, simd.ConversionBlock*c.dstSize)
				g.Advance(src, simd.ConversionBlock*c.srcSize)
			})
		})
	}
}

func (g *gen) prefetch() {
	const linesPerTurn = 4
	g.routine("prefetch", "prefetch", "at unsafe.Pointer, ahead, bytes int", func() {
		at := g.Argument("at")
		g.AdvanceByArgument(at, "ahead")
		g.repeat(g.Argument("bytes"), linesPerTurn*cacheLine, func() {
			for line := range linesPerTurn {
				g.Prefetch(address{Base: at, Offset: line * cacheLine}, 1)
			}
			g.Advance(at, linesPerTurn*cacheLine)
		})
	})
}

// transpose sets dst[r][c] to src[c][r], in square blocks one vector wide.
func (g *gen) transpose() {
	g.routine("transpose", "transpose", "dst, src Tile, rows, cols int", func() {
		block := g.width / g.size
		dstRow, srcCol := g.Argument("dst.At"), g.Argument("src.At")
		dstStep, srcStep := g.Argument("dst.Step"), g.Argument("src.Step")
		square, dstBlock, srcBlock := g.Transposer(dstStep, srcStep), g.copyOf(dstStep), g.copyOf(srcStep)
		g.Scale(dstBlock, block)
		g.Scale(srcBlock, block)
		g.repeat(g.Argument("rows"), block, func() {
			dst, src := g.copyOf(dstRow), g.copyOf(srcCol)
			g.repeat(g.Argument("cols"), block, func() {
				square(dst, src)
				g.Advance(dst, g.width)
				g.AdvanceBy(src, srcBlock)
			})
			g.AdvanceBy(dstRow, dstBlock)
			g.Advance(srcCol, g.width)
		})
	})
}
