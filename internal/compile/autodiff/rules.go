package autodiff

import (
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

var adjoints = map[program.CollectiveKind]program.CollectiveKind{
	program.AllReduce: program.AllReduce, program.AllGather: program.ReduceScatter, program.ReduceScatter: program.AllGather,
}

// propagate sends the gradient dy of n on to n's arguments.
func (d *differentiator) propagate(n, dy *ir.Node) error {
	if n.Op == ir.Input { // only its slices' gradients wait until here
		d.Op(ir.Accumulate, n.Shape, ir.Attrs{Port: n.Port}, dy)
		return nil
	}
	x := n.Args[0]
	toX := func(build func() *ir.Node) { d.send(x, build) }
	switch n.Op {
	case ir.Apply:
		if n.Fn == prim.ReLUGrad {
			d.send(n.Args[1], func() *ir.Node { return d.Apply(prim.ReLUGrad, x, dy) })
			break
		}
		for i, arg := range n.Args {
			d.send(arg, func() *ir.Node { return d.slope(n, i, dy) })
		}
	case ir.Reshape, ir.Permute, ir.Expand, ir.Slice:
		d.throughView(n, dy)
	case ir.Tap:
		toX(func() *ir.Node { return dy })
	case ir.Sum:
		toX(func() *ir.Node { return d.Broadcast(dy, x.Shape) })
	case ir.Max: // ties share the gradient equally
		toX(func() *ir.Node {
			hits := d.Apply(prim.Equal, x, n)
			return d.Mul(hits, d.Apply(prim.Div, dy, d.Reduce(ir.Sum, hits, n.Axes...)))
		})
	case ir.Overlay:
		for i, arg := range n.Args {
			d.send(arg, func() *ir.Node { return d.Slice(dy, n.Cuts[i], arg.Shape[n.Cuts[i].Axis]) })
		}
	case ir.MatMul:
		y := n.Args[1]
		d.weightFirst(x, func() *ir.Node { return d.MatMul(dy, d.Transpose(y)) },
			y, func() *ir.Node { return d.MatMul(d.Transpose(x), dy) })
	case ir.Conv, ir.Depthwise:
		filter, family := n.Args[1], ir.ConvFamilyOf(n.Op)
		d.weightFirst(x, func() *ir.Node { return d.Op(family.ImageGrad, x.Shape, n.Attrs, dy, filter) },
			filter, func() *ir.Node { return d.Op(family.FilterGrad, filter.Shape, n.Attrs, x, dy) })
	case ir.Clamp:
		toX(func() *ir.Node {
			inside := d.Apply(prim.Less, n.Args[1], n)
			if !n.Args[2].IsConst(math.Inf(1)) {
				inside = d.Mul(inside, d.Apply(prim.Less, n, n.Args[2]))
			}
			return d.Mul(inside, dy)
		})
	case ir.MaxPool:
		toX(func() *ir.Node { return d.Op(ir.MaxPoolGrad, x.Shape, n.Attrs, x, dy) })
	case ir.AvgPool:
		toX(func() *ir.Node { return d.Op(ir.AvgPoolGrad, x.Shape, n.Attrs, dy) })
	case ir.Gather:
		toX(func() *ir.Node { return d.Op(ir.ScatterAdd, x.Shape, n.Attrs, dy, n.Args[1]) })
	case ir.Softmax:
		toX(func() *ir.Node { return d.Mul(n, d.Apply(prim.Sub, dy, d.Reduce(ir.Sum, d.Mul(dy, n), n.Axes...))) })
	case ir.LogSoftmax:
		toX(func() *ir.Node {
			return d.Apply(prim.Sub, dy, d.Mul(d.Apply(prim.Exp, n), d.Reduce(ir.Sum, dy, n.Axes...)))
		})
	case ir.Normalize:
		toX(func() *ir.Node { return d.normalizeGrad(n, dy) })
	case ir.Collective:
		toX(func() *ir.Node {
			adjoint := *n.Exchange
			adjoint.Kind = adjoints[adjoint.Kind]
			return d.Op(ir.Collective, x.Shape, ir.Attrs{Exchange: &adjoint, Index: n.Index}, dy)
		})
	case ir.Attention:
		d.attentionGrad(n, dy)
	case ir.Host:
		return d.hostGrad(n, dy)
	default:
		return d.propagateTwice(n, dy)
	}
	return nil
}

// propagateTwice handles the ops that are themselves gradients.
func (d *differentiator) propagateTwice(n, dy *ir.Node) error {
	send := func(to int, op ir.Op, args ...*ir.Node) {
		d.send(n.Args[to], func() *ir.Node { return d.Op(op, n.Args[to].Shape, n.Attrs, args...) })
	}
	switch n.Op {
	case ir.ScatterAdd:
		send(0, ir.Gather, dy, n.Args[1])
	case ir.AvgPoolGrad:
		send(0, ir.AvgPool, dy)
	case ir.ConvImageGrad, ir.DepthwiseImageGrad:
		family := ir.ConvFamilyOf(n.Op)
		send(1, family.FilterGrad, dy, n.Args[0])
		send(0, family.Forward, dy, n.Args[1])
	case ir.ConvFilterGrad, ir.DepthwiseFilterGrad:
		family := ir.ConvFamilyOf(n.Op)
		send(0, family.ImageGrad, n.Args[1], dy)
		send(1, family.Forward, n.Args[0], dy)
	default:
		return fmt.Errorf("the loss depends on a gradient through a %v near %s, which cannot be differentiated again", n.Op, n.Label)
	}
	return nil
}

// weightFirst sends a parameter's gradient before the other operand's, so that
// its all-reduce can start while that one is computed.
func (d *differentiator) weightFirst(x *ir.Node, dx func() *ir.Node, y *ir.Node, dy func() *ir.Node) {
	if parameterUnder(x) != nil {
		x, dx, y, dy = y, dy, x, dx
	}
	d.send(y, dy)
	d.send(x, dx)
}

func (d *differentiator) throughView(n, dy *ir.Node) {
	x := n.Args[0]
	if n.Op == ir.Slice {
		s := d.sumOf(x)
		s.parts, s.cuts = append(s.parts, dy), append(s.cuts, n.Cuts[0])
		return
	}
	d.send(x, func() *ir.Node {
		switch n.Op {
		case ir.Reshape:
			return d.Reshape(dy, x.Shape...)
		case ir.Permute:
			return d.Permute(dy, ir.Inverse(n.Axes)...)
		}
		var repeated []int
		for axis, size := range x.Shape {
			if size != n.Shape[axis] {
				repeated = append(repeated, axis)
			}
		}
		return d.Reduce(ir.Sum, dy, repeated...)
	})
}

// normalizeGrad is (dy - mean(dy) - n·mean(dy·n))·scale, where n = (x - mean x)·scale.
// Whatever is constant along the axes is multiplied together first. That includes
// a BatchNorm's gain, and the two sums are then the gradients of its gain and bias.
func (d *differentiator) normalizeGrad(n, dy *ir.Node) *ir.Node {
	x, scale, outer := n.Args[0], n.Args[2], n.Args[2]
	if rest, gain := factorAcross(dy, n.Axes); gain != nil && n.Exchange == nil {
		dy, outer = rest, d.Mul(scale, gain)
	}
	sum, covariance := d.Reduce(ir.Sum, dy, n.Axes...), d.Reduce(ir.Sum, d.Mul(dy, n), n.Axes...)
	count := d.Fill(sum, float64(n.Count()/sum.Count()))
	if n.Exchange != nil {
		rows := sum.Shape[0]
		both := d.AllReduce(d.Concat(0, sum, covariance), ir.Exchange{Scope: program.Replicas})
		sum, covariance, count = d.Range(both, 0, 0, rows), d.Range(both, 0, rows, rows), n.Args[3]
	}
	slope := d.Mul(d.Apply(prim.Div, covariance, count), scale)
	if n.Args[1].IsConst(0) {
		return d.Mul(d.Apply(prim.Sub, dy, d.Mul(x, slope)), outer)
	}
	rest := d.Apply(prim.Sub, dy, d.Mul(d.Apply(prim.Sub, x, n.Args[1]), slope))
	return d.Mul(d.Apply(prim.Sub, rest, d.Apply(prim.Div, sum, count)), outer)
}

// factorAcross splits n into a product whose second factor is constant along
// the axes, and is returned before its broadcast. That is nil if there is none.
func factorAcross(n *ir.Node, axes []int) (rest, factor *ir.Node) {
	if !n.Is(prim.Mul) || n.Args[1].Op != ir.Expand {
		return n, nil
	}
	factor = n.Args[1].Args[0]
	if prim.Count(ir.Permuted(factor.Shape, axes)) > 1 {
		return n, nil
	}
	return n.Args[0], factor
}

// attentionGrad sends nothing to the masks: attention with a trained mask has
// been decomposed by now.
func (d *differentiator) attentionGrad(n, dy *ir.Node) {
	grads := d.Op(ir.AttentionGrad, n.Args[0].Shape, n.Attrs, append(slices.Clone(n.Args), dy)...)
	heads := n.Shape[1]
	for i, arg := range n.Args[:3] {
		d.send(arg, func() *ir.Node {
			byHead, groups := d.Pick(grads, i, ir.Resized(arg.Shape, 1, heads)), arg.Shape[1]
			if groups == heads {
				return byHead
			}
			byGroup := d.Reshape(byHead, slices.Replace(slices.Clone(arg.Shape), 1, 2, groups, heads/groups)...)
			return d.Reshape(d.Reduce(ir.Sum, byGroup, 2), arg.Shape...)
		})
	}
}

func (d *differentiator) hostGrad(n, dy *ir.Node) error {
	wanted := make([]bool, len(n.Args))
	for i, arg := range n.Args {
		wanted[i] = d.wanted[arg] && n.Host.Flows[i]
	}
	grads, err := n.Host.Grad(d.Builder, n, dy, wanted)
	if err != nil {
		return err
	}
	for i, arg := range n.Args {
		if wanted[i] {
			d.send(arg, func() *ir.Node { return grads[i] })
		}
	}
	return nil
}
