package nn

import (
	"cmp"
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// ConvOptions are the settings of a convolution. Each pair is the vertical
// figure, then the horizontal. A stride, dilation or group count of 0 stands for 1.
type ConvOptions struct {
	Stride, Padding, Dilation [2]int
	// OutputPadding adds rows at the bottom and columns at the right of a
	// transposed convolution's result.
	OutputPadding [2]int
	// Groups parts the channels and the filters. With one group for each channel,
	// the convolution is depthwise.
	Groups int
}

const byChannels = "[batch, channels, height, width]"

// Conv2D convolves x [batch, channels, height, width] with weight [filters,
// channels/groups, height, width], and adds bias [filters], which may be nil.
func Conv2D(x, weight, bias *gorgonia.Node, opts ConvOptions) (*gorgonia.Node, error) {
	c := begin("Conv2D", append(gorgonia.Nodes{x}, given(weight, bias)...)...)
	window, groups, ok := c.window(opts)
	if !ok {
		return nil, c.err
	}
	xs, ws := x.Shape(), weight.Shape()
	c.require(xs[1] == ws[1]*groups && ws[0]%groups == 0 && has(bias, ws[0]),
		fmt.Sprintf("the weight must be [filters, channels/%d, height, width], with filters a multiple of %[1]d, and the bias [filters]", groups))
	c.require(opts.OutputPadding == [2]int{}, "only ConvTranspose2D takes an OutputPadding")
	return c.image(c.windows(window, ws[0]), func(b *builder, image *ir.Node, args []*ir.Node) *ir.Node {
		return withBias(b, b.Conv(image, args[1], window), args)
	})
}

// ConvTranspose2D is the gradient of Conv2D for its input, and enlarges an image
// by the stride. The weight is [channels, filters/groups, height, width].
func ConvTranspose2D(x, weight, bias *gorgonia.Node, opts ConvOptions) (*gorgonia.Node, error) {
	c := begin("ConvTranspose2D", append(gorgonia.Nodes{x}, given(weight, bias)...)...)
	w, groups, ok := c.window(opts)
	if !ok {
		return nil, c.err
	}
	shape, ws := x.Shape(), weight.Shape()
	c.require(shape[1] == ws[0] && ws[0]%groups == 0 && has(bias, ws[1]*groups),
		fmt.Sprintf("the weight must be [channels, filters/%d, height, width], with channels a multiple of %[1]d, and the bias [filters]", groups))
	shape[1] = ws[1] * groups
	for side, extra := range opts.OutputPadding {
		shape[2+side] = (shape[2+side]-1)*w.Stride[side] - 2*w.Pad[side] + w.Dilation[side]*(w.Size[side]-1) + extra + 1
		c.require(0 <= extra && extra < max(w.Stride[side], w.Dilation[side]), "the output padding must be less than the stride or the dilation")
		c.require(shape[2+side] > 0, fmt.Sprintf("the padding %v leaves no result", w.Pad))
	}
	return c.image(shape, func(b *builder, image *ir.Node, args []*ir.Node) *ir.Node {
		return withBias(b, b.ConvTranspose(image, args[1], w, groups, opts.OutputPadding), args)
	})
}

// AvgPool2D averages each window of x [batch, channels, height, width]. Padding
// counts as zeros, and a stride of 0 stands for the window's size.
func AvgPool2D(x *gorgonia.Node, size, stride, padding [2]int) (*gorgonia.Node, error) {
	c := begin("AvgPool2D", x)
	if !c.floats(x) || !c.require(len(x.Shape()) == 4, "x must be "+byChannels) {
		return nil, c.err
	}
	w := prim.Window{Size: size, Pad: padding, Dilation: [2]int{1, 1}}
	for side := range 2 {
		w.Stride[side] = cmp.Or(stride[side], size[side])
		if !c.require(size[side] > 0 && w.Stride[side] > 0 && 0 <= padding[side] && 2*padding[side] <= size[side],
			fmt.Sprintf("the size %v and stride %v must be positive, and the padding %v at most half the size", size, stride, padding)) {
			return nil, c.err
		}
	}
	c.Settings = fmt.Sprintf("%+v", w)
	return c.image(c.windows(w, x.Shape()[1]), func(b *builder, image *ir.Node, _ []*ir.Node) *ir.Node { return b.Pool(ir.AvgPool, image, w) })
}

// GlobalAvgPool2D averages each channel of x [batch, channels, height, width],
// and gives [batch, channels].
func GlobalAvgPool2D(x *gorgonia.Node) (*gorgonia.Node, error) {
	c := begin("GlobalAvgPool2D", x)
	if !c.floats(x) || !c.require(len(x.Shape()) == 4, "x must be "+byChannels) {
		return nil, c.err
	}
	shape := x.Shape()[:2]
	return c.end(x.Dtype(), shape, func(b *builder, args []*ir.Node) *ir.Node { return b.Reshape(b.Mean(args[0], 2, 3), shape...) })
}

// window checks what both convolutions ask of their operands and options.
func (c *call) window(opts ConvOptions) (w prim.Window, groups int, ok bool) {
	if !c.floats(c.operands...) || !c.require(len(c.operands[0].Shape()) == 4 && len(c.operands[1].Shape()) == 4,
		"x must be "+byChannels+", and the weight have four axes") {
		return w, 0, false
	}
	w.Size, w.Pad, groups = [2]int(c.operands[1].Shape()[2:]), opts.Padding, cmp.Or(opts.Groups, 1)
	for side := range 2 {
		w.Stride[side], w.Dilation[side] = cmp.Or(opts.Stride[side], 1), cmp.Or(opts.Dilation[side], 1)
		c.require(min(w.Stride[side], w.Dilation[side], w.Pad[side], groups) >= 0, fmt.Sprintf("the options %+v hold a negative number", opts))
	}
	c.Settings = fmt.Sprintf("%+v, groups %d, output padding %v", w, groups, opts.OutputPadding)
	return w, groups, c.err == nil
}

// windows returns the shape that has one pixel for each place of the window in the image.
func (c *call) windows(w prim.Window, channels int) []int {
	shape := ir.Resized(c.operands[0].Shape(), 1, channels)
	for side := range 2 {
		room := shape[2+side] + 2*w.Pad[side] - w.Dilation[side]*(w.Size[side]-1) - 1
		c.require(room >= 0, fmt.Sprintf("the window %v is larger than the padded image", w.Size))
		shape[2+side] = room/w.Stride[side] + 1
	}
	return shape
}

// image ends a call that works with the channels last, as the kernels do.
func (c *call) image(shape []int, build func(b *builder, image *ir.Node, args []*ir.Node) *ir.Node) (*node, error) {
	return c.end(c.operands[0].Dtype(), shape, func(b *builder, args []*ir.Node) *ir.Node {
		return b.Permute(build(b, b.Permute(args[0], 0, 2, 3, 1), args), 0, 3, 1, 2)
	})
}

func withBias(b *builder, image *ir.Node, args []*ir.Node) *ir.Node {
	if len(args) < 3 {
		return image
	}
	return b.Apply(prim.Add, image, alongLast(b, args[2], 4))
}
