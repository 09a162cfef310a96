package models

import (
	"fmt"
	"math"
	"math/rand/v2"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp/nn"
)

var must = G.Must

// builder holds the layers that the models share. Values are allocated only
// once the whole graph is known to be of a sane size.
type builder struct {
	*Model
	random *rand.Rand
	leaves []leaf
	// first is the model that this one is a resized copy of, or nil.
	first *Model
}

type leaf struct {
	node    *G.Node
	backing func() tensor.ConsOpt
}

func (b *builder) trace() (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%s cannot be built with these sizes on samples of shape %v: %v", b.Name, b.Sample, cause)
		}
	}()
	families[b.Name].build(b)
	return nil
}

// elements counts in floating point, which does not overflow.
func elements(shape []int) float64 {
	count := 1.0
	for _, side := range shape {
		count *= float64(side)
	}
	return count
}

func (b *builder) checkSize() error {
	for _, node := range b.Graph.AllNodes() {
		if elements(node.Shape()) > maxElements {
			return fmt.Errorf("%s would hold a tensor of shape %v, past the limit of %d values: lower the width or batch", b.Name, node.Shape(), int64(maxElements))
		}
	}
	if count := int64(b.ParamCount()); count > maxElements {
		return fmt.Errorf("%s would have %d parameters, past the limit of %d: lower the width or depth", b.Name, count, int64(maxElements))
	}
	return nil
}

func (b *builder) leaf(name string, dtype tensor.Dtype, shape []int, backing func() tensor.ConsOpt) *G.Node {
	node := G.NewTensor(b.Graph, dtype, len(shape), G.WithShape(shape...), G.WithName(name))
	b.leaves = append(b.leaves, leaf{node, backing})
	return node
}

// floats makes a float32 leaf, and later passes its zeroed values to prepare.
func (b *builder) floats(name string, prepare func([]float32), shape ...int) *G.Node {
	return b.leaf(name, tensor.Float32, shape, func() tensor.ConsOpt {
		values := make([]float32, tensor.Shape(shape).TotalSize())
		prepare(values)
		return tensor.WithBacking(values)
	})
}

func (b *builder) param(name string, draw func() float32, shape ...int) *G.Node {
	node := b.floats(name, func(values []float32) {
		for i := range values {
			values[i] = draw()
		}
	}, shape...)
	if b.first != nil {
		b.leaves = b.leaves[:len(b.leaves)-1] // the machine gives it the first's tensor
	}
	b.Params = append(b.Params, node)
	return node
}

func constant(value float32) func() float32 { return func() float32 { return value } }

func (b *builder) normal(deviation float32) func() float32 {
	return func() float32 { return deviation * float32(b.random.NormFloat64()) }
}

// uniform is how PyTorch starts its linear, convolutional and recurrent layers.
func (b *builder) uniform(fanIn int) func() float32 {
	span := float32(2 / math.Sqrt(float64(fanIn)))
	return func() float32 { return span * (b.random.Float32() - 0.5) }
}

func (b *builder) input(sample ...int) *G.Node {
	return b.floats("input", func(values []float32) { b.features = values }, append([]int{b.Batch}, sample...)...)
}

// embed returns a row of Width values for each token of the batch.
func (b *builder) embed() *G.Node {
	b.Positions = b.Sample[0]
	rows := b.Batch * b.Positions
	ids := b.leaf("input", tensor.Int, []int{rows}, func() tensor.ConsOpt {
		b.tokens = make([]int, rows)
		return tensor.WithBacking(b.tokens)
	})
	return must(G.ByIndices(b.param("embed.tokens", b.normal(1), b.Classes, b.Width), ids, 0))
}

func (b *builder) linear(name string, x *G.Node, out int) *G.Node {
	in := x.Shape()[1]
	product := must(G.Mul(x, b.param(name+".weight", b.uniform(in), in, out)))
	return addToRows(product, b.param(name+".bias", b.uniform(in), 1, out))
}

// block marks a block for recomputation, if that is wanted.
func (b *builder) block(x *G.Node, build func(*G.Node) *G.Node) *G.Node {
	if !b.Recompute {
		return build(x)
	}
	return must(nn.Recompute(x, func(x *G.Node) (*G.Node, error) { return build(x), nil }))
}

// pair marks the latest two linear layers for tensor parallelism.
func (b *builder) pair() {
	latest := b.Params[len(b.Params)-4:] // a weight and a bias each
	b.Columns, b.Rows = append(b.Columns, latest[0]), append(b.Rows, latest[2])
}

// classify ends the graph with a linear head and the loss: cross-entropy or, for
// a single output, the squared error.
func (b *builder) classify(x *G.Node) {
	b.Logits = b.linear("head", x, b.Classes)
	if b.Classes == 1 {
		b.regress(b.Logits)
		return
	}
	rows := x.Shape()[0]
	targets := b.floats("targets", func(values []float32) { b.targets = values }, rows, b.Classes)
	likelihood := must(G.Sum(must(G.HadamardProd(must(G.LogSoftMax(b.Logits)), targets))))
	b.Loss = scale(likelihood, -b.share(rows))
	G.Read(b.Loss, &b.loss)
}

// share returns what one of so many rows counts for in the loss.
func (b *builder) share(rows int) float64 {
	if b.first != nil {
		rows = rows / b.Batch * b.first.Batch
	}
	return 1 / float64(rows)
}

func (b *builder) regress(outputs *G.Node) {
	targets := b.floats("targets", func(values []float32) { b.targets = values }, b.Batch, 1)
	weights := b.floats("weights", func(values []float32) { b.weights = values }, b.Batch, 1)
	squares := must(G.Square(must(G.Sub(outputs, targets))))
	b.Logits, b.Loss = outputs, scale(must(G.Sum(must(G.HadamardProd(squares, weights)))), b.share(b.Batch))
	G.Read(b.Loss, &b.loss)
}

func addToRows(x, row *G.Node) *G.Node        { return must(G.BroadcastAdd(x, row, nil, []byte{0})) }
func relu(x *G.Node) *G.Node                  { return must(G.Rectify(x)) }
func reshape(x *G.Node, shape ...int) *G.Node { return must(G.Reshape(x, shape)) }
func scale(x *G.Node, by float64) *G.Node     { return must(G.Mul(x, G.NewConstant(float32(by)))) }
func shift(x *G.Node, by float64) *G.Node     { return must(G.Add(x, G.NewConstant(float32(by)))) }
