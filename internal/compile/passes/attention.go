package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// recogniseAttention finds softmax(scale·q×kᵀ + mask)×v, where the scale and
// the mask are optional, and nothing else uses the weights.
func recogniseAttention(g *ir.Graph, opts Options) (*ir.Graph, error) {
	if !opts.FuseAttention || autodiff.HasInnerLoss(g) {
		return g, nil
	}
	users := g.Users()
	return rewriteIf(g, ir.Softmax, func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		rank := len(n.Shape)
		if n.Op != ir.MatMul || rank > 4 || n.Args[0].Op != ir.Softmax || n.Args[0].Axes[0] != rank-1 ||
			len(users[n.Args[0].ID]) > 1 || args[0].Op != ir.Softmax {
			return nil
		}
		scores, mask := args[0].Args[0], (*ir.Node)(nil)
		if scores.Is(prim.Add) {
			sum := scores
			if scores, mask = sum.Args[0], sum.Args[1]; !isUntrained(mask) {
				scores, mask = mask, scores
			}
			if !isUntrained(mask) {
				return nil
			}
		}
		product, scale := unscaled(scores)
		if product.Op != ir.MatMul {
			return nil
		}
		axes := ir.Axes(rank)
		slices.Reverse(axes[rank-2:])
		operands := []*ir.Node{product.Args[0], simplestPermute(b, product.Args[1], axes), args[1]}
		batch := headAxes(operands[0])
		for i, operand := range operands {
			operands[i] = withBatch(b, operand, batch)
		}
		settings := ir.AttentionOptions{Scale: scale}
		if mask != nil {
			settings.Masks = []*ir.Node{withBatch(b, mask, batch)}
		}
		return b.Reshape(b.Attention(operands[0], operands[1], operands[2], settings), n.Shape...)
	}), nil
}

// isUntrained reports whether n is plainly free of parameters.
func isUntrained(n *ir.Node) bool {
	n = under(n, ir.Reshape, ir.Permute, ir.Expand, ir.Slice)
	return n.Op == ir.Const || n.Op == ir.Input && n.Port.Gradient == nil
}

// unscaled takes a constant factor off n.
func unscaled(n *ir.Node) (*ir.Node, float64) {
	switch {
	case n.Is(prim.Mul) && n.Args[0].Op == ir.Const:
		return n.Args[1], n.Args[0].Value
	case n.Is(prim.Mul) && n.Args[1].Op == ir.Const:
		return n.Args[0], n.Args[1].Value
	case n.Is(prim.Div) && n.Args[1].Op == ir.Const:
		return n.Args[0], 1 / n.Args[1].Value
	}
	return n, 1
}

// headAxes returns two batch axes for q. Where the user merged batch and
// heads, it parts them again, since only then can q be read without a copy.
func headAxes(q *ir.Node) []int {
	rank := len(q.Shape)
	if source := under(q, ir.Reshape).Shape; len(source) == 4 && slices.Equal(source[2:], q.Shape[rank-2:]) {
		return source[:2]
	}
	if rank == 4 {
		return q.Shape[:2]
	}
	return []int{prim.Count(q.Shape[:rank-2]), 1}
}

func withBatch(b *ir.Builder, x *ir.Node, batch []int) *ir.Node {
	return b.Reshape(under(x, ir.Reshape), slices.Concat(batch, x.Shape[len(x.Shape)-2:])...)
}
