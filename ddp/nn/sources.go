package nn

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Constant is a node that holds a copy of value, a dense tensor of floats or integers.
func Constant(g *gorgonia.ExprGraph, value tensor.Tensor) (*gorgonia.Node, error) {
	dense, _ := value.(*tensor.Dense)
	if g == nil || dense == nil {
		return nil, errors.New("nn.Constant: it needs a graph and a dense tensor")
	}
	spec := values.Like(dense)
	_, err := spec.Element()
	if err = errors.Join(err, spec.Check(dense)); err != nil {
		return nil, fmt.Errorf("nn.Constant(%v%v): %w", spec.Dtype, []int(spec.Shape), err)
	}
	own, memory := spec.New()
	values.Read(memory, dense)
	op := &layer.Op{Name: "Constant", Value: own.(*tensor.Dense)}
	op.Build = func(b *builder, _ []*ir.Node) *ir.Node {
		return b.Table(fmt.Sprint("constant ", op.Hashcode()), func() *tensor.Dense { return op.Value })
	}
	return op.Node(g, spec.Dtype, spec.Shape), nil
}

// RandomUniform is drawn evenly from low to high, anew on every run.
func RandomUniform(g *gorgonia.ExprGraph, dtype tensor.Dtype, low, high float64, shape ...int) (*gorgonia.Node, error) {
	return random("RandomUniform", g, dtype, prim.Uniform, low, high-low, shape)
}

// RandomNormal is drawn from a normal distribution, anew on every run.
func RandomNormal(g *gorgonia.ExprGraph, dtype tensor.Dtype, mean, deviation float64, shape ...int) (*gorgonia.Node, error) {
	return random("RandomNormal", g, dtype, prim.Normal, mean, deviation, shape)
}

func random(name string, g *gorgonia.ExprGraph, dtype tensor.Dtype, from prim.Distribution, offset, spread float64, shape []int) (*node, error) {
	switch {
	case g == nil:
		return nil, fmt.Errorf("nn.%s: the graph is nil", name)
	case !layer.IsFloat(dtype) || slices.ContainsFunc(shape, func(size int) bool { return size < 1 }):
		return nil, fmt.Errorf("nn.%s: %v%v must be of floats, and not empty", name, dtype, shape)
	case !(spread >= 0):
		return nil, fmt.Errorf("nn.%s: the spread %v is not 0 or more", name, spread)
	}
	element, _ := values.Spec{Dtype: dtype}.Element()
	shape = slices.Clone(shape)
	op := &layer.Op{Name: name, Settings: fmt.Sprint(offset, spread), Build: func(b *builder, _ []*ir.Node) *ir.Node {
		return b.With(prim.Add, b.With(prim.Mul, b.Draw(from, element, shape), spread), offset)
	}}
	return op.Node(g, dtype, shape), nil
}

// Dropout zeroes each element with the probability rate, and divides the rest by
// 1-rate. It does nothing in Machine.Evaluate, in a predictor, or on a tape in EvalMode.
func Dropout(x *gorgonia.Node, rate float64) (*gorgonia.Node, error) {
	c := begin("Dropout", x)
	c.require(0 <= rate && rate <= 1, fmt.Sprintf("the rate %v is not from 0 to 1", rate))
	c.Settings = fmt.Sprint(rate)
	return c.each(func(b *builder, x *ir.Node) *ir.Node {
		if !b.Training {
			return x
		}
		return b.Dropout(x, rate, b.Stream())
	})
}
