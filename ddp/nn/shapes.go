package nn

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Reshape gives x another shape with as many elements. One size may be -1, for
// whatever is left.
func Reshape(x *gorgonia.Node, shape ...int) (*gorgonia.Node, error) {
	c := begin("Reshape", x)
	if c.err != nil {
		return nil, c.err
	}
	count, resolved := prim.Count(x.Shape()), slices.Clone(shape)
	if open := slices.Index(shape, -1); open >= 0 && prim.Count(shape) < 0 {
		resolved[open] = count / -prim.Count(shape)
	}
	c.require(prim.Count(resolved) == count && !slices.ContainsFunc(resolved, func(size int) bool { return size < 1 }),
		fmt.Sprint("it cannot have the shape ", shape))
	return c.end(x.Dtype(), resolved, func(b *builder, args []*ir.Node) *ir.Node { return b.Reshape(args[0], resolved...) })
}

// Slice takes the positions from start to end-1 of an axis, and keeps the axis.
func Slice(x *gorgonia.Node, axis, start, end int) (*gorgonia.Node, error) {
	return begin("Slice", x).slice(axis, start, end, true)
}

// Select takes one position of an axis, and drops the axis. A negative index
// counts from the end.
func Select(x *gorgonia.Node, axis, index int) (*gorgonia.Node, error) {
	c := begin("Select", x)
	resolved, ok := c.axis(axis)
	if ok && index < 0 && index >= -x.Shape()[resolved] {
		index += x.Shape()[resolved]
	}
	return c.slice(axis, index, index+1, false)
}

// Split cuts an axis into equal parts, such as the gates of a fused product.
func Split(x *gorgonia.Node, axis, parts int) (gorgonia.Nodes, error) {
	c := begin("Split", x)
	axis, ok := c.axis(axis)
	if !ok || !c.require(parts > 0 && x.Shape()[axis]%parts == 0, fmt.Sprintf("axis %d does not divide into %d parts", axis, parts)) {
		return nil, c.err
	}
	size, nodes := x.Shape()[axis]/parts, make(gorgonia.Nodes, parts)
	for i := range nodes {
		var err error
		if nodes[i], err = Slice(x, axis, i*size, (i+1)*size); err != nil {
			return nil, err
		}
	}
	return nodes, nil
}

func (c *call) slice(axis, start, end int, keepsAxis bool) (*node, error) {
	axis, ok := c.axis(axis)
	if !ok {
		return nil, c.err
	}
	x := c.operands[0]
	c.require(0 <= start && start < end && end <= x.Shape()[axis], fmt.Sprintf("axis %d has no positions %d:%d", axis, start, end))
	c.Settings, c.Bounds = fmt.Sprint("axis ", axis), &layer.Bounds{Axis: axis, Start: start, Count: end - start, Size: x.Shape()[axis]}
	shape := ir.Resized(x.Shape(), axis, end-start)
	if !keepsAxis {
		shape = slices.Delete(shape, axis, axis+1)
	}
	return c.end(x.Dtype(), shape, func(b *builder, args []*ir.Node) *ir.Node {
		if !args[0].DType.IsFloat() {
			return b.Reshape(hostRange(b, args[0], axis, start, end-start), shape...)
		}
		return b.Reshape(b.Range(args[0], axis, start, end-start), shape...)
	})
}

// hostRange copies a range on the host, since devices copy only floats.
func hostRange(b *builder, x *ir.Node, axis, start, count int) *ir.Node {
	around := ir.Around(x.Shape, axis)
	unit := around[2] * x.DType.Size()
	run := func(in, out [][]byte) error {
		for row := range around[0] {
			copy(out[0][row*count*unit:][:count*unit], in[0][(row*around[1]+start)*unit:])
		}
		return nil
	}
	return b.Op(ir.Host, ir.Resized(x.Shape, axis, count), ir.Attrs{Host: &ir.HostOp{Run: run, Flows: []bool{false}}}, x)
}

// Concat joins nodes along an axis.
func Concat(axis int, parts ...*gorgonia.Node) (*gorgonia.Node, error) {
	c := begin("Concat", parts...)
	axis, ok := c.axis(axis)
	if !ok || !c.floats(parts...) {
		return nil, c.err
	}
	shape := ir.Resized(parts[0].Shape(), axis, 0)
	size := 0
	for _, part := range parts {
		if !c.require(len(part.Shape()) == len(shape) && slices.Equal(ir.Resized(part.Shape(), axis, 0), shape),
			fmt.Sprint("the shapes may differ only on axis ", axis)) {
			return nil, c.err
		}
		size += part.Shape()[axis]
	}
	c.Settings = fmt.Sprint("axis ", axis)
	return c.end(parts[0].Dtype(), ir.Resized(shape, axis, size), func(b *builder, args []*ir.Node) *ir.Node { return b.Concat(axis, args...) })
}

// Recompute calls block on x, and marks the nodes that it makes. A machine keeps
// none of their values for the backward pass, but computes them again there.
// That saves memory, costs time, and changes no result.
func Recompute(x *gorgonia.Node, block func(x *gorgonia.Node) (*gorgonia.Node, error)) (*gorgonia.Node, error) {
	c := begin("Recompute", x)
	if !c.require(block != nil, "the block is nil") {
		return nil, c.err
	}
	made := x.Graph().AllNodes()
	first := made[len(made)-1].ID() + 1
	y, err := block(x)
	if err != nil {
		return nil, err
	}
	c = begin("Recompute", y)
	c.Op = layer.Op{Name: c.Name, Recomputes: true, First: first}
	return c.each(func(_ *builder, y *ir.Node) *ir.Node { return y })
}
