package passes

import (
	"math"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// decompose writes composites as elementwise operations and reductions, which
// lowering fuses.
func decompose(g *ir.Graph) *ir.Graph {
	if !holds(g, ir.Tap, ir.Detach, ir.Clamp, ir.Normalize, ir.Softmax, ir.LogSoftmax) {
		return g
	}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		switch n.Op {
		case ir.Tap, ir.Detach:
			return args[0]
		case ir.Clamp:
			if args[1].IsConst(0) && args[2].IsConst(math.Inf(1)) {
				return b.Apply(prim.ReLU, args[0])
			}
			return b.Apply(prim.Min, b.Apply(prim.Max, args[0], args[1]), args[2])
		case ir.Normalize:
			return b.Mul(b.Apply(prim.Sub, args[0], args[1]), args[2])
		case ir.Softmax, ir.LogSoftmax:
			shifted := b.Apply(prim.Sub, args[0], b.Reduce(ir.Max, args[0], n.Axes...))
			powers := b.Apply(prim.Exp, shifted)
			total := b.Reduce(ir.Sum, powers, n.Axes...)
			if n.Op == ir.Softmax {
				return b.Apply(prim.Div, powers, total)
			}
			return b.Apply(prim.Sub, shifted, b.Apply(prim.Log, total))
		}
		return nil
	})
}
