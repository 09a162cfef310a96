package nn

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Linear is x·weightᵀ + bias, for x [..., in], weight [out, in] and bias [out],
// which may be nil.
func Linear(x, weight, bias *gorgonia.Node) (*gorgonia.Node, error) {
	c := begin("Linear", append(gorgonia.Nodes{x}, given(weight, bias)...)...)
	if !c.floats(c.operands...) {
		return nil, c.err
	}
	shape, w := x.Shape(), weight.Shape()
	last := len(shape) - 1
	if !c.require(last >= 0 && len(w) == 2 && w[1] == shape[last] && has(bias, w[0]), "x must be [..., in], the weight [out, in] and the bias [out]") {
		return nil, c.err
	}
	shape[last] = w[0]
	return c.end(x.Dtype(), shape, func(b *builder, args []*ir.Node) *ir.Node { return b.Reshape(linear(b, args), shape...) })
}

// linear takes x, the weight and perhaps a bias, and gives a matrix.
func linear(b *builder, args []*ir.Node) *ir.Node {
	in := args[1].Shape[1]
	y := b.MatMul(b.Reshape(args[0], args[0].Count()/in, in), b.Transpose(args[1]))
	if len(args) > 2 {
		return b.Apply(prim.Add, y, alongLast(b, args[2], 2))
	}
	return y
}

// Embedding looks up the rows of table [rows, size] that ids, integers of any
// shape, name. The result is [..., size]. An id out of range fails the run.
func Embedding(ids, table *gorgonia.Node) (*gorgonia.Node, error) {
	c := begin("Embedding", ids, table)
	if c.err != nil || !c.require(isInteger(ids) && layer.IsFloat(table.Dtype()) && len(table.Shape()) == 2,
		"the ids must be of tensor.Int, and the table a matrix of floats") {
		return nil, c.err
	}
	name := ids.Name()
	return c.end(table.Dtype(), append(ids.Shape(), table.Shape()[1]), func(b *builder, args []*ir.Node) *ir.Node {
		return b.Embedding(args[1], b.CheckedIndices(name, args[0], layer.Range{Limit: args[1].Shape[0]}))
	})
}

// LayerNorm gives the last axis a mean of 0 and a variance of 1, then multiplies
// by gain and adds bias. Both are vectors of that axis's size, and may be nil.
func LayerNorm(x, gain, bias *gorgonia.Node, epsilon float64) (*gorgonia.Node, error) {
	return norm("LayerNorm", (*builder).LayerNorm, x, gain, bias, epsilon)
}

// RMSNorm divides the last axis by √(its mean square + epsilon), then multiplies
// by gain, which may be nil.
func RMSNorm(x, gain *gorgonia.Node, epsilon float64) (*gorgonia.Node, error) {
	return norm("RMSNorm", (*builder).RMSNorm, x, gain, nil, epsilon)
}

func norm(name string, normalize func(*builder, *ir.Node, float64, ...int) *ir.Node, x, gain, bias *node, epsilon float64) (*node, error) {
	c := begin(name, given(x, gain, bias)...)
	last, ok := c.axis(-1)
	if !ok || !c.floats(c.operands...) {
		return nil, c.err
	}
	size := x.Shape()[last]
	c.require(has(gain, size) && has(bias, size), "the gain and bias must be vectors of the last axis's size")
	c.require(epsilon >= 0, fmt.Sprintf("epsilon, %v, is not 0 or more", epsilon))
	c.Settings = fmt.Sprintf("epsilon %v, gain %t", epsilon, gain != nil)
	return c.end(x.Dtype(), x.Shape(), func(b *builder, args []*ir.Node) *ir.Node {
		y := normalize(b, args[0], epsilon, last)
		if gain != nil {
			y = b.Mul(y, alongLast(b, args[1], last+1))
		}
		if bias != nil {
			y = b.Apply(prim.Add, y, alongLast(b, args[len(args)-1], last+1))
		}
		return y
	})
}

// LSTMWeights are those of one layer. Their rows are the input, forget, cell and
// output gates, in that order.
type LSTMWeights struct {
	// Input is [4·hidden, in], and Hidden [4·hidden, hidden].
	Input, Hidden *gorgonia.Node
	// Bias is [4·hidden], or nil. It stands for the sum of PyTorch's two.
	Bias *gorgonia.Node
}

// LSTMState is the output and the cell, each [batch, hidden]. The zero value
// stands for zeros.
type LSTMState struct{ H, C *gorgonia.Node }

// LSTM runs one layer over x [batch, length, in], from a state. It returns every
// step's output, [batch, length, hidden], and the last state.
func LSTM(x *gorgonia.Node, weights LSTMWeights, from LSTMState) (y *gorgonia.Node, last LSTMState, err error) {
	operands := append(gorgonia.Nodes{x}, given(weights.Input, weights.Bias)...)
	projected := len(operands)
	c := begin("LSTM", append(operands, given(weights.Hidden, from.H, from.C)...)...)
	if !c.floats(c.operands...) || !c.require(len(x.Shape()) == 3 && len(weights.Hidden.Shape()) == 2,
		"x must be [batch, length, in], and the weights matrices") {
		return nil, last, c.err
	}
	batch, length, hidden := x.Shape()[0], x.Shape()[1], weights.Hidden.Shape()[1]
	c.require(has(weights.Input, 4*hidden, x.Shape()[2]) && has(weights.Hidden, 4*hidden, hidden) && has(weights.Bias, 4*hidden),
		"the weights must be [4·hidden, in] and [4·hidden, hidden], and the bias [4·hidden]")
	c.require((from.H == nil) == (from.C == nil) && has(from.H, batch, hidden) && has(from.C, batch, hidden),
		"the state's H and C must both be [batch, hidden], or both nil")
	// A node has one value, so the last cell travels as a step after the outputs.
	steps, err := c.end(x.Dtype(), []int{batch, length + 1, hidden}, func(b *builder, args []*ir.Node) *ir.Node {
		return lstm(b, args[:projected], args[projected], args[projected+1:])
	})
	if err != nil {
		return nil, last, err
	}
	last = LSTMState{H: gorgonia.Must(Select(steps, 1, length-1)), C: gorgonia.Must(Select(steps, 1, length))}
	return gorgonia.Must(Slice(steps, 1, 0, length)), last, nil
}

func lstm(b *builder, projection []*ir.Node, recurrent *ir.Node, state []*ir.Node) *ir.Node {
	batch, length, hidden := projection[0].Shape[0], projection[0].Shape[1], recurrent.Shape[1]
	inputs := b.Reshape(linear(b, projection), batch, length, 4*hidden)
	var h, cell *ir.Node
	if len(state) > 0 {
		h, cell = state[0], state[1]
	}
	var outputs []*ir.Node
	for t := range length {
		gates := b.Reshape(b.Range(inputs, 1, t, 1), batch, 4*hidden)
		if h != nil {
			gates = b.Apply(prim.Add, gates, b.MatMul(h, b.Transpose(recurrent)))
		}
		gate := func(fn prim.Fn, i int) *ir.Node { return b.Apply(fn, b.Range(gates, 1, i*hidden, hidden)) }
		next := b.Mul(gate(prim.Sigmoid, 0), gate(prim.Tanh, 2))
		if cell != nil {
			next = b.Apply(prim.Add, b.Mul(gate(prim.Sigmoid, 1), cell), next)
		}
		h, cell = b.Mul(gate(prim.Sigmoid, 3), b.Apply(prim.Tanh, next)), next
		outputs = append(outputs, b.Reshape(h, batch, 1, hidden))
	}
	return b.Concat(1, slices.Concat(outputs, []*ir.Node{b.Reshape(cell, batch, 1, hidden)})...)
}
