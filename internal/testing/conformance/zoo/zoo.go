// Package zoo holds ordinary Gorgonia training graphs behind one builder shape.
package zoo

import (
	"math"
	"math/rand"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Config sizes a model. Weights depend on Seed only, inputs on DataSeed only.
type Config struct {
	Dtype                                    tensor.Dtype
	Seed, DataSeed                           int64
	Batch, In, Width, Depth, Out, Seq, Heads int
	// Variant picks another way to write the same model, such as "byindices".
	Variant string
}

// Model is a forward graph. The caller runs G.Grad(m.Loss, m.Params...).
type Model struct {
	Graph  *G.ExprGraph
	Params G.Nodes // trainable, in creation order
	Frozen G.Nodes // untrained weights and masks
	Inputs G.Nodes // per-batch data, already bound
	Loss   *G.Node
	Norms  []*G.BatchNormOp
}

// Builders lists every model by name.
var Builders = map[string]func(Config) *Model{
	"mlp": MLP, "convnet": ConvNet, "resnet": ResNet, "gpt": GPT, "lstm": LSTM,
	"autoenc": AutoEncoder, "twoinput": TwoInput, "custom": Custom,
}

type builder struct {
	Config
	*Model
	wr, dr *rand.Rand
}

var must = G.Must

func start(c Config) *builder {
	return &builder{c, &Model{Graph: G.NewGraph()}, rand.New(rand.NewSource(c.Seed)), rand.New(rand.NewSource(c.DataSeed + 7919))}
}

// Fill makes a dense tensor whose i-th element is f(i).
func Fill(dt tensor.Dtype, f func(int) float64, shape ...int) *tensor.Dense {
	n := tensor.Shape(shape).TotalSize()
	if dt == tensor.Float32 {
		d := make([]float32, n)
		for i := range d {
			d[i] = float32(f(i))
		}
		return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(d))
	}
	d := make([]float64, n)
	for i := range d {
		d[i] = f(i)
	}
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(d))
}

// Floats copies a value's elements in row-major order.
func Floats(v G.Value) []float64 {
	if t, ok := v.(tensor.Tensor); ok {
		v = tensor.Materialize(t)
	}
	switch data := v.Data().(type) {
	case float32:
		return []float64{float64(data)}
	case float64:
		return []float64{data}
	case []float32:
		return widen(data)
	case []int:
		return widen(data)
	default:
		return widen(data.([]float64))
	}
}

func widen[T int | float32 | float64](data []T) []float64 {
	wide := make([]float64, len(data))
	for i, x := range data {
		wide[i] = float64(x)
	}
	return wide
}

// Constant returns a scalar constant of a float type.
func Constant(dt tensor.Dtype, v float64) *G.Node {
	if dt == tensor.Float32 {
		return G.NewConstant(float32(v))
	}
	return G.NewConstant(v)
}

func (b *builder) leaf(list *G.Nodes, name string, t *tensor.Dense) *G.Node {
	n := G.NewTensor(b.Graph, t.Dtype(), t.Dims(), G.WithShape(t.Shape().Clone()...), G.WithName(name), G.WithValue(t))
	*list = append(*list, n)
	return n
}

func (b *builder) normal(r *rand.Rand, mean, std float64, shape ...int) *tensor.Dense {
	return Fill(b.Dtype, func(int) float64 { return mean + std*r.NormFloat64() }, shape...)
}

func (b *builder) param(name string, mean, std float64, shape ...int) *G.Node {
	return b.leaf(&b.Params, name, b.normal(b.wr, mean, std, shape...))
}

func (b *builder) weight(name string, fanIn int, shape ...int) *G.Node {
	return b.param(name, 0, 1/math.Sqrt(float64(fanIn)), shape...)
}

func (b *builder) input(name string, shape ...int) *G.Node {
	return b.leaf(&b.Inputs, name, b.normal(b.dr, 0, 1, shape...))
}

func (b *builder) oneHot(name string, rows, classes int) *G.Node {
	hot := 0
	return b.leaf(&b.Inputs, name, Fill(b.Dtype, func(i int) float64 {
		if i%classes == 0 {
			hot = b.dr.Intn(classes)
		}
		if i%classes == hot {
			return 1
		}
		return 0
	}, rows, classes))
}

func (b *builder) scalar(v float64) *G.Node { return Constant(b.Dtype, v) }

func addRow(x, row *G.Node) *G.Node       { return must(G.BroadcastAdd(x, row, nil, []byte{0})) }
func relu(x *G.Node) *G.Node              { return must(G.Rectify(x)) }
func reshape(x *G.Node, s ...int) *G.Node { return must(G.Reshape(x, s)) }

func (b *builder) linear(name string, x *G.Node, out int) *G.Node {
	in := x.Shape()[1]
	w := b.weight(name+".w", in, in, out)
	return addRow(must(G.Mul(x, w)), b.param(name+".b", 0, 0.1, 1, out))
}

// crossEntropy sets Loss to the mean cross-entropy against a one-hot input "y".
func (b *builder) crossEntropy(logits *G.Node) *Model {
	rows := logits.Shape()[0]
	y := b.oneHot("y", rows, logits.Shape()[1])
	var logp *G.Node
	if b.Variant == "logsoftmax" {
		logp = must(G.LogSoftMax(logits))
	} else {
		logp = must(G.Log(must(G.SoftMax(logits))))
	}
	b.Loss = must(G.Mul(must(G.Sum(must(G.HadamardProd(logp, y)))), b.scalar(-1/float64(rows))))
	return b.Model
}
