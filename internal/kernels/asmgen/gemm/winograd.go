package main

import (
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// winograd emits the transforms of spatial.Transform, in that order. They are
// bound by the cache, so AVX2 serves both targets.
func (g *gen) winograd() {
	g.function("winograd"+g.suffix(), "tileArgs")
	planesAt, tiles := reg.R9, reg.R12
	g.setMask()
	g.MOVQ(g.field("image"), imageAt)
	g.MOVQ(g.field("planes"), planesAt)
	g.MOVQ(g.field("count"), tiles)
	g.MOVQ(g.field("plane"), planeStep)
	g.MOVQ(g.field("right"), rightPixel)
	g.MOVQ(g.field("down"), downPixel)
	g.LEAQ(Mem{Base: rightPixel, Index: rightPixel, Scale: 2}, thirdPixel)
	kinds := []func(transform){transform.input, transform.output, transform.outputGrad}
	g.choose(g.field("kind"), len(kinds), func(kind int) {
		loop := g.here("tile")
		g.eachVector(g.field("pixel"), func(masked bool) {
			g.LEAQ(Mem{Base: imageAt, Index: channel, Scale: 1}, pixelAt)
			g.LEAQ(Mem{Base: planesAt, Index: channel, Scale: 1}, planeAt)
			kinds[kind-1](transform{g, masked})
		})
		g.ADDQ(g.field("step"), imageAt)
		g.ADDQ(g.field("pitch"), planesAt)
		g.DECQ(tiles)
		g.JNZ(loop)
		g.finish()
	})
}

var (
	pixelAt, planeAt, planeStep       = reg.RSI, reg.RBX, reg.RCX
	rightPixel, downPixel, thirdPixel = reg.RDX, reg.R10, reg.R13
)

// transform emits the work on one vector of one tile. Only the image needs
// masks, since planes are padded to whole vectors.
type transform struct {
	*gen
	masked bool
}

func (t transform) four(first int) [4]Op {
	return [4]Op{t.vector(first), t.vector(first + 1), t.vector(first + 2), t.vector(first + 3)}
}

func (t transform) pixel(col int) Mem {
	return []Mem{
		{Base: pixelAt},
		{Base: pixelAt, Index: rightPixel, Scale: 1},
		{Base: pixelAt, Index: rightPixel, Scale: 2},
		{Base: pixelAt, Index: thirdPixel, Scale: 1},
	}[col]
}

// loadRow reads the next row of pixels.
func (t transform) loadRow(row []Op) {
	for col, v := range row {
		t.load(t.pixel(col), v, t.masked)
	}
	t.ADDQ(downPixel, pixelAt)
}

// put writes the next plane.
func (t transform) put(v Op) {
	t.VMOVUPS(v, Mem{Base: planeAt})
	t.ADDQ(planeStep, planeAt)
}

func (t transform) plus(a, b, to Op) Op  { t.add(b, a, to); return to }
func (t transform) minus(a, b, to Op) Op { t.subtract(b, a, to); return to }

func (t transform) input() {
	outer, second, third, spare := t.four(0), t.four(4), t.four(8), t.vector(12)
	emit := func(op func(a, b, to Op) Op, a, b [4]Op) {
		for col := range 4 {
			op(a[col], b[col], outer[col])
		}
		t.put(t.minus(outer[0], outer[2], spare))
		t.put(t.plus(outer[1], outer[2], spare))
		t.put(t.minus(outer[2], outer[1], spare))
		t.put(t.minus(outer[3], outer[1], spare))
	}
	t.loadRow(outer[:])
	t.loadRow(second[:])
	t.loadRow(third[:])
	emit(t.minus, outer, third)
	emit(t.plus, second, third)
	emit(t.minus, third, second)
	t.loadRow(outer[:])
	emit(t.minus, outer, second)
}

func (t transform) output() {
	// fold leaves its two results in the first and the last of four registers.
	fold := func(m [4]Op) (Op, Op) {
		t.plus(t.plus(m[0], m[1], m[0]), m[2], m[0])
		t.plus(t.minus(m[1], m[2], m[1]), m[3], m[3])
		return m[0], m[3]
	}
	var left, right [4]Op
	for row := range 4 {
		m := [4]Op{t.vector(row), t.vector(8), t.vector(9), t.vector(4 + row)}
		for _, v := range m {
			t.VMOVUPS(Mem{Base: planeAt}, v)
			t.ADDQ(planeStep, planeAt)
		}
		left[row], right[row] = fold(m)
	}
	var y [4]Op
	y[0], y[2] = fold(left)
	y[1], y[3] = fold(right)

	t.MOVQ(t.field("bias"), reg.RAX)
	t.TESTQ(reg.RAX, reg.RAX)
	t.unless(t.JEQ, func() {
		t.load(Mem{Base: reg.RAX, Index: channel, Scale: 1}, t.vector(8), t.masked)
		for _, v := range y {
			t.plus(v, t.vector(8), v)
		}
	})
	t.CMPB(t.field("relu"), U8(0))
	t.unless(t.JEQ, func() {
		t.negativeZero(t.vector(8))
		for _, v := range y {
			t.relu(v, t.vector(8), t.vector(9))
		}
	})
	t.ADDQ(downPixel, pixelAt)
	t.store(y[3], t.pixel(1), t.masked)
	t.store(y[2], t.pixel(0), t.masked)
	t.SUBQ(downPixel, pixelAt)
	t.store(y[1], t.pixel(1), t.masked)
	t.store(y[0], t.pixel(0), t.masked)
}

func (t transform) outputGrad() {
	y, left, right, spare := t.four(0), t.vector(4), t.vector(5), t.vector(6)
	emit := func(a, b Op) {
		t.put(a)
		t.put(t.plus(a, b, spare))
		t.put(t.minus(a, b, spare))
		t.put(b)
	}
	t.loadRow(y[:2])
	t.loadRow(y[2:])
	emit(y[0], y[1])
	emit(t.plus(y[0], y[2], left), t.plus(y[1], y[3], right))
	emit(t.minus(y[0], y[2], left), t.minus(y[1], y[3], right))
	emit(y[2], y[3])
}
