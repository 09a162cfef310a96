package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func (g *gen) updates() {
	for _, method := range []string{"plain", "momentum", "nesterov", "adam"} {
		g.routine(method+"Update", "update["+method+"]", "w, grad, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool", func() {
			g.update(method)
		})
	}
}

func (g *gen) update(method string) {
	weights, grads := g.word("w"), g.word("grad")
	scale, decay, shrink, rate := g.factor("scale"), g.factor("k.Decay"), g.factor("k.Shrink"), g.factor("k.Rate")
	direct, unroll := func(_ window, gradient bundle) bundle { return gradient }, 2
	switch method {
	case "momentum", "nesterov":
		velocities, momentum := g.word("m"), g.factor("k.First")
		direct = func(w window, gradient bundle) bundle {
			velocity := g.mulAdd(w.read(velocities), momentum, gradient)
			w.write(velocities, velocity)
			if method == "nesterov" {
				return g.accumulate(gradient, velocity, momentum)
			}
			return velocity
		}
	case "adam":
		means, squares := g.word("m"), g.word("v")
		first, keep, second := g.factor("k.First"), g.factor("k.Keep"), g.factor("k.Second")
		unbias, epsilon := g.factor("k.Unbias"), g.factor("k.Epsilon")
		unroll = 1
		direct = func(w window, gradient bundle) bundle {
			mean := g.inRegisters(w.read(means))
			mean = g.accumulate(mean, g.sub(gradient, mean), first)
			square := g.accumulate(g.mul(keep, w.read(squares)), g.mul(gradient, second), gradient)
			w.write(means, mean)
			w.write(squares, square)
			return g.div(mean, g.mulAdd(g.sqrt(square), unbias, epsilon))
		}
	}
	clears := g.GP8()
	g.MOVB(g.argument("clearGrad"), clears)
	g.sweep(g.length("n"), unroll, func(w window) {
		weight := g.inRegisters(w.read(weights))
		direction := direct(w, g.accumulate(g.mul(scale, w.read(grads)), weight, decay))
		w.write(weights, g.fused("VFNMADD231", g.mul(weight, shrink), direction, rate))
		kept := g.newLabel("kept")
		g.TESTB(clears, clears)
		g.JZ(kept)
		w.write(grads, g.constant(0))
		g.Label(string(kept))
	})
}

// sumInOrder reads count slices from srcs, each from offset bytes on.
func (g *gen) sumInOrder() {
	const sliceBytes = 24
	g.routine("sumInOrder", "", "dst, srcs unsafe.Pointer, count, offset, n int, scale float64", func() {
		dst, first, end, offset, scale := g.word("dst"), g.word("srcs"), g.word("count"), g.word("offset"), g.factor("scale")
		g.IMUL3Q(operand.U8(sliceBytes), end, end)
		g.ADDQ(first, end)
		g.sweep(g.length("n"), 4, func(w window) {
			slice := g.GP64()
			read := func() bundle {
				src := g.GP64()
				g.MOVQ(operand.Mem{Base: slice}, src)
				g.ADDQ(offset, src)
				g.ADDQ(operand.U8(sliceBytes), slice)
				return w.read(src)
			}
			g.MOVQ(first, slice)
			sum := g.inRegisters(read())
			summed := g.newLabel("summed")
			g.CMPQ(slice, end)
			g.JEQ(summed)
			next := g.here("source")
			for i, term := range read() {
				g.emit(g.packed("VADD"), term, sum[i], sum[i])
			}
			g.CMPQ(slice, end)
			g.JNE(next)
			g.Label(string(summed))
			w.write(dst, g.mul(sum, scale))
		})
	})
}

func (g *gen) softmax() {
	g.routine("softmax", "softmax", "row, mask unsafe.Pointer, n int, scale float64", func() {
		row, mask, bytes, scale := g.word("row"), g.word("mask"), g.length("n"), g.factor("scale")
		// A NaN may miss the maximum, but it reaches the sum.
		larger := func(a, b bundle) bundle { return g.binary("VMAX", a, b) }
		top := g.fold(bytes, math.Inf(-1), larger, func(w window) bundle {
			x := g.mul(scale, w.read(row))
			unmasked := g.newLabel("unmasked")
			g.TESTQ(mask, mask)
			g.JZ(unmasked)
			for i, offset := range w.read(mask) {
				g.emit(g.packed("VADD"), offset, x[i], x[i])
			}
			g.Label(string(unmasked))
			w.write(row, x)
			return x
		})
		sum := g.fold(bytes, 0, g.add, func(w window) bundle {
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
		dp, p, bytes, scale := g.word("dp"), g.word("p"), g.length("n"), g.factor("scale")
		mean := g.fold(bytes, 0, g.add, func(w window) bundle { return g.mul(w.read(dp), w.read(p)) })
		g.sweep(bytes, 4, func(w window) { w.write(dp, g.mul(g.mul(g.sub(w.read(dp), mean), w.read(p)), scale)) })
	})
}

// halves writes the conversions, which take 16 elements at a time.
func (g *gen) halves() {
	converter := func(name string, dstSize, srcSize int, body func(dst, src operand.Mem)) {
		g.routine(name, name, "dst, src unsafe.Pointer, n int", func() {
			dst, src, n := g.word("dst"), g.word("src"), g.word("n")
			loop := g.here("loop")
			body(operand.Mem{Base: dst}, operand.Mem{Base: src})
			g.ADDQ(operand.U8(16*dstSize), dst)
			g.ADDQ(operand.U8(16*srcSize), src)
			g.SUBQ(operand.U8(16), n)
			g.JG(loop)
		})
	}
	widener := func(name string, widen func(halves bundle) bundle) {
		converter(name, 4, 2, func(dst, src operand.Mem) {
			for i, x := range widen(bundle{src, src.Offset(16)}) {
				g.emit("VMOVUPS", x, dst.Offset(32*i))
			}
		})
	}
	widener("fromFloat16", func(x bundle) bundle { return g.each("VCVTPH2PS", x) })
	widener("fromBFloat16", func(x bundle) bundle { return g.each("VPSLLD", immediate(16), g.each("VPMOVZXWD", x)) })
	converter("toFloat16", 2, 4, func(dst, src operand.Mem) {
		const nearestEven = 0
		for i, x := range g.inRegisters(bundle{src, src.Offset(32)}) {
			g.emit("VCVTPS2PH", operand.U8(nearestEven), x, dst.Offset(16*i))
		}
	})
	converter("toBFloat16", 2, 4, func(dst, src operand.Mem) {
		const quiet, interleavedQuarters = 0x40_0000, 0xD8
		x := g.inRegisters(bundle{src, src.Offset(32)})
		odd := g.each("VPAND", g.pattern(1), g.each("VPSRLD", immediate(16), x))
		rounded := g.each("VPADDD", odd, g.each("VPADDD", g.pattern(0x7FFF), x))
		y := g.each("VPSRLD", immediate(16), g.choose(g.compare(x, unordered, x), g.each("VPOR", g.pattern(quiet), x), rounded))
		g.emit("VMOVUPS", g.each("VPERMQ", immediate(interleavedQuarters), g.each("VPACKUSDW", y[1:], y[:1]))[0], dst)
	})
}

// transpose sets dst[r][c] to src[c][r], in square blocks one vector wide.
func (g *gen) transpose() {
	g.routine("transpose", "transpose", "dst, src Tile, rows, cols int", func() {
		block := g.width / g.size
		dstRow, srcCol, rows := g.word("dst.At"), g.word("src.At"), g.word("rows")
		dstStep, srcStep := g.newStride("dst.Step"), g.newStride("src.Step")
		nextRows := g.here("rows")
		dst, src, cols := g.GP64(), g.GP64(), g.word("cols")
		g.MOVQ(dstRow, dst)
		g.MOVQ(srcCol, src)
		nextBlock := g.here("block")
		lower, to := g.GP64(), g.GP64()
		g.LEAQ(srcStep.skip(src, block/2), lower)
		g.MOVQ(dst, to)
		for half := range 2 {
			// Loads do the exchange between a vector's halves.
			var in bundle
			for i := range block / 2 {
				v := g.YMM()
				g.VMOVUPS(srcStep.skip(src, i).Offset(16*half), v.AsX())
				g.emit("VINSERTF128", operand.U8(1), srcStep.skip(lower, i).Offset(16*half), v, v)
				in = append(in, v)
			}
			for i, v := range g.transposeHalves(in) {
				g.emit("VMOVUPS", v, dstStep.skip(to, i))
			}
			if half == 0 {
				g.LEAQ(dstStep.skip(to, block/2), to)
			}
		}
		g.ADDQ(operand.U8(g.width), dst)
		g.LEAQ(srcStep.skip(src, block), src)
		g.SUBQ(operand.U8(block), cols)
		g.JG(nextBlock)
		g.LEAQ(dstStep.skip(dstRow, block), dstRow)
		g.ADDQ(operand.U8(g.width), srcCol)
		g.SUBQ(operand.U8(block), rows)
		g.JG(nextRows)
	})
}

// transposeHalves transposes the square in each 16-byte half of some vectors.
func (g *gen) transposeHalves(in bundle) bundle {
	interleave := func(kind string, a, b operand.Op) bundle {
		return append(g.each("VUNPCKL"+kind, bundle{b}, bundle{a}), g.each("VUNPCKH"+kind, bundle{b}, bundle{a})...)
	}
	if g.size == 8 {
		return interleave("PD", in[0], in[1])
	}
	upper, lower := interleave("PS", in[0], in[1]), interleave("PS", in[2], in[3])
	return append(interleave("PD", upper[0], lower[0]), interleave("PD", upper[1], lower[1])...)
}

// stride holds the bytes between rows, and three times that.
type stride struct{ once, thrice reg.Register }

func (g *gen) newStride(path string) stride {
	s := stride{g.word(path), g.GP64()}
	g.LEAQ(operand.Mem{Base: s.once, Index: s.once, Scale: 2}, s.thrice)
	return s
}

func (s stride) skip(base reg.Register, rows int) operand.Mem {
	switch rows {
	case 0:
		return operand.Mem{Base: base}
	case 3:
		return operand.Mem{Base: base, Index: s.thrice, Scale: 1}
	}
	return operand.Mem{Base: base, Index: s.once, Scale: uint8(rows)}
}
