package ir

import "github.com/lockstep/lockstep/internal/prim"

// ConvFamily is a kind of convolution with its two gradients. Each of the three
// is differentiated in terms of the other two.
type ConvFamily struct{ Forward, ImageGrad, FilterGrad Op }

// ConvFamilyOf returns the family that an op belongs to.
func ConvFamilyOf(op Op) ConvFamily {
	if Depthwise <= op && op <= DepthwiseFilterGrad {
		return ConvFamily{Depthwise, DepthwiseImageGrad, DepthwiseFilterGrad}
	}
	return ConvFamily{Conv, ConvImageGrad, ConvFilterGrad}
}

// windowed returns the shape that sliding a window over an image gives.
func windowed(image []int, w prim.Window, channels int) []int {
	shape := Resized(image, 3, channels)
	for side := range 2 {
		shape[1+side] = (image[1+side]+2*w.Pad[side]-(w.Size[side]-1)*w.Dilation[side]-1)/w.Stride[side] + 1
	}
	return shape
}

// Pool is MaxPool or AvgPool of an image [N, H, W, C].
func (b *Builder) Pool(op Op, image *Node, w prim.Window) *Node {
	w.Dilation = [2]int{1, 1}
	return b.Op(op, windowed(image.Shape, w, image.Shape[3]), Attrs{Window: &w}, image)
}

// Conv convolves an image [N, H, W, C] with a filter [F, C/G, KH, KW], in G groups.
func (b *Builder) Conv(image, filter *Node, w prim.Window) *Node {
	filters, groups := filter.Shape[0], image.Shape[3]/filter.Shape[1]
	if groups > 1 && filter.Shape[1] == 1 {
		return b.Op(Depthwise, windowed(image.Shape, w, filters), Attrs{Window: &w}, b.repeatChannels(image, filters/groups), filter)
	}
	return b.byGroup(Conv, windowed(image.Shape, w, filters/groups), w, groups, image, filter)
}

// ConvTranspose is the adjoint of Conv: it takes an image [N, H, W, C] and a filter
// [C, F/G, KH, KW], and gives F channels. outputPad adds rows below and columns to the right.
func (b *Builder) ConvTranspose(image, filter *Node, w prim.Window, groups int, outputPad [2]int) *Node {
	shape := Resized(image.Shape, 3, filter.Shape[1])
	for side := range 2 {
		shape[1+side] = (shape[1+side]-1)*w.Stride[side] - 2*w.Pad[side] + (w.Size[side]-1)*w.Dilation[side] + 1 + outputPad[side]
	}
	if groups > 1 && groups == image.Shape[3] && filter.Shape[1] == 1 {
		return b.Op(DepthwiseImageGrad, Resized(shape, 3, groups), Attrs{Window: &w}, image, filter)
	}
	return b.byGroup(ConvImageGrad, shape, w, groups, image, filter)
}

// byGroup applies op to each group of channels with its filters, and joins the
// results, which have the given shape.
func (b *Builder) byGroup(op Op, shape []int, w prim.Window, groups int, image, filter *Node) *Node {
	if groups == 1 {
		return b.Op(op, shape, Attrs{Window: &w}, image, filter)
	}
	channels, filters := image.Shape[3]/groups, filter.Shape[0]/groups
	parts := make([]*Node, groups)
	for i := range parts {
		parts[i] = b.Op(op, shape, Attrs{Window: &w}, b.Range(image, 3, i*channels, channels), b.Range(filter, 0, i*filters, filters))
	}
	return b.Concat(3, parts...)
}

func (b *Builder) repeatChannels(image *Node, times int) *Node {
	if times == 1 {
		return image
	}
	repeated := b.Broadcast(b.Reshape(image, image.Count(), 1), []int{image.Count(), times})
	return b.Reshape(repeated, Resized(image.Shape, 3, image.Shape[3]*times)...)
}
