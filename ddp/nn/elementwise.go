package nn

import (
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// each ends a call whose result has the type and shape of its one operand.
func (c *call) each(build func(b *builder, x *ir.Node) *ir.Node) (*node, error) {
	if !c.floats(c.operands...) {
		return nil, c.err
	}
	x := c.operands[0]
	return c.end(x.Dtype(), x.Shape(), func(b *builder, args []*ir.Node) *ir.Node { return build(b, args[0]) })
}

// GELU is x·Φ(x), where Φ is the normal distribution function.
func GELU(x *gorgonia.Node) (*gorgonia.Node, error) { return begin("GELU", x).each((*builder).GELU) }

// GELUTanh is the approximation of GELU that GPT-2 uses.
func GELUTanh(x *gorgonia.Node) (*gorgonia.Node, error) {
	return begin("GELUTanh", x).each(func(b *builder, x *ir.Node) *ir.Node { return b.Apply(prim.GELU, x) })
}

// SiLU is x·sigmoid(x).
func SiLU(x *gorgonia.Node) (*gorgonia.Node, error) { return begin("SiLU", x).each((*builder).SiLU) }

// ReLU is max(x, 0). Its slope at 0 is 0, where gorgonia.Rectify's is 1.
func ReLU(x *gorgonia.Node) (*gorgonia.Node, error) {
	return begin("ReLU", x).each(func(b *builder, x *ir.Node) *ir.Node { return b.Clamp(x, 0, math.Inf(1)) })
}

// ReLU6 limits x to the range from 0 to 6.
func ReLU6(x *gorgonia.Node) (*gorgonia.Node, error) {
	return begin("ReLU6", x).each(func(b *builder, x *ir.Node) *ir.Node { return b.Clamp(x, 0, 6) })
}

// Scale multiplies x by a number.
func Scale(x *gorgonia.Node, factor float64) (*gorgonia.Node, error) {
	c := begin("Scale", x)
	c.Factor = &factor
	return c.each(func(b *builder, x *ir.Node) *ir.Node { return b.With(prim.Mul, x, factor) })
}

// Add adds element by element. Shapes are aligned at their last axes, and an
// axis that is missing or of size 1 is repeated.
func Add(x, y *gorgonia.Node) (*gorgonia.Node, error) { return broadcast("Add", prim.Add, x, y) }

// Mul multiplies element by element, and treats shapes as Add does.
func Mul(x, y *gorgonia.Node) (*gorgonia.Node, error) { return broadcast("Mul", prim.Mul, x, y) }

func broadcast(name string, fn prim.Fn, x, y *node) (*node, error) {
	c := begin(name, x, y)
	if !c.floats(x, y) {
		return nil, c.err
	}
	rank := max(len(x.Shape()), len(y.Shape()))
	aligned := func(shape []int) []int { return append(slices.Repeat([]int{1}, rank-len(shape)), shape...) }
	left, right := aligned(x.Shape()), aligned(y.Shape())
	shape := make([]int, rank)
	for axis := range shape {
		shape[axis] = max(left[axis], right[axis])
		c.require(left[axis] == right[axis] || min(left[axis], right[axis]) == 1,
			fmt.Sprintf("the sizes %d and %d on axis %d are unequal, and neither is 1", left[axis], right[axis], axis-rank))
	}
	return c.end(x.Dtype(), shape, func(b *builder, args []*ir.Node) *ir.Node {
		return b.Apply(fn, b.Reshape(args[0], left...), b.Reshape(args[1], right...))
	})
}
