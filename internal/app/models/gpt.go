package models

import (
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"
)

// gpt is a decoder of Depth pre-norm blocks, with learned positions and an
// untied head.
func gpt(b *builder) {
	x := b.embed()
	length := b.Positions
	positions := b.param("embed.positions", b.normal(0.02), 1, length, b.Width)
	x = reshape(addToRows(reshape(x, b.Batch, length, b.Width), positions), b.Batch*length, b.Width)
	mask := b.floats("mask", func(values []float32) {
		for i := range values {
			if i%length > i/length {
				values[i] = -1e9
			}
		}
	}, 1, length, length)
	for i := range b.Depth {
		block := fmt.Sprint("block", i)
		x = b.block(x, func(x *G.Node) *G.Node {
			x = must(G.Add(x, b.attend(block, b.layerNorm(block+".norm1", x), mask)))
			up := b.linear(block+".up", b.layerNorm(block+".norm2", x), 4*b.Width)
			return must(G.Add(x, b.linear(block+".down", gelu(up), b.Width)))
		})
		b.pair()
	}
	b.classify(b.layerNorm("norm", x))
}

// attend has a weight each for queries, keys and values: Gorgonia merges
// slices of one fused product when their bounds differ by a multiple of 256.
func (b *builder) attend(block string, x, mask *G.Node) *G.Node {
	batch, length, heads, size := b.Batch, b.Positions, b.Heads, b.Width/b.Heads
	project := func(name string) *G.Node {
		split := reshape(b.linear(block+name, x, b.Width), batch, length, heads, size)
		return reshape(must(G.Transpose(split, 0, 2, 1, 3)), batch*heads, length, size)
	}
	queries, keys, values := project(".query"), project(".key"), project(".value")
	scores := must(G.BatchedMatMul(queries, must(G.Transpose(keys, 0, 2, 1))))
	scores = addToRows(scale(scores, 1/math.Sqrt(float64(size))), mask)
	mixed := reshape(must(G.BatchedMatMul(must(G.SoftMax(scores)), values)), batch, heads, length, size)
	return b.linear(block+".proj", reshape(must(G.Transpose(mixed, 0, 2, 1, 3)), batch*length, b.Width), b.Width)
}

func (b *builder) layerNorm(name string, x *G.Node) *G.Node {
	centred := must(G.BroadcastSub(x, must(G.Mean(x, 1)), nil, []byte{1}))
	deviation := must(G.Sqrt(shift(must(G.Mean(must(G.Square(centred)), 1)), 1e-5)))
	x = must(G.BroadcastHadamardDiv(centred, deviation, nil, []byte{1}))
	x = must(G.BroadcastHadamardProd(x, b.param(name+".weight", constant(1), 1, b.Width), nil, []byte{0}))
	return addToRows(x, b.param(name+".bias", constant(0), 1, b.Width))
}

// gelu is the tanh approximation.
func gelu(x *G.Node) *G.Node {
	inner := scale(must(G.Add(x, scale(must(G.Cube(x)), 0.044715))), math.Sqrt(2/math.Pi))
	return must(G.HadamardProd(scale(x, 0.5), shift(must(G.Tanh(inner)), 1)))
}
