package codegen

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

func (p *Plan) depthwise(w prim.Window, image, filter, out view) {
	b := windowKernel("depthwise", w, image, out)
	b.pointer("image", image)
	b.pointer("filter", filter)
	b.pointer("out", out)
	p.launchEach(b, out.count())
}

func (p *Plan) depthwiseImageGrad(w prim.Window, grad, filter, out view) {
	b := windowKernel("depthwise_image_grad", w, out, grad)
	b.pointer("grad", grad)
	b.pointer("filter", filter)
	b.pointer("out", out)
	p.launchEach(b, out.count())
}

// depthwiseFilterGrad has too few taps to fill a GPU, so it sums runs of
// positions first, and then those sums.
func (p *Plan) depthwiseFilterGrad(w prim.Window, image, grad, out view) {
	positions := prim.Count(grad.shape[:3])
	run := min(max(positions*out.count()/(enoughBlocks*Threads), minRun), maxRun)
	sums := p.temporary(out.dtype, prim.CeilDiv(positions, run), w.Size[0], w.Size[1], image.shape[3])
	b := windowKernel("depthwise_filter_grad", w, image, grad)
	b.pointer("image", image)
	b.pointer("grad", grad)
	b.pointer("out", sums)
	b.integer("positions", positions)
	b.integer("run", run)
	p.launchEach(b, sums.count())

	out.shape, out.strides = sums.shape, []int{0, w.Size[1], 1, w.Size[0] * w.Size[1]}
	p.evaluate(&program.Expr{Terms: []program.Term{{Fn: prim.Load}}, Results: []program.Result{{Reduce: program.ReduceSum}}}, []view{sums}, []view{out})
}
