package models

import (
	"fmt"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// mlp has Depth hidden layers of Width units.
func mlp(b *builder) {
	x := b.input(tensor.Shape(b.Sample).TotalSize())
	for i := range b.Depth {
		x = relu(b.linear(fmt.Sprint("layer", i), x, b.Width))
		if i%2 == 1 {
			b.pair()
		}
	}
	b.classify(x)
}

// cnn has Depth pooled convolutions, whose channels start at Width and double,
// and a hidden layer of 8·Width units.
func cnn(b *builder) {
	x := b.input(b.Sample...)
	for i := range b.Depth {
		name, in, out := fmt.Sprint("conv", i), x.Shape()[1], b.Width<<i
		x = b.convolve(name, x, out)
		x = must(G.BroadcastAdd(x, b.param(name+".bias", b.uniform(9*in), 1, out, 1, 1), nil, []byte{0, 2, 3}))
		x = must(G.MaxPool2D(relu(x), []int{2, 2}, []int{0, 0}, []int{2, 2}))
	}
	x = reshape(x, b.Batch, x.Shape()[1:].TotalSize())
	b.classify(relu(b.linear("hidden", x, 8*b.Width)))
}

// resnet has a stem and Depth residual blocks, all of Width channels, then a
// global average.
func resnet(b *builder) {
	x := relu(b.convolveAndNormalize("stem", b.input(b.Sample...)))
	for i := range b.Depth {
		x = b.block(x, func(x *G.Node) *G.Node {
			inner := relu(b.convolveAndNormalize(fmt.Sprint("block", i, ".first"), x))
			return relu(must(G.Add(x, b.convolveAndNormalize(fmt.Sprint("block", i, ".second"), inner))))
		})
	}
	b.classify(must(G.Mean(x, 2, 3)))
}

func (b *builder) convolve(name string, x *G.Node, out int) *G.Node {
	in := x.Shape()[1]
	filter := b.param(name+".weight", b.uniform(9*in), out, in, 3, 3)
	return must(G.Conv2d(x, filter, []int{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))
}

func (b *builder) convolveAndNormalize(name string, x *G.Node) *G.Node {
	x = b.convolve(name+".conv", x, b.Width)
	gain := b.param(name+".norm.weight", constant(1), 1, b.Width, 1, 1)
	bias := b.param(name+".norm.bias", constant(0), 1, b.Width, 1, 1)
	return b.batchNorm(x, gain, bias)
}

func (b *builder) batchNorm(x, gain, bias *G.Node) *G.Node {
	b.BatchNorm = true
	x, _, _, _, err := G.BatchNorm(x, gain, bias, 0.1, 1e-5)
	return must(x, err)
}
