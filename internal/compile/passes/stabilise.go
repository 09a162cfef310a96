package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// stableForms keep their values and slopes where the plain forms overflow or cancel.
var stableForms = ruleSet{
	{div(num(1), add(num(1), exp(varX))), sigmoid(neg(varX))},
	{div(exp(varX), add(num(1), exp(varX))), sigmoid(varX)},
	{sub(num(1), sigmoid(varX)), sigmoid(neg(varX))},
	{sub(exp(varX), num(1)), expm1(varX)},
	{add(exp(varX), num(-1)), expm1(varX)},
	{log(exp(varX)), varX},
	{log(add(num(1), varX)), log1p(varX)},
	{log(sub(num(1), varX)), log1p(neg(varX))},
	{log(sigmoid(varX)), neg(softplus(neg(varX)))},
	{log1p(neg(sigmoid(varX))), neg(softplus(varX))},
	{log1p(exp(varX)), softplus(varX)},
	{neg(neg(varX)), varX},
}

// stabilise puts logarithms and exponentials in their stable forms. Other users
// of a softmax or a sigmoid still get its own value.
func stabilise(g *ir.Graph) *ir.Graph {
	if !applies(g, prim.Log, prim.Log1p, prim.Exp, prim.Sigmoid) {
		return g
	}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if stable := stableForms.apply(b, n, args); stable != nil || !n.Is(prim.Log) {
			return stable
		}
		if picked := logOfPicked(b, args[0]); picked != nil {
			return picked
		}
		if product := flat(args[0]); product.Is(prim.Mul) {
			return logOfProduct(b, product, n.Shape)
		}
		return logSumExp(b, args[0])
	})
}

// logOfPicked takes the logarithm of a softmax or sigmoid before views or a
// Gather pick from it. It returns nil if n is anything else.
func logOfPicked(b *ir.Builder, n *ir.Node) *ir.Node {
	switch {
	case n.Op == ir.Softmax:
		return b.Op(ir.LogSoftmax, n.Shape, n.Attrs, n.Args...)
	case n.Is(prim.Sigmoid):
		return stableForms.build(b, log(varX), n, n)
	case n.Op.IsView(), n.Op == ir.Gather:
		if source := logOfPicked(b, n.Args[0]); source != nil {
			return b.Like(n, append([]*ir.Node{source}, n.Args[1:]...)...)
		}
	}
	return nil
}

// logOfProduct is the sum of the logarithms of n's factors, if one of those is stable.
func logOfProduct(b *ir.Builder, n *ir.Node, shape []int) *ir.Node {
	x, y := logOfPicked(b, n.Args[0]), logOfPicked(b, n.Args[1])
	if x == nil && y == nil {
		return nil
	}
	return b.Reshape(b.Apply(prim.Add, cmp.Or(x, b.Apply(prim.Log, n.Args[0])), cmp.Or(y, b.Apply(prim.Log, n.Args[1]))), shape...)
}

// logSumExp shifts the exponents in the logarithm of n by their maximum, if n
// is a sum of exponentials and the user has not done so.
func logSumExp(b *ir.Builder, n *ir.Node) *ir.Node {
	sum := flat(n)
	if sum.Op != ir.Sum || !flat(sum.Args[0]).Is(prim.Exp) {
		return nil
	}
	x := flat(sum.Args[0]).Args[0]
	if unshifted(x, runsOf(sum)) != x {
		return nil
	}
	x = reshaped(b, x, sum.Args[0].Shape)
	// An infinite shift would turn an infinite result into NaN.
	largest := math.MaxFloat64
	if x.DType == prim.Float32 {
		largest = math.MaxFloat32
	}
	shift := b.Detach(b.Clamp(b.Reduce(ir.Max, x, sum.Axes...), -largest, largest))
	total := b.Reduce(ir.Sum, b.Apply(prim.Exp, b.Apply(prim.Sub, x, shift)), sum.Axes...)
	return b.Reshape(b.Apply(prim.Add, b.Apply(prim.Log, total), shift), n.Shape...)
}

// unshifted returns x if n is x less its maximum over the given runs, and otherwise n.
func unshifted(n *ir.Node, over runs) *ir.Node {
	difference := flat(n)
	if !difference.Is(prim.Sub) {
		return n
	}
	x, shift := difference.Args[0], flat(difference.Args[1])
	if shift.Op != ir.Expand || !slices.Equal(runsOf(shift), over) {
		return n
	}
	top := under(shift.Args[0], ir.Reshape, ir.Detach)
	if top.Op != ir.Max || flat(top.Args[0]) != flat(x) || !slices.Equal(runsOf(top), over) {
		return n
	}
	return x
}

// recogniseSoftmax finds exp(x)/Σexp(x), with or without a shift, and exp(logsoftmax(x)).
func recogniseSoftmax(g *ir.Graph) *ir.Graph {
	if !applies(g, prim.Exp) {
		return g
	}
	return recognise(g, func(m *matcher, n *ir.Node) *ir.Node {
		if n.Is(prim.Exp) && flat(n.Args[0]).Op == ir.LogSoftmax {
			of := flat(n.Args[0])
			return m.Reshape(m.Op(ir.Softmax, of.Shape, of.Attrs, m.rebuilt(of.Args[0])), n.Shape...)
		}
		if !n.Is(prim.Mul) && !n.Is(prim.Div) {
			return nil
		}
		whole := m.productOf(n, nil)
		for i, f := range whole.factors {
			spread, sum, coefficient := m.statistic(f, -1)
			if sum == nil || sum.Op != ir.Sum || !slices.Equal(runsOf(sum), runsOf(spread)) || len(spreadAxes(spread)) != 1 {
				continue
			}
			powers := flat(sum.Args[0])
			j := slices.Index(whole.factors, factor{powers, 1})
			if !powers.Is(prim.Exp) || j < 0 {
				continue
			}
			x := m.as(unshifted(powers.Args[0], runsOf(sum)), spread.Shape)
			return m.times(m.Op(ir.Softmax, x.Shape, ir.Attrs{Axes: spreadAxes(spread)}, x), whole.without(i, j).scaled(coefficient), n)
		}
		return nil
	})
}
