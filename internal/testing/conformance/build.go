package conformance

import (
	"math/rand"
	"slices"
	"strings"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// An opCase is one expression over parameters a, b and c, beside its PyTorch twin.
// A name ending in "+" draws its inputs from (0.2, 0.8). Unless the name starts
// with "loss", the loss is the result weighted by a random input R and summed.
type opCase struct {
	name   string
	shapes [][]int
	build  func(a, b, c *G.Node) *G.Node
	torch  string
}

var must = G.Must

func constant(like *G.Node, v float64) *G.Node { return zoo.Constant(like.Dtype(), v) }

func indices(beside *G.Node, v ...int) *G.Node {
	return G.NewVector(beside.Graph(), tensor.Int, G.WithShape(len(v)), G.WithName("ids"), G.WithValue(tensor.New(tensor.WithBacking(v))))
}

func batchNorm(x, gain, bias *G.Node) *G.Node {
	y, _, _, _, err := G.BatchNorm(x, gain, bias, 0.1, 1e-5)
	return must(y, err)
}

// build returns the case's graph with the given rank's data, and its PyTorch twin.
func (c Case) build(rank int) (*zoo.Model, string) {
	for _, op := range opCases {
		if op.name == c.Name {
			return op.model(c.Dtype), op.torch
		}
	}
	base, variant, _ := strings.Cut(c.Name, ":")
	cfg := zoo.Config{Dtype: c.Dtype, Seed: 1, DataSeed: int64(rank), Batch: 3, In: 8, Width: 6, Depth: 2, Out: 7, Seq: 5, Heads: 2, Variant: variant}
	switch variant {
	case "collide": // two of its 12,430 nodes share Gorgonia's 32-bit hash
		cfg.Seq, cfg.Width = 200, 94
	case "batch1":
		cfg.Batch = 1
	}
	return zoo.Builders[base](cfg), "model:" + base
}

func (c opCase) model(dtype tensor.Dtype) *zoo.Model {
	random := rand.New(rand.NewSource(1))
	m := &zoo.Model{Graph: G.NewGraph()}
	leaf := func(name string, shape []int, positive bool) *G.Node {
		if len(shape) == 0 {
			return G.NewScalar(m.Graph, dtype, G.WithName(name), G.WithValue(zoo.Constant(dtype, 0.7).Value()))
		}
		value := zoo.Fill(dtype, func(int) float64 {
			if positive {
				return 0.2 + 0.6*random.Float64()
			}
			return random.NormFloat64()
		}, shape...)
		return G.NewTensor(m.Graph, dtype, len(shape), G.WithShape(shape...), G.WithName(name), G.WithValue(value))
	}
	args := make(G.Nodes, 3)
	for i, shape := range c.shapes {
		args[i] = leaf(string(rune('a'+i)), shape, strings.HasSuffix(c.name, "+"))
		m.Params = append(m.Params, args[i])
	}
	m.Loss = c.build(args[0], args[1], args[2])
	if !strings.HasPrefix(c.name, "loss") {
		weights := leaf("R", m.Loss.Shape().Clone(), false)
		m.Inputs = G.Nodes{weights}
		m.Loss = must(G.HadamardProd(m.Loss, weights))
		if !m.Loss.IsScalar() {
			m.Loss = must(G.Sum(m.Loss))
		}
	}
	return m
}

// leaves copies the value of every parameter and input.
func leaves(m *zoo.Model) map[string][]float64 {
	values := map[string][]float64{}
	for _, n := range slices.Concat(m.Params, m.Frozen, m.Inputs) {
		values[n.Name()] = zoo.Floats(n.Value())
	}
	return values
}
