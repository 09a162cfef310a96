package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// recogniseAttention finds dropout(softmax(scale·q×kᵀ·gate + Σ masks))×v, where
// all but the products and the softmax are optional, and nothing else uses the weights.
func recogniseAttention(g *ir.Graph, opts Options) (*ir.Graph, error) {
	if !opts.FuseAttention || autodiff.HasInnerLoss(g) || !holds(g, ir.Softmax) {
		return g, nil
	}
	trained := autodiff.Wanted(g)
	return recognise(g, func(m *matcher, n *ir.Node) *ir.Node {
		if n.Op != ir.MatMul {
			return nil
		}
		w, ok := m.weightsOf(n.Args[0])
		if !ok {
			return nil
		}
		s, ok := scoresOf(termOf(w.softmax.Args[0]), n.Args[0].Shape, trained, 2*formDepth)
		if !ok {
			return nil
		}
		return m.attention(n, w, s)
	}), nil
}

// weights is coefficient·dropout(softmax).
type weights struct {
	softmax     *ir.Node
	coefficient float64
	dropout     float64
	stream      int
}

func (m *matcher) weightsOf(n *ir.Node) (weights, bool) {
	p := m.productOf(n, nil)
	w := weights{coefficient: p.coefficient}
	for _, f := range p.factors {
		switch {
		case f.power != 1:
			return w, false
		case w.softmax == nil && isRowSoftmax(f.node, n.Shape[len(n.Shape)-1]):
			w.softmax = f.node
		case w.dropout == 0 && isDropoutMask(f.node):
			keep := f.node.Args[1].Value
			w.dropout, w.stream, w.coefficient = 1-keep, flat(f.node.Args[0]).Index, w.coefficient*keep
		default:
			return w, false
		}
	}
	for user := w.softmax; user != nil && len(m.users[user.ID]) == 1; user = m.users[user.ID][0] {
		if user == n {
			return w, true
		}
	}
	return w, false
}

func isRowSoftmax(n *ir.Node, length int) bool {
	return n.Op == ir.Softmax && slices.Equal(ir.Around(n.Shape, n.Axes[0])[1:], []int{length, 1})
}

func isDropoutMask(n *ir.Node) bool {
	if !n.Is(prim.Less) {
		return false
	}
	draws, keep := flat(n.Args[0]), n.Args[1]
	return draws.Op == ir.Random && draws.Distribution == prim.Uniform && keep.Op == ir.Const && 0 < keep.Value && keep.Value < 1
}

// scores is a product times some factors, plus masks that have factors of their own.
type scores struct {
	product *ir.Node
	scale   product
	masks   []product
}

// scoresOf searches t for a product of the weights' shape that is only
// multiplied by, and added to, things that are not trained.
func scoresOf(t term, shape []int, trained []bool, depth int) (scores, bool) {
	n := t.node
	if n.Op == ir.MatMul && slices.Equal(n.Shape[len(n.Shape)-2:], shape[len(shape)-2:]) {
		return scores{product: n, scale: product{coefficient: t.coefficient}}, true
	}
	isSum := n.Is(prim.Add) || n.Is(prim.Sub)
	if depth == 0 || !isSum && !n.Is(prim.Mul) && !n.Is(prim.Div) {
		return scores{}, false
	}
	parts := [2]term{termOf(n.Args[0]).scaled(t.coefficient), termOf(n.Args[1]).scaled(t.coefficient)}
	if isSum {
		parts[0], parts[1], _ = t.halves()
	}
	for side, part := range parts {
		other := n.Args[1-side]
		if trained[other.ID] || n.Is(prim.Div) && side == 1 {
			continue
		}
		s, ok := scoresOf(part, shape, trained, depth-1)
		switch {
		case !ok:
			continue
		case isSum:
			s.add(parts[1-side])
		case n.Is(prim.Mul):
			s.multiply(factor{flat(other), 1})
		default:
			s.multiply(factor{flat(other), -1})
		}
		return s, true
	}
	return scores{}, false
}

// add keeps the terms of a mask apart, since each may be far smaller than their sum.
func (s *scores) add(mask term) {
	parts := mask.terms(2)
	if slices.ContainsFunc(parts, func(t term) bool { return t.node.Op != ir.Expand }) {
		parts = []term{mask}
	}
	for _, t := range parts {
		s.masks = append(s.masks, product{t.coefficient, []factor{{t.node, 1}}})
	}
}

func (s *scores) multiply(f factor) {
	s.scale.factors = append(s.scale.factors, f)
	for i := range s.masks {
		s.masks[i].factors = append(s.masks[i].factors, f)
	}
}

// attention builds the fused form of n, the product of the weights and the values.
func (m *matcher) attention(n *ir.Node, w weights, s scores) *ir.Node {
	q, queryScale := m.unscaled(s.product.Args[0])
	k, keyScale := m.unscaled(s.product.Args[1])
	axes := ir.Axes(len(k.Shape))
	slices.Reverse(axes[len(axes)-2:])
	batch := headAxes(q)
	withBatch := func(x *ir.Node) *ir.Node {
		return reshaped(m.Builder, x, slices.Concat(batch, x.Shape[len(x.Shape)-2:]))
	}
	q, k = withBatch(q), withBatch(simplestPermute(m.Builder, k, axes))

	opts := ir.AttentionOptions{Scale: s.scale.coefficient * queryScale * keyScale, Dropout: w.dropout, Stream: w.stream}
	build := func(p product) *ir.Node {
		like := p.factors[0].node
		return withBatch(m.Reshape(m.times(m.Fill(like, 1), p, like), s.product.Shape...))
	}
	gate := product{coefficient: 1}
	for _, f := range s.scale.factors {
		scalar := under(f.node, ir.Reshape, ir.Expand)
		if scalar.Count() > 1 {
			gate.factors = append(gate.factors, f)
		} else {
			q = m.Mul(q, m.With(prim.Pow, m.as(scalar, nil), f.power))
		}
	}
	if len(gate.factors) > 0 {
		opts.Gate = build(gate)
	}
	for _, mask := range s.masks {
		opts.Masks = append(opts.Masks, build(mask))
	}
	return m.times(m.Attention(q, k, withBatch(m.rebuilt(n.Args[1])), opts), product{coefficient: w.coefficient}, n)
}

// unscaled returns the new form of n without the constant factors under its views, and their product.
func (m *matcher) unscaled(n *ir.Node) (*ir.Node, float64) {
	switch t := termOf(n); {
	case t.node != n && n.Op != ir.Reshape:
		x, scale := m.unscaled(t.node)
		return reshaped(m.Builder, x, n.Shape), scale * t.coefficient
	case n.Op == ir.Reshape, n.Op == ir.Permute:
		x, scale := m.unscaled(n.Args[0])
		return m.Like(n, x), scale
	}
	return m.rebuilt(n), 1
}

// headAxes returns two batch axes for q. Where the user merged batch and
// heads, it parts them again, since only then can q be read without a copy.
func headAxes(q *ir.Node) []int {
	rank := len(q.Shape)
	if source := flat(q).Shape; len(source) == 4 && slices.Equal(source[2:], q.Shape[rank-2:]) {
		return source[:2]
	}
	if rank == 4 {
		return q.Shape[:2]
	}
	return []int{prim.Count(q.Shape[:rank-2]), 1}
}
