package models

import (
	"fmt"

	G "gorgonia.org/gorgonia"
)

// lstm is a language model of Depth unrolled layers of Width cells.
func lstm(b *builder) {
	b.positionMajor = true
	x := b.embed()
	zeros := b.floats("zeros", func([]float32) {}, b.Batch, b.Width)
	for i := range b.Depth {
		x = b.recur(fmt.Sprint("layer", i), x, zeros)
	}
	b.classify(x)
}

// recur takes its gates from an axis of their own, because Gorgonia merges
// slices whose bounds differ by a multiple of 256.
func (b *builder) recur(name string, x, zeros *G.Node) *G.Node {
	batch, width := b.Batch, b.Width
	inputs := reshape(b.linear(name+".input", x, 4*width), b.Positions, batch, 4*width)
	weight := b.param(name+".state.weight", b.uniform(width), width, 4*width)
	state, cell := zeros, zeros
	states := make(G.Nodes, b.Positions)
	for t := range states {
		gates := reshape(must(G.Add(must(G.Slice(inputs, G.S(t))), must(G.Mul(state, weight)))), batch, 4, width)
		gate := func(k int) *G.Node { return must(G.Slice(gates, nil, G.S(k))) }
		admit, keep, emit := must(G.Sigmoid(gate(0))), must(G.Sigmoid(gate(1))), must(G.Sigmoid(gate(3)))
		cell = must(G.Add(must(G.HadamardProd(keep, cell)), must(G.HadamardProd(admit, must(G.Tanh(gate(2)))))))
		state = must(G.HadamardProd(emit, must(G.Tanh(cell))))
		states[t] = state
	}
	return must(G.Concat(0, states...))
}
