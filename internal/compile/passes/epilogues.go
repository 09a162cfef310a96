package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// fuseEpilogues folds a bias and a ReLU into the product or convolution whose
// only user they are, where they cost no pass over memory.
func fuseEpilogues(g *ir.Graph) *ir.Graph {
	if !slices.ContainsFunc(g.Nodes, mayBeEpilogue) {
		return g
	}
	users := g.Users()
	// product returns the product that argument i of n is or permutes, if n alone uses it.
	product := func(n *ir.Node, args []*ir.Node, i int) (found *ir.Node, axes []int) {
		old, found := n.Args[i], args[i]
		if len(users[old.ID]) > 1 || old.Op == ir.Permute && len(users[old.Args[0].ID]) > 1 {
			return nil, nil
		}
		axes = ir.Axes(len(n.Shape))
		if found.Op == ir.Permute {
			found, axes = found.Args[0], found.Axes
		}
		if found.Op != ir.MatMul && found.Op != ir.Conv || found.ReLU {
			return nil, nil
		}
		return found, axes
	}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if n.Is(prim.ReLU) {
			if found, axes := product(n, args, 0); found != nil {
				attrs := found.Attrs
				attrs.ReLU = true
				return simplestPermute(b, b.Op(found.Op, found.Shape, attrs, found.Args...), axes)
			}
		}
		for i := 0; i < 2 && n.Is(prim.Add); i++ {
			found, axes := product(n, args, i)
			if found == nil || len(found.Args) > 2 || args[1-i].Op != ir.Expand {
				continue
			}
			bias, columns := args[1-i].Args[0], found.Shape[len(axes)-1]
			if bias.Count() == columns && bias.Shape[ir.Inverse(axes)[len(axes)-1]] == columns {
				return simplestPermute(b, b.Like(found, found.Args[0], found.Args[1], b.Reshape(bias, columns)), axes)
			}
		}
		return nil
	})
}

func mayBeEpilogue(n *ir.Node) bool {
	return n.Is(prim.ReLU) || n.Is(prim.Add) && (n.Args[0].Op == ir.Expand || n.Args[1].Op == ir.Expand)
}
