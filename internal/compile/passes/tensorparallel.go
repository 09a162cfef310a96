package passes

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Division is one partner's part of a matrix: rows for Axis 0, columns for 1.
type Division struct {
	Part *ir.Port
	Axis int
}

// divideTensors rewrites the graph for one of several partners. A product with
// a column-parallel weight is divided by columns; one with a row-parallel weight
// is reduce-scattered by rows. Values stay divided through whatever treats the
// parts alike, and are gathered for anything else.
//
// Each partner then differentiates its own copy of the loss, so the partners'
// gradients of a whole value add up to Partners times the true one.
func divideTensors(g *ir.Graph, opts Options) (*ir.Graph, error) {
	if len(opts.Divided) == 0 {
		return g, nil
	}
	d := &divider{Options: opts, rebuilt: make([]*ir.Node, len(g.Nodes)), splits: make([]split, len(g.Nodes))}
	var failure error
	g = g.Rewrite(func(b *ir.Builder, n *ir.Node, _ []*ir.Node) *ir.Node {
		d.Builder = b
		err := d.check(n)
		failure = cmp.Or(failure, err)
		if failure != nil {
			return b.Const(n.DType, 0, n.Shape...)
		}
		d.rebuilt[n.ID], d.splits[n.ID] = d.divide(n)
		return d.rebuilt[n.ID]
	})
	return g, failure
}

// split says how a value is divided: its axis is runs × partners × the rest,
// and a partner holds its own index of the middle factor. runs is 0 for a whole value.
type split struct{ axis, runs int }

type divider struct {
	*ir.Builder
	Options
	rebuilt []*ir.Node
	splits  []split
}

// division says how n is divided, if it is a tensor-parallel weight or its transpose.
func (d *divider) division(n *ir.Node) (Division, bool) {
	if n.Op == ir.Permute {
		division, ok := d.division(n.Args[0])
		return Division{division.Part, 1 - division.Axis}, ok
	}
	division, ok := d.Divided[n.Port]
	return division, ok && n.Op == ir.Input
}

func (d *divider) check(n *ir.Node) error {
	if n.Op == ir.Tap {
		return errors.New("gradient nodes cannot be read under tensor parallelism")
	}
	for i, arg := range n.Args {
		division, divided := d.division(arg)
		switch {
		case !divided, n.Op == ir.Permute:
		case n.Op != ir.MatMul || i != 1:
			return fmt.Errorf("the tensor-parallel weight %q is used by a %v; it can only be the right operand of Mul, or the weight of nn.Linear",
				division.Part.Buffer.Name, n.Op)
		case division.Axis == 0 && n.Shape[0]%d.Partners != 0:
			return fmt.Errorf("the product with the row-parallel weight %q has %d rows, which %d ranks cannot divide",
				division.Part.Buffer.Name, n.Shape[0], d.Partners)
		}
	}
	return nil
}

func (d *divider) divide(n *ir.Node) (*ir.Node, split) {
	if division, divided := d.division(n); divided && n.Op == ir.Input {
		return d.Input(division.Part), split{division.Axis, 1}
	}
	first := slices.IndexFunc(n.Args, func(arg *ir.Node) bool { return d.splits[arg.ID].runs > 0 })
	if first >= 0 {
		if local, s := d.keepDivided(n, d.splits[n.Args[first].ID]); local != nil {
			return local, s
		}
	}
	args := make([]*ir.Node, len(n.Args))
	for i, arg := range n.Args {
		args[i] = d.whole(arg)
	}
	return d.Like(n, args...), split{}
}

// keepDivided computes this partner's part of n, if the op allows it. s is the
// split of the first divided argument.
func (d *divider) keepDivided(n *ir.Node, s split) (*ir.Node, split) {
	x := n.Args[0]
	switch n.Op {
	case ir.Apply, ir.Expand, ir.Clamp, ir.Detach:
		return d.inParts(n, s, s)
	case ir.Permute:
		return d.inParts(n, s, split{slices.Index(n.Axes, s.axis), s.runs})
	case ir.Reshape:
		if to, ok := d.locate(n.Shape, prim.Count(x.Shape[:s.axis])*s.runs); ok {
			return d.inParts(n, s, to)
		}
	case ir.Slice:
		if n.Cuts[0].Axis != s.axis {
			return d.inParts(n, s, s)
		}
	case ir.Sum, ir.Max, ir.Softmax, ir.LogSoftmax, ir.Normalize:
		if !slices.Contains(n.Axes, s.axis) && n.Exchange == nil {
			return d.inParts(n, s, s)
		}
		if n.Op == ir.Sum {
			return d.AllReduce(d.Like(n, d.rebuilt[x.ID]), ir.Exchange{Scope: program.Partners}), split{}
		}
	case ir.Attention:
		if s.axis < 2 && n.Args[1].Shape[s.axis]%(s.runs*d.Partners) == 0 {
			return d.inParts(n, s, s)
		}
	case ir.MatMul:
		return d.product(n, s)
	}
	return nil, split{}
}

func (d *divider) product(n *ir.Node, s split) (*ir.Node, split) {
	x, y, rows := n.Args[0], n.Args[1], len(n.Shape)-2
	division, divided := d.division(y)
	switch {
	case divided && division.Axis == 1:
		return d.MatMul(d.whole(x), d.rebuilt[y.ID]), split{1, 1}
	case divided:
		partial := d.MatMul(d.part(x, split{1, 1}), d.rebuilt[y.ID])
		return d.exchange(program.ReduceScatter, partial, partial.Shape[0]/d.Partners), split{0, 1}
	case s.axis < rows:
		return d.inParts(n, s, s)
	case d.splits[x.ID].runs > 0 && s.axis == rows:
		return d.MatMul(d.rebuilt[x.ID], d.whole(y)), s
	}
	return nil, split{}
}

// inParts applies n to this partner's part of each argument.
func (d *divider) inParts(n *ir.Node, from, to split) (*ir.Node, split) {
	args := make([]*ir.Node, len(n.Args))
	for i, arg := range n.Args {
		if len(arg.Shape) == 0 {
			args[i] = d.whole(arg)
		} else {
			args[i] = d.part(arg, from)
		}
	}
	return d.Op(n.Op, d.partShape(n.Shape, to), n.Attrs, args...), to
}

// locate finds, in a shape, the split that has outer elements' worth of axes before it.
func (d *divider) locate(shape []int, outer int) (split, bool) {
	for axis, size := range shape {
		if size%(outer*d.Partners) == 0 {
			return split{axis, outer}, true
		}
		if outer%size != 0 {
			break
		}
		outer /= size
	}
	return split{}, false
}

func (d *divider) partShape(shape []int, s split) []int {
	return ir.Resized(shape, s.axis, shape[s.axis]/d.Partners)
}

func (d *divider) exchange(kind program.CollectiveKind, x *ir.Node, rows int) *ir.Node {
	attrs := ir.Attrs{Exchange: &ir.Exchange{Kind: kind, Scope: program.Partners}, Index: d.Partner}
	return d.Op(ir.Collective, ir.Resized(x.Shape, 0, rows), attrs, x)
}

// whole returns all of n, gathering it if it is divided.
func (d *divider) whole(n *ir.Node) *ir.Node {
	x, s := d.rebuilt[n.ID], d.splits[n.ID]
	switch s {
	case split{}:
		return x
	case split{0, 1}:
		return d.exchange(program.AllGather, x, n.Shape[0])
	}
	outer := prim.Count(n.Shape[:s.axis]) * s.runs
	gathered := d.exchange(program.AllGather, d.Reshape(x, 1, outer, x.Count()/outer), d.Partners)
	return d.Reshape(d.Permute(gathered, 1, 0, 2), n.Shape...)
}

// part returns this partner's part of n.
func (d *divider) part(n *ir.Node, s split) *ir.Node {
	shape := d.partShape(n.Shape, s)
	switch {
	case d.splits[n.ID] == s:
		return d.rebuilt[n.ID]
	case n.Op == ir.Const:
		return d.Const(n.DType, n.Value, shape...)
	case n.Op == ir.Expand && n.Args[0].Shape[s.axis] == 1:
		return d.Broadcast(d.whole(n.Args[0]), shape)
	case n.Op == ir.Expand:
		return d.Broadcast(d.part(n.Args[0], s), shape)
	}
	size := shape[s.axis] / s.runs
	factors := slices.Replace(slices.Clone(n.Shape), s.axis, s.axis+1, s.runs, d.Partners*size)
	return d.Reshape(d.Range(d.Reshape(d.whole(n), factors...), s.axis+1, d.Partner*size, size), shape...)
}
