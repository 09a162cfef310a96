package passes

import "github.com/lockstep/lockstep/internal/ir"

// deepEnough is the inner dimension from which a product runs at full speed.
const deepEnough = 256

// batchProducts joins the shallow products Σ xᵢᵀ×dyᵢ that make up a shared
// weight's gradient, as in an unrolled recurrent net, into fewer and deeper
// ones. Each product reads and writes the whole gradient, however shallow.
func batchProducts(g *ir.Graph) *ir.Graph {
	users := g.Users()
	isShallow := func(n *ir.Node) bool {
		if n.Op != ir.Accumulate {
			return false
		}
		product := n.Args[0]
		return product.Op == ir.MatMul && len(product.Shape) == 2 && len(users[product.ID]) == 1 &&
			product.Args[1].Shape[0] < deepEnough
	}
	remaining := map[*ir.Port]int{}
	shared := false
	for _, n := range g.Nodes {
		if isShallow(n) {
			remaining[n.Port]++
			shared = shared || remaining[n.Port] > 1
		}
	}
	if !shared {
		return g
	}
	type batch struct {
		left, right []*ir.Node
		depth       int
	}
	open := map[*ir.Port]batch{}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if !isShallow(n) {
			return nil
		}
		held, product := open[n.Port], args[0]
		held.left = append(held.left, simplestPermute(b, product.Args[0], []int{1, 0}))
		held.right = append(held.right, product.Args[1])
		held.depth += product.Args[1].Shape[0]
		remaining[n.Port]--
		if remaining[n.Port] > 0 && held.depth < deepEnough {
			open[n.Port] = held
			return product // no effect is built, so the product is dropped
		}
		delete(open, n.Port)
		if len(held.left) == 1 {
			return nil
		}
		return b.Like(n, b.MatMul(b.Transpose(b.Concat(0, held.left...)), b.Concat(0, held.right...)))
	})
}
