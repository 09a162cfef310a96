package passes

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// expandAttention writes attention as products and a softmax, where the fused
// kernel cannot serve.
func expandAttention(g *ir.Graph, opts Options) (*ir.Graph, error) {
	canFuse, trained := opts.FuseAttention && !autodiff.HasInnerLoss(g), autodiff.Wanted(g)
	return rewriteIf(g, ir.Attention, func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if n.Op != ir.Attention {
			return nil
		}
		trainsMask := slices.ContainsFunc(n.Args[3:], func(mask *ir.Node) bool { return trained[mask.ID] })
		// Partners would each number their own heads from 0, and so drop the same weights.
		sharesDraws := n.Attention.Dropout > 0 && len(opts.Divided) > 0
		if canFuse && !trainsMask && !sharesDraws {
			return nil
		}
		return attentionInParts(b, n, args)
	}), nil
}

func attentionInParts(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
	q, k, v, settings := args[0], args[1], args[2], n.Attention
	// The heads of a group are more rows of one product with its keys.
	byGroup := func(x *ir.Node) *ir.Node {
		return b.Reshape(x, k.Shape[0], k.Shape[1], x.Shape[1]/k.Shape[1]*x.Shape[2], x.Shape[3])
	}
	scores := b.Reshape(b.MatMul(byGroup(q), b.Transpose(k)), ir.Resized(q.Shape, 3, k.Shape[2])...)
	scores = b.With(prim.Mul, scores, settings.Scale)
	if settings.Gated {
		scores = b.Mul(scores, args[3])
	}
	softmax := func(x *ir.Node) *ir.Node { return b.Op(ir.Softmax, x.Shape, ir.Attrs{Axes: []int{3}}, x) }

	var weights *ir.Node
	mask := totalMask(b, n, args)
	switch {
	case mask == nil:
		weights = softmax(scores)
	case settings.Masks == 0 && args[3].IsConst(0):
		weights = softmax(b.Apply(prim.Add, scores, mask))
	default: // a query may see no key: it is shown them all, and its weights are zeroed
		sees := b.With(prim.NotEqual, b.Reduce(ir.Max, mask, 3), math.Inf(-1))
		weights = b.Mul(softmax(b.Apply(prim.Add, scores, b.Where(sees, mask))), sees)
	}
	weights = b.Dropout(weights, settings.Dropout, n.Index)
	return b.Reshape(b.MatMul(byGroup(weights), v), n.Shape...)
}

// totalMask adds up the masks, the causal one included. It is nil if there are none.
func totalMask(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
	masks := slices.Clone(args[3:])
	if n.Attention.Causal {
		queries, keys, last := n.Shape[2], args[1].Shape[2], len(masks)-1
		position := b.Apply(prim.Add, b.Reshape(b.Iota(n.DType, queries), 1, 1, queries, 1), masks[last])
		masks[last] = b.Hide(b.Apply(prim.LessEq, b.Reshape(b.Iota(n.DType, keys), 1, 1, 1, keys), position))
	}
	if n.Attention.Gated {
		masks = masks[1:]
	}
	var total *ir.Node
	for _, mask := range masks {
		mask = under(mask, ir.Expand)
		if total != nil {
			mask = b.Apply(prim.Add, total, mask)
		}
		total = mask
	}
	return total
}
