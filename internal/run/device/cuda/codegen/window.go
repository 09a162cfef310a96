package codegen

import (
	"iter"
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// patchBytes bounds the working memory that a convolution unfolds images
// into, unless a single image needs more.
const patchBytes = 64 << 20

// windowKernel starts a kernel over an image [N, H, W, C] and the result
// [N, OH, OW, ...] of sliding a window across it.
func windowKernel(name string, w prim.Window, image, result view) *builder {
	b := &builder{name: name, dtype: image.dtype}
	b.divisor("channels", image.shape[3])
	for i, axis := range []string{"y", "x"} {
		b.divisor("image_"+axis, image.shape[1+i])
		b.divisor("result_"+axis, result.shape[1+i])
		b.divisor("size_"+axis, w.Size[i])
		b.divisor("stride_"+axis, w.Stride[i])
		b.integer("pad_"+axis, w.Pad[i])
		b.integer("dilation_"+axis, w.Dilation[i])
		b.reach(result.shape[1+i]*w.Stride[i] + w.Size[i]*w.Dilation[i])
	}
	return b
}

func (p *Plan) pool(op program.Op, w prim.Window, in []view, out view) {
	w.Dilation = [2]int{1, 1}
	var b *builder
	switch op {
	case program.MaxPool:
		b = windowKernel("max_pool", w, in[0], out)
		b.pointer("image", in[0])
	case program.AvgPool:
		b = windowKernel("avg_pool", w, in[0], out)
		b.pointer("image", in[0])
	case program.MaxPoolGrad:
		b = windowKernel("max_pool_grad", w, out, in[1])
		b.pointer("image", in[0])
		b.pointer("grad", in[1])
	default:
		b = windowKernel("avg_pool_grad", w, out, in[0])
		b.pointer("grad", in[0])
	}
	b.pointer("out", out)
	p.launchEach(b, out.count())
}

// slab is some whole images of a convolution as matrices with a row for each
// output position: the taps [KH, KW, C] that it reads, and its results.
type slab struct {
	image, patches, result view
	// direct means that the patches are the image itself.
	direct bool
}

func (p *Plan) slabs(w prim.Window, image, result view) iter.Seq[slab] {
	images, positions, filters := image.shape[0], result.shape[1]*result.shape[2], result.shape[3]
	taps := w.Size[0] * w.Size[1] * image.shape[3]
	one := [2]int{1, 1}
	direct := w.Size == one && w.Stride == one && w.Pad == [2]int{} && slices.Equal(image.shape[:3], result.shape[:3])
	patches, perSlab := image, images
	if !direct {
		fitting := max(1, patchBytes/(positions*taps*image.dtype.Size()))
		perSlab = prim.EvenPart(images, fitting, 1)
		patches = p.temporary(image.dtype, perSlab*positions, taps)
	}
	patches.mode = program.Overwrite
	return func(yield func(slab) bool) {
		for first := 0; first < images; first += perSlab {
			n := min(perSlab, images-first)
			s := slab{
				image:   image.skip(first*prim.Count(image.shape[1:])).reshape(n, image.shape[1], image.shape[2], image.shape[3]),
				patches: patches.reshape(n*positions, taps),
				result:  result.skip(first*positions*filters).reshape(n*positions, filters),
				direct:  direct,
			}
			if !yield(s) {
				return
			}
		}
	}
}

// move runs "unfold" or "fold" between a slab's image and its patches.
func (p *Plan) move(kernel string, w prim.Window, s slab, result view, points int) {
	if s.direct {
		return
	}
	b := windowKernel(kernel, w, s.image, result)
	b.pointer("image", s.image)
	b.pointer("patches", s.patches)
	p.launchEach(b, points)
}

// channelsLast views a filter [F, C, KH, KW] as [F, KH, KW, C]: with taps in
// that order, unfolding reads and writes runs of neighbouring elements.
func channelsLast(filter view) view { return filter.reshape(filter.shape...).permute(0, 2, 3, 1) }

// filterMatrix returns a copy of the filter as [F, taps].
func (p *Plan) filterMatrix(filter view) view {
	from := channelsLast(filter)
	to := p.temporary(filter.dtype, from.shape...)
	p.copy(from, to)
	return to.reshape(to.shape[0], prim.Count(to.shape[1:]))
}

func (p *Plan) convolve(w prim.Window, image, filter, out view) {
	weights := p.filterMatrix(filter).permute(1, 0)
	for s := range p.slabs(w, image, out) {
		p.move("unfold", w, s, out, s.patches.count())
		p.multiply(s.patches, weights, s.result)
	}
}

func (p *Plan) convolveImageGrad(w prim.Window, grad, filter, out view) {
	weights := p.filterMatrix(filter)
	for s := range p.slabs(w, out, grad) {
		p.multiply(s.result, weights, s.patches)
		p.move("fold", w, s, grad, s.image.count())
	}
}

func (p *Plan) convolveFilterGrad(w prim.Window, image, grad, out view) {
	to := channelsLast(out)
	sum := p.temporary(out.dtype, to.shape[0], prim.Count(to.shape[1:]))
	for s := range p.slabs(w, image, grad) {
		p.move("unfold", w, s, grad, s.patches.count())
		p.multiply(s.result.permute(1, 0), s.patches, sum)
		sum.mode = program.Add
	}
	p.copy(sum.reshape(to.shape...), to)
}
