package passes

import (
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// poolFirst moves a max pooling ahead of the ReLU or Clamp and the channel bias before
// it. Neither changes which element of a window is largest, and both then work,
// forward and backward, on the smaller image.
func poolFirst(g *ir.Graph) *ir.Graph {
	users := g.Users()
	return rewriteIf(g, ir.MaxPool, func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if n.Op != ir.MaxPool || n.Args[0].Op != ir.Permute || len(users[n.Args[0].ID]) > 1 {
			return nil
		}
		axes := args[0].Axes
		// old and x are one node, in the graph whose users are known and in the new one.
		var pool func(old, x *ir.Node) *ir.Node
		pool = func(old, x *ir.Node) *ir.Node {
			if len(users[old.ID]) == 1 && old.Op == ir.Clamp {
				return b.Clamp(pool(old.Args[0], x.Args[0]), x.Args[1].Value, x.Args[2].Value)
			}
			if len(users[old.ID]) == 1 && old.Op == ir.Apply && x.Is(old.Fn) {
				if x.Fn == prim.ReLU {
					return b.Apply(prim.ReLU, pool(old.Args[0], x.Args[0]))
				}
				if x.Fn == prim.Add && x.Args[1].Op == ir.Expand {
					if bias := b.Permute(x.Args[1].Args[0], axes...); bias.Shape[1] == 1 && bias.Shape[2] == 1 {
						return b.Apply(prim.Add, pool(old.Args[0], x.Args[0]), bias)
					}
				}
			}
			return b.Like(n, simplestPermute(b, x, axes))
		}
		return pool(n.Args[0].Args[0], args[0].Args[0])
	})
}
