package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// removeIdentities folds constants, drops operations that change nothing and
// merges views of views.
func removeIdentities(g *ir.Graph) *ir.Graph {
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		switch {
		case n.Op.IsView() && args[0].Op == ir.Const:
			return b.Const(n.DType, args[0].Value, n.Shape...)
		case n.Op == ir.Reshape:
			return b.Reshape(under(args[0], ir.Reshape), n.Shape...)
		case n.Op == ir.Permute:
			return simplestPermute(b, args[0], n.Axes)
		case n.Op == ir.Expand:
			return b.Broadcast(under(args[0], ir.Expand), n.Shape)
		case n.Op == ir.Slice, n.Op == ir.Sum, n.Op == ir.Max, n.Op == ir.Overlay && len(args) == 1:
			// Only a slice of everything has no room to move between steps.
			if slices.Equal(n.Shape, args[0].Shape) {
				return args[0]
			}
		case n.Op == ir.Apply:
			return simplestApply(b, n, args)
		}
		return nil
	})
}

// simplestPermute merges a permutation with the one under it.
func simplestPermute(b *ir.Builder, x *ir.Node, axes []int) *ir.Node {
	if x.Op == ir.Permute {
		x, axes = x.Args[0], ir.Permuted(x.Axes, axes)
	}
	if slices.IsSorted(axes) {
		return x
	}
	return b.Permute(x, axes...)
}

func simplestApply(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
	x, y := args[0], args[len(args)-1]
	switch {
	case x.Op == ir.Const && y.Op == ir.Const:
		return b.Fill(n, n.Fn.Eval(x.Value, y.Value))
	case n.Fn == prim.Neg && x.Is(prim.Neg):
		return x.Args[0]
	case n.Fn == prim.Mul && x.IsConst(1), n.Fn == prim.Add && x.IsConst(0):
		return y
	case (n.Fn == prim.Mul || n.Fn == prim.Div || n.Fn == prim.Pow) && y.IsConst(1),
		(n.Fn == prim.Add || n.Fn == prim.Sub) && y.IsConst(0):
		return x
	case n.Fn == prim.Pow && y.IsConst(2):
		return b.Mul(x, x)
	case n.Fn == prim.Pow && y.IsConst(3):
		return b.Mul(x, x, x)
	case n.Fn == prim.Pow && y.IsConst(0.5):
		return b.Apply(prim.Sqrt, x)
	case n.Fn == prim.Pow && y.IsConst(-0.5):
		return b.Apply(prim.Div, b.Fill(x, 1), b.Apply(prim.Sqrt, x))
	case n.Fn == prim.Pow && y.IsConst(-1):
		return b.Apply(prim.Div, b.Fill(x, 1), x)
	}
	return nil
}
