package nn

import (
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/prim"
)

// Params makes a model's parameters in one graph. A parameter's first value
// depends only on the seed and its name, and asking for a name again gives the
// same node. Like gorgonia.NewMatrix, its methods panic on a bad name or shape.
type Params struct {
	graph  *gorgonia.ExprGraph
	dtype  tensor.Dtype
	seed   uint64
	nodes  gorgonia.Nodes
	byName map[string]*node
	// first holds each name's first node in any graph, and is shared by In.
	first map[string]*node
}

// NewParams starts a set of float32 or float64 parameters.
func NewParams(g *gorgonia.ExprGraph, dtype tensor.Dtype, seed uint64) *Params {
	if !layer.IsFloat(dtype) {
		panic(fmt.Sprintf("nn.NewParams: parameters are float32 or float64, not %v", dtype))
	}
	return (&Params{dtype: dtype, seed: seed, first: map[string]*node{}}).In(g)
}

// In returns the same parameters for another graph of the model, such as one
// for another batch size or for a predictor. The nodes of one name share a tensor.
func (p *Params) In(g *gorgonia.ExprGraph) *Params {
	if g == nil {
		panic("nn.Params: the graph is nil")
	}
	if g == p.graph {
		return p
	}
	return &Params{graph: g, dtype: p.dtype, seed: p.seed, byName: map[string]*node{}, first: p.first}
}

// Graph returns the graph that the parameters are made in.
func (p *Params) Graph() *gorgonia.ExprGraph { return p.graph }

// Nodes returns the parameters made in this graph so far, in order.
func (p *Params) Nodes() gorgonia.Nodes { return slices.Clone(p.nodes) }

// Normal makes a parameter drawn from a normal distribution with a mean of 0.
func (p *Params) Normal(name string, deviation float64, shape ...int) *gorgonia.Node {
	return p.param(name, shape, func(r *rand.Rand) float64 { return deviation * r.NormFloat64() })
}

// Uniform makes a parameter drawn evenly from -bound to bound. PyTorch starts
// linear and convolutional layers so, with a bound of 1/√(inputs of one unit).
func (p *Params) Uniform(name string, bound float64, shape ...int) *gorgonia.Node {
	return p.param(name, shape, func(r *rand.Rand) float64 { return bound * (2*r.Float64() - 1) })
}

// Zeros makes a parameter that starts at 0.
func (p *Params) Zeros(name string, shape ...int) *gorgonia.Node { return p.param(name, shape, nil) }

// Ones makes a parameter that starts at 1.
func (p *Params) Ones(name string, shape ...int) *gorgonia.Node {
	return p.param(name, shape, func(*rand.Rand) float64 { return 1 })
}

func (p *Params) param(name string, shape []int, draw func(*rand.Rand) float64) *node {
	first := p.first[name]
	switch {
	case name == "":
		panic("nn.Params: a parameter needs a name")
	case len(shape) == 0 || slices.Min(shape) < 1:
		panic(fmt.Sprintf("nn.Params: %q has the shape %v; give it at least one axis, and none of size 0", name, shape))
	case first != nil && !slices.Equal(first.Shape(), shape):
		panic(fmt.Sprintf("nn.Params: %q has the shape %v, and is asked for again as %v", name, []int(first.Shape()), shape))
	case p.byName[name] != nil:
		return p.byName[name]
	}
	var value gorgonia.Value
	if first != nil {
		value = first.Value()
	} else {
		value = p.draw(name, shape, draw)
	}
	n := gorgonia.NewTensor(p.graph, p.dtype, len(shape), gorgonia.WithShape(shape...), gorgonia.WithName(name), gorgonia.WithValue(value))
	if first == nil {
		p.first[name] = n
	}
	p.nodes, p.byName[name] = append(p.nodes, n), n
	return n
}

func (p *Params) draw(name string, shape []int, draw func(*rand.Rand) float64) *tensor.Dense {
	value := tensor.New(tensor.Of(p.dtype), tensor.WithShape(shape...))
	if draw == nil {
		return value
	}
	digest := fnv.New64a()
	_, _ = digest.Write([]byte(name)) // a hash never fails
	random := rand.New(rand.NewPCG(prim.Bits(p.seed, 0), prim.Bits(digest.Sum64(), 0)))
	if p.dtype == tensor.Float32 {
		fill(value.Float32s(), random, draw)
	} else {
		fill(value.Float64s(), random, draw)
	}
	return value
}

func fill[T float32 | float64](values []T, random *rand.Rand, draw func(*rand.Rand) float64) {
	for i := range values {
		values[i] = T(draw(random))
	}
}
