package ir

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
)

// Verify checks the order of the nodes and the types and shapes of each.
func (g *Graph) Verify() error {
	for id, n := range g.Nodes {
		if n.ID != id {
			return fmt.Errorf("node %d has ID %d", id, n.ID)
		}
		for _, arg := range n.Args {
			if arg.ID >= id || g.Nodes[arg.ID] != arg {
				return fmt.Errorf("%v: an argument does not come before it in this graph", n)
			}
		}
		if err := n.Verify(); err != nil {
			return fmt.Errorf("%v: %w", n, err)
		}
	}
	return nil
}

// Verify checks the node against its arguments.
func (n *Node) Verify() error {
	if slices.ContainsFunc(n.Shape, func(size int) bool { return size < 1 }) {
		return fmt.Errorf("the shape %v is empty", n.Shape)
	}
	if len(n.Args) == 0 || n.Op == Host {
		return nil
	}
	for i, arg := range n.Args {
		want := n.DType
		if n.Op == Convert || i == 1 && (n.Op == Gather || n.Op == ScatterAdd) {
			want = prim.Int64
		}
		if arg.DType != want {
			return fmt.Errorf("operand %d is %v, not %v", i, arg.DType, want)
		}
	}
	rank := len(n.Args[0].Shape)
	if slices.ContainsFunc(n.Axes, func(axis int) bool { return axis < 0 || axis >= rank }) {
		return fmt.Errorf("the axes %v do not fit the shape %v", n.Axes, n.Args[0].Shape)
	}
	if n.Op == Apply && len(n.Args) != n.Fn.Arity() {
		return errors.New("wrong number of operands")
	}
	if !n.shapesFit() {
		var shapes [][]int
		for _, arg := range n.Args {
			shapes = append(shapes, arg.Shape)
		}
		return fmt.Errorf("%v of the shapes %v cannot have the shape %v", n.Op, shapes, n.Shape)
	}
	return nil
}

func (n *Node) shapesFit() bool {
	x := n.Args[0].Shape
	switch n.Op {
	case Apply, Convert, Clamp, Detach, Loss, Softmax, LogSoftmax, Tap, GradOf, Store, Accumulate:
		return !slices.ContainsFunc(n.Args, func(arg *Node) bool { return !slices.Equal(arg.Shape, n.Shape) })
	case Reshape:
		return prim.Count(x) == n.Count()
	case Permute:
		return slices.Equal(slices.Sorted(slices.Values(n.Axes)), Axes(len(x))) && slices.Equal(Permuted(x, n.Axes), n.Shape)
	case Expand:
		return expands(x, n.Shape)
	case Sum, Max:
		return expands(n.Shape, x)
	case Normalize:
		return slices.Equal(x, n.Shape) && expands(n.Args[1].Shape, x) && expands(n.Args[2].Shape, x)
	case Write:
		return n.Cuts[0].fits(x, n.Shape)
	case Attention:
		return n.attentionFits()
	case Depthwise:
		return len(x) == 4 && slices.Equal(n.Args[1].Shape, []int{x[3], 1, n.Window.Size[0], n.Window.Size[1]})
	case Slice:
		return n.Cuts[0].fits(n.Shape, x)
	case Overlay:
		return slices.EqualFunc(n.Cuts, n.Args, func(cut Cut, arg *Node) bool { return cut.fits(arg.Shape, n.Shape) })
	case MatMul:
		y, last := n.Args[1].Shape, len(x)-1
		return last > 0 && len(y) == len(x) && slices.Equal(x[:last-1], y[:last-1]) && x[last] == y[last-1] &&
			slices.Equal(n.Shape, Resized(x, last, y[last]))
	case Gather:
		return slices.Equal(n.Shape, Resized(x, n.Axes[0], n.Args[1].Count()))
	case ScatterAdd:
		return slices.Equal(x, Resized(n.Shape, n.Axes[0], n.Args[1].Count()))
	case Conv:
		filter := n.Args[1].Shape
		return len(x) == 4 && slices.Equal(filter, []int{n.Shape[3], x[3], n.Window.Size[0], n.Window.Size[1]})
	case MaxPool, AvgPool:
		return len(x) == 4 && x[0] == n.Shape[0] && x[3] == n.Shape[3]
	}
	return true
}

func (n *Node) attentionFits() bool {
	q, k, v := n.Args[0].Shape, n.Args[1].Shape, n.Args[2].Shape
	if len(q) != 4 || len(k) != 4 || len(v) != 4 {
		return false
	}
	misfit := func(mask *Node) bool { return !slices.Equal(mask.Shape, Resized(q, 3, k[2])) }
	return q[0] == k[0] && q[1]%k[1] == 0 && q[3] == k[3] && slices.Equal(k[:3], v[:3]) &&
		slices.Equal(n.Shape, Resized(q, 3, v[3])) && !slices.ContainsFunc(n.Args[3:3+n.Attention.Masks], misfit)
}

func expands(small, large []int) bool {
	return slices.EqualFunc(small, large, func(s, l int) bool { return s == 1 || s == l })
}

func (c Cut) fits(part, whole []int) bool {
	return len(part) == len(whole) && c.Axis >= 0 && c.Axis < len(whole) && c.Start >= 0 && c.Step > 0 &&
		c.Start+(part[c.Axis]-1)*c.Step < whole[c.Axis] && slices.Equal(Resized(part, c.Axis, whole[c.Axis]), whole)
}
