package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
)

// identities are exact, but for the sign of a zero and the rounding of a power.
var identities = ruleSet{
	{neg(neg(varX)), varX},
	{add(varX, num(0)), varX},
	{sub(varX, num(0)), varX},
	{mul(varX, num(1)), varX},
	{div(varX, num(1)), varX},
	{pow(varX, num(1)), varX},
	{pow(varX, num(2)), mul(varX, varX)},
	{pow(varX, num(3)), mul(mul(varX, varX), varX)},
	{pow(varX, num(0.5)), sqrt(varX)},
	{pow(varX, num(-0.5)), div(num(1), sqrt(varX))},
	{pow(varX, num(-1)), div(num(1), varX)},
}

// spellings are other ways to write a primitive. The first is Gorgonia's Rectify.
var spellings = ruleSet{
	{mul(varX, lessEq(num(0), varX)), relu(varX)},
	{mul(varX, num(-1)), neg(varX)},
}

// normalise is removeIdentities for a forward graph, which it also brings
// nearer to the forms that the recognisers match.
func normalise(g *ir.Graph) *ir.Graph {
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if n.Op != ir.Apply {
			return withoutIdentity(b, n, args)
		}
		if args[0].Op != ir.Const || args[len(args)-1].Op != ir.Const {
			if late := broadcastLate(b, n, args); late != nil {
				return late
			}
		}
		if simpler := withoutIdentity(b, n, args); simpler != nil {
			return simpler
		}
		return spellings.apply(b, n, args)
	})
}

// normaliseAgain tidies what the recognisers have built.
func normaliseAgain(g *ir.Graph) *ir.Graph {
	if !holds(g, ir.Attention, ir.Normalize) {
		return g
	}
	return normalise(g)
}

// removeIdentities folds constants, drops operations that change nothing and
// merges views of views.
func removeIdentities(g *ir.Graph) *ir.Graph { return g.Rewrite(withoutIdentity) }

func withoutIdentity(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
	switch {
	case (n.Op.IsView() || n.Op == ir.Detach) && args[0].Op == ir.Const:
		return b.Const(n.DType, args[0].Value, n.Shape...)
	case n.Op == ir.Reshape:
		return b.Reshape(flat(args[0]), n.Shape...)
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
	if x.Op == ir.Const && y.Op == ir.Const {
		return b.Fill(n, n.Fn.Eval(x.Value, y.Value))
	}
	return identities.apply(b, n, args)
}
