package main

import (
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Each of these points at the current pixel of a field of spatial.Windows.
var (
	imageAt     = reg.R8
	imageGradAt = reg.R9
	pooledAt    = reg.R10
	channel     = reg.R11 // bytes into the pixel
)

// poolings emits the poolings. They are bound by memory, so AVX2 serves both targets.
func (g *gen) poolings() {
	g.function("pool"+g.suffix(), "poolArgs")
	best, x, nans, hit, grad, area := g.vector(0), g.vector(1), g.vector(2), g.vector(3), g.vector(4), g.vector(5)
	pooled := Mem{Base: pooledAt, Index: channel, Scale: 1}
	image := Mem{Base: imageAt, Index: reg.RAX, Scale: 1}
	imageGrad := Mem{Base: imageGradAt, Index: reg.RAX, Scale: 1}
	divide := func(v Op) {
		g.broadcast(g.field("area"), area)
		typed(g, g.VDIVPS, g.VDIVPD)(area, v, v)
	}
	addToImageGrad := func(v Op, masked bool) {
		g.load(imageGrad, x, masked)
		g.add(v, x, x)
		g.store(x, imageGrad, masked)
	}
	findMax := func(masked bool) {
		g.VPCMPEQD(best, best, best)
		typed(g, g.VPSLLD, g.VPSLLQ)(typed(g, U8(23), U8(52)), best, best) // -Inf
		g.zero(nans)
		g.eachTap(imageAt, func() {
			g.load(image, x, masked)
			typed(g, g.VMAXPS, g.VMAXPD)(best, x, best)
			g.compare(unordered, x, x, x)
			g.VORPS(x, nans, nans)
		})
		g.VORPS(nans, best, best)
	}

	maxPool := func(masked bool) {
		findMax(masked)
		g.store(best, pooled, masked)
	}
	maxPoolGrad := func(masked bool) {
		findMax(masked)
		g.load(pooled, grad, masked)
		g.eachTap(imageGradAt, func() {
			g.load(image, x, masked)
			g.compare(equal, best, x, hit)
			g.compare(unordered, x, x, x)
			g.VORPS(x, hit, hit)
			g.VANDPS(grad, hit, nans)
			g.VANDNPS(grad, hit, grad)
			addToImageGrad(nans, masked)
		})
	}
	avgPool := func(masked bool) {
		g.zero(best)
		g.eachTap(imageAt, func() {
			g.load(image, x, masked)
			g.add(x, best, best)
		})
		divide(best)
		g.store(best, pooled, masked)
	}
	avgPoolGrad := func(masked bool) {
		g.load(pooled, grad, masked)
		divide(grad)
		g.eachTap(imageGradAt, func() { addToImageGrad(grad, masked) })
	}
	kinds := []func(masked bool){maxPool, maxPoolGrad, avgPool, avgPoolGrad}
	g.choose(g.field("kind"), len(kinds), func(kind int) { g.eachWindow(kinds[kind-1]) })
}

// eachWindow runs body on every vector of every window.
func (g *gen) eachWindow(body func(masked bool)) {
	windows := reg.R12
	g.setMask()
	g.MOVQ(g.field("image"), imageAt)
	g.MOVQ(g.field("imageGrad"), imageGradAt)
	g.MOVQ(g.field("pooled"), pooledAt)
	g.MOVQ(g.field("count"), windows)
	loop := g.here("window")
	g.eachVector(g.field("pixel"), body)
	g.ADDQ(g.field("step"), imageAt)
	g.ADDQ(g.field("step"), imageGradAt)
	g.ADDQ(g.field("pixel"), pooledAt)
	g.DECQ(windows)
	g.JNZ(loop)
	g.finish()
}

// eachVector steps channel through a pixel; a last part of a vector is masked.
func (g *gen) eachVector(pixelBytes Mem, body func(masked bool)) {
	g.XORQ(channel, channel)
	loop := g.here("vector")
	g.LEAQ(Mem{Base: channel, Disp: g.bytes}, reg.RAX)
	g.CMPQ(reg.RAX, pixelBytes)
	g.unless(g.JGT, func() {
		body(false)
		g.ADDQ(U8(g.bytes), channel)
		g.JMP(loop)
	})
	g.CMPQ(channel, pixelBytes)
	g.unless(g.JEQ, func() { body(true) })
}

// prefetchBytes is how far a pooling looks ahead. Hardware stops at the end of a page.
const prefetchBytes = 8 << 10

// eachTap runs body with the offset of each tap's vector in AX, and prefetches an image.
func (g *gen) eachTap(prefetch reg.Register, body func()) {
	g.MOVQ(g.field("taps"), reg.RSI)
	g.MOVQ(g.field("tapCount"), reg.RCX)
	loop := g.here("tap")
	g.MOVQ(Mem{Base: reg.RSI}, reg.RAX)
	g.ADDQ(channel, reg.RAX)
	g.PREFETCHT0(Mem{Base: prefetch, Index: reg.RAX, Scale: 1, Disp: prefetchBytes})
	body()
	g.ADDQ(U8(8), reg.RSI)
	g.DECQ(reg.RCX)
	g.JNZ(loop)
}
