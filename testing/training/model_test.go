package training

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// The sizes divide evenly among no number of ranks that is tested.
const (
	features = 7
	classes  = 5
)

var must = G.Must

// design describes a classifier with a shared matrix and a scalar parameter.
type design struct {
	batch   int
	width   int    // 13 by default
	seed    uint64 // of the weights
	single  bool   // float32
	norm    bool
	dropout bool
	// hidden, if set, is applied after the first layer.
	hidden func(m *model, h *G.Node) *G.Node
}

type model struct {
	zoo.Model
	design
	dtype        tensor.Dtype
	random       *rand.Rand
	x, y, shares *G.Node
	loss, output G.Value
}

func (m *model) leaf(name string, scale float64, shape ...int) *G.Node {
	value := zoo.Fill(m.dtype, func(int) float64 { return scale * m.random.NormFloat64() }, shape...)
	return G.NodeFromAny(m.Graph, value, G.WithName(name))
}

func (m *model) param(name string, shape ...int) *G.Node {
	m.Params = append(m.Params, m.leaf(name, 1/math.Sqrt(float64(shape[0])), shape...))
	return m.Params[len(m.Params)-1]
}

func (m *model) linear(name string, x *G.Node, out int) *G.Node {
	product := must(G.Mul(x, m.param(name+".w", x.Shape()[1], out)))
	return must(G.BroadcastAdd(product, m.param(name+".b", 1, out), nil, []byte{0}))
}

func unusedParam(m *model, h *G.Node) *G.Node {
	m.param("unused", 3, 2)
	return h
}

func frozenLayer(m *model, h *G.Node) *G.Node {
	m.Frozen = G.Nodes{m.leaf("frozen", 0.3, h.Shape()[1], h.Shape()[1])}
	return must(G.Mul(h, m.Frozen[0]))
}

func (m *model) named(name string) *G.Node {
	nodes := slices.Concat(m.Params, m.Frozen)
	return nodes[slices.IndexFunc(nodes, func(n *G.Node) bool { return n.Name() == name })]
}

func (d design) build() *model {
	m := &model{design: d, dtype: tensor.Float64, random: rand.New(rand.NewPCG(d.seed, 1))}
	if d.single {
		m.dtype = tensor.Float32
	}
	width := cmp.Or(d.width, 13)
	m.Graph = G.NewGraph()
	input := func(name string, shape ...int) *G.Node {
		return G.NodeFromAny(m.Graph, tensor.New(tensor.Of(m.dtype), tensor.WithShape(shape...)), G.WithName(name))
	}
	m.x, m.y, m.shares = input("x", d.batch, features), input("y", d.batch, classes), input("shares", d.batch, classes)

	h := must(G.Tanh(m.linear("first", m.x, width)))
	if d.norm {
		y, _, _, op, err := G.BatchNorm(h, m.param("norm.gain", 1, width), m.param("norm.bias", 1, width), 0.1, 1e-5)
		h, m.Norms = must(y, err), append(m.Norms, op)
	}
	if d.dropout {
		h = must(G.Dropout(h, 0.25))
	}
	if d.hidden != nil {
		h = d.hidden(m, h)
	}
	shared := m.param("shared", width, width)
	h = must(G.Add(h, must(G.Rectify(m.linear("middle", must(G.Tanh(must(G.Mul(h, shared)))), width)))))
	h = must(G.Tanh(must(G.Mul(h, shared))))
	gain := G.NodeFromAny(m.Graph, zoo.Constant(m.dtype, 1+m.random.Float64()).Value(), G.WithName("gain"))
	m.Params = append(m.Params, gain)
	logits := m.linear("head", must(G.Mul(h, gain)), classes)

	picked := must(G.HadamardProd(must(G.LogSoftMax(logits)), m.y))
	m.Loss = must(G.Neg(must(G.Sum(must(G.HadamardProd(picked, m.shares))))))
	G.Read(m.Loss, &m.loss)
	G.Read(logits, &m.output)
	return m
}

// sample gives an endless data set, whose label is the largest of the first features.
func sample(index int) (x []float64, label int) {
	random := rand.New(rand.NewPCG(uint64(index), 2))
	for range features {
		x = append(x, random.NormFloat64())
	}
	return x, slices.Index(x, slices.Max(x[:classes]))
}

// feed binds the samples, so that the loss is their mean. The rest of the batch
// is padded with a sample that the loss leaves out.
func (m *model) feed(samples []int) error {
	var x, y, shares []float64
	for row := range m.batch {
		index, share := math.MaxInt32, 0.0
		if row < len(samples) {
			index, share = samples[row], 1/float64(len(samples))
		}
		values, label := sample(index)
		x, y, shares = append(x, values...), append(y, make([]float64, classes)...), append(shares, slices.Repeat([]float64{share}, classes)...)
		y[row*classes+label] = 1
	}
	let := func(n *G.Node, values []float64) error {
		return G.Let(n, zoo.Fill(m.dtype, func(i int) float64 { return values[i] }, n.Shape().Clone()...))
	}
	return cmp.Or(let(m.x, x), let(m.y, y), let(m.shares, shares))
}

// span lists count indices.
func span(first, count int) []int {
	indices := make([]int, count)
	for i := range indices {
		indices[i] = first + i
	}
	return indices
}
