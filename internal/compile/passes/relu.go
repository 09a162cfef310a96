package passes

import (
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// recogniseReLU finds Gorgonia's Rectify, x·(0 ≤ x).
func recogniseReLU(g *ir.Graph) *ir.Graph {
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if !n.Is(prim.Mul) {
			return nil
		}
		return either(args, func(x, mask *ir.Node) *ir.Node {
			if mask.Is(prim.LessEq) && mask.Args[0].IsConst(0) && mask.Args[1] == x {
				return b.Apply(prim.ReLU, x)
			}
			return nil
		})
	})
}
