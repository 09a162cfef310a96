package ir

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Op adds a node that has the type of its first argument.
func (b *Builder) Op(op Op, shape []int, attrs Attrs, args ...*Node) *Node {
	return b.Add(Node{Op: op, DType: args[0].DType, Shape: shape, Args: args, Attrs: attrs})
}

// Input reads a port.
func (b *Builder) Input(port *Port) *Node {
	return b.Add(Node{Op: Input, DType: port.Buffer.DType, Shape: port.Shape, Attrs: Attrs{Port: port}})
}

// Const fills a shape with a value, rounded to the type.
func (b *Builder) Const(dtype prim.DType, value float64, shape ...int) *Node {
	if dtype == prim.Float32 {
		value = float64(float32(value))
	}
	return b.Add(Node{Op: Const, DType: dtype, Shape: shape, Attrs: Attrs{Value: value}})
}

// Fill is a constant of the type and shape of like.
func (b *Builder) Fill(like *Node, value float64) *Node {
	return b.Const(like.DType, value, like.Shape...)
}

// Apply applies a function elementwise. Arguments are broadcast to one shape,
// from scalars or along axes of size 1.
func (b *Builder) Apply(fn prim.Fn, args ...*Node) *Node {
	shape := args[0].Shape
	if len(args) == 2 && !slices.Equal(shape, args[1].Shape) {
		shape = joinShapes(shape, args[1].Shape)
		args = []*Node{b.Broadcast(args[0], shape), b.Broadcast(args[1], shape)}
	}
	return b.Op(Apply, shape, Attrs{Fn: fn}, args...)
}

// With applies a function of two arguments to x and a constant.
func (b *Builder) With(fn prim.Fn, x *Node, constant float64) *Node {
	return b.Apply(fn, x, b.Fill(x, constant))
}

// Mul multiplies its arguments from left to right.
func (b *Builder) Mul(x *Node, others ...*Node) *Node {
	for _, other := range others {
		x = b.Apply(prim.Mul, x, other)
	}
	return x
}

func joinShapes(a, b []int) []int {
	if len(a) < len(b) {
		a, b = b, a
	}
	joined := slices.Clone(a)
	for axis, size := range b {
		joined[axis] = max(joined[axis], size)
	}
	return joined
}

// Broadcast expands x, a scalar or a tensor of the same rank, to a shape.
func (b *Builder) Broadcast(x *Node, shape []int) *Node {
	if len(x.Shape) != len(shape) {
		x = b.Reshape(x, slices.Repeat([]int{1}, len(shape))...)
	}
	if slices.Equal(x.Shape, shape) {
		return x
	}
	return b.Op(Expand, shape, Attrs{}, x)
}

// Reshape gives x another shape with as many elements.
func (b *Builder) Reshape(x *Node, shape ...int) *Node {
	if slices.Equal(x.Shape, shape) {
		return x
	}
	return b.Op(Reshape, shape, Attrs{}, x)
}

// Permute reorders the axes of x.
func (b *Builder) Permute(x *Node, axes ...int) *Node {
	return b.Op(Permute, Permuted(x.Shape, axes), Attrs{Axes: axes}, x)
}

// Transpose swaps the last two axes.
func (b *Builder) Transpose(x *Node) *Node {
	axes := Axes(len(x.Shape))
	slices.Reverse(axes[len(axes)-2:])
	return b.Permute(x, axes...)
}

// Slice takes count positions at a cut.
func (b *Builder) Slice(x *Node, cut Cut, count int) *Node {
	return b.Op(Slice, Resized(x.Shape, cut.Axis, count), Attrs{Cuts: []Cut{cut}}, x)
}

// Range takes count consecutive positions of an axis.
func (b *Builder) Range(x *Node, axis, start, count int) *Node {
	return b.Slice(x, Cut{Axis: axis, Start: start, Step: 1}, count)
}

// Concat joins values along an axis.
func (b *Builder) Concat(axis int, parts ...*Node) *Node {
	cuts := make([]Cut, len(parts))
	size := 0
	for i, part := range parts {
		cuts[i] = Cut{Axis: axis, Start: size, Step: 1}
		size += part.Shape[axis]
	}
	return b.Op(Overlay, Resized(parts[0].Shape, axis, size), Attrs{Cuts: cuts}, parts...)
}

// Reduce takes the Sum or Max over axes, which stay with size 1.
func (b *Builder) Reduce(op Op, x *Node, axes ...int) *Node {
	axes = slices.Compact(slices.Sorted(slices.Values(axes)))
	shape := slices.Clone(x.Shape)
	for _, axis := range axes {
		shape[axis] = 1
	}
	return b.Op(op, shape, Attrs{Axes: axes}, x)
}

// Mean averages over axes, which stay with size 1.
func (b *Builder) Mean(x *Node, axes ...int) *Node {
	sum := b.Reduce(Sum, x, axes...)
	return b.With(prim.Div, sum, float64(x.Count()/sum.Count()))
}

// MatMul multiplies matrices, or batches of them.
func (b *Builder) MatMul(x, y *Node) *Node {
	last := len(x.Shape) - 1
	return b.Op(MatMul, Resized(x.Shape, last, y.Shape[last]), Attrs{}, x, y)
}

// Pick takes one result of a node that has several.
func (b *Builder) Pick(tuple *Node, index int, shape []int) *Node {
	return b.Op(Pick, shape, Attrs{Index: index}, tuple)
}

// AllReduce adds or averages x over ranks.
func (b *Builder) AllReduce(x *Node, exchange Exchange) *Node {
	exchange.Kind = program.AllReduce
	return b.Op(Collective, x.Shape, Attrs{Exchange: &exchange}, x)
}

// Store writes x to a port.
func (b *Builder) Store(port *Port, x *Node) *Node {
	return b.Op(Store, port.Shape, Attrs{Port: port}, b.Reshape(x, port.Shape...))
}

// Axes returns 0, 1, ... rank-1.
func Axes(rank int) []int {
	axes := make([]int, rank)
	for i := range axes {
		axes[i] = i
	}
	return axes
}

// Permuted returns values[axes[0]], values[axes[1]]...
func Permuted(values, axes []int) []int {
	permuted := make([]int, len(axes))
	for i, axis := range axes {
		permuted[i] = values[axis]
	}
	return permuted
}

// Inverse returns the permutation that undoes axes.
func Inverse(axes []int) []int {
	inverse := make([]int, len(axes))
	for i, axis := range axes {
		inverse[axis] = i
	}
	return inverse
}

// Resized returns a copy of shape with another size on one axis.
func Resized(shape []int, axis, size int) []int {
	shape = slices.Clone(shape)
	shape[axis] = size
	return shape
}

// Around returns shape as three axes: all before axis, axis, and all after.
func Around(shape []int, axis int) []int {
	return []int{prim.Count(shape[:axis]), shape[axis], prim.Count(shape[axis+1:])}
}
