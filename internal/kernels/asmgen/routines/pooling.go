package routines

import (
	"math"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// prefetchBytes is how far a pooling looks ahead. Hardware stops at the end of a page.
const prefetchBytes = 8 << 10

// pooling is the work on some channels of one window of spatial.Windows.
type pooling struct {
	window
	image, imageGrad, pooled simd.Word
}

func (g *gen) poolings() {
	for _, kind := range []struct {
		name string
		body func(pooling)
	}{{"maxPool", pooling.max}, {"maxPoolGrad", pooling.maxGrad}, {"avgPool", pooling.average}, {"avgPoolGrad", pooling.averageGrad}} {
		g.routine(kind.name, "", "p poolArgs", func() {
			image, imageGrad, pooled, pixel := g.Argument("p.image"), g.Argument("p.imageGrad"), g.Argument("p.pooled"), g.Argument("p.pixel")
			g.repeat(g.Argument("p.count"), 1, func() {
				g.sweep(pixel, cacheLine/g.width, func(w window) { kind.body(pooling{w, image, imageGrad, pooled}) })
				g.AdvanceByArgument(image, "p.step")
				g.AdvanceByArgument(imageGrad, "p.step")
				g.AdvanceBy(pooled, pixel)
			})
		})
	}
}

// eachTap runs body on the same channels of each tap, and prefetches an image.
func (p pooling) eachTap(prefetch simd.Word, body func(tap window)) {
	taps, tap := p.Argument("p.taps"), p.window
	p.repeat(p.Argument("p.tapCount"), 1, func() {
		tap.offset = p.LoadWord(address{Base: taps})
		p.AdvanceBy(tap.offset, p.offset)
		p.Prefetch(tap.in(prefetch).Plus(prefetchBytes), 1)
		body(tap)
		p.Advance(taps, 8)
	})
}

// largest returns the first maximum, or NaN.
func (p pooling) largest() bundle {
	best, nans := p.Variables(p.constant(math.Inf(-1)), p.vectors), p.Variables(p.constant(0), p.vectors)
	p.eachTap(p.image, func(tap window) {
		x := p.Hold(tap.read(p.image))
		p.Set(best, p.Apply(simd.Larger, x, best))
		p.Set(nans, p.Apply(simd.Or, nans, p.Apply(simd.IsNaN, x)))
	})
	return p.Apply(simd.Or, best, nans)
}

func (p pooling) max() { p.write(p.pooled, p.largest()) }

// maxGrad hands the gradient to the first tap that matches, and has none left for the rest.
func (p pooling) maxGrad() {
	best, grad := p.largest(), p.Hold(p.read(p.pooled))
	p.eachTap(p.imageGrad, func(tap window) {
		x := p.Hold(tap.read(p.image))
		hit := p.Apply(simd.Or, p.Apply(simd.Equal, x, best), p.Apply(simd.IsNaN, x))
		tap.write(p.imageGrad, p.add(p.Apply(simd.And, hit, grad), tap.read(p.imageGrad)))
		p.Set(grad, p.Apply(simd.Clear, hit, grad))
	})
}

func (p pooling) average() {
	sum := p.Variables(p.constant(0), p.vectors)
	p.eachTap(p.image, func(tap window) { p.AddTo(sum, tap.read(p.image)) })
	p.write(p.pooled, p.div(sum, p.Factor("p.area")))
}

func (p pooling) averageGrad() {
	grad := p.div(p.read(p.pooled), p.Factor("p.area"))
	p.eachTap(p.imageGrad, func(tap window) { tap.write(p.imageGrad, p.add(grad, tap.read(p.imageGrad))) })
}
