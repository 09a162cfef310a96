package passes

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// recogniseGELU finds x·sigmoid(a·x + b·x³), which is x/2·(1 + tanh((a·x + b·x³)/2)),
// however its sums and products are arranged.
func recogniseGELU(g *ir.Graph) *ir.Graph {
	if autodiff.HasInnerLoss(g) || !applies(g, prim.Tanh, prim.Sigmoid) {
		return g
	}
	// gates holds each GELU's tanh or sigmoid, and the sums and products that have been made of it.
	gates := map[*ir.Node]gate{}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if n.Is(prim.Tanh) || n.Is(prim.Sigmoid) {
			if found, ok := gateOf(b.Like(n, args...)); ok {
				gates[found.node] = found
			}
			return nil
		}
		for _, arg := range args {
			from, ok := gates[flat(arg)]
			if !ok || n.Op != ir.Apply || from.depth >= polynomialDepth {
				continue
			}
			built := b.Like(n, args...)
			if p, ok := expand(built, from.x, from.node, polynomialDepth); ok && p == from.whole {
				return from.gelu(b, n.Shape)
			}
			from.depth++
			gates[built] = from
		}
		return nil
	})
}

// gate is the tanh or sigmoid of a cubic in x.
type gate struct {
	node, x *ir.Node
	// linear and cubic are the coefficients that a sigmoid would take.
	linear, cubic float64
	// whole is GELU as a polynomial in x and the node.
	whole polynomial
	depth int
}

func gateOf(n *ir.Node) (gate, bool) {
	scale, whole := 1.0, polynomial{1: {0, 1}}
	if n.Fn == prim.Tanh {
		scale, whole = 2, polynomial{1: {0.5, 0.5}}
	}
	for x, depth := flat(n.Args[0]), 0; x.Op == ir.Apply && depth < polynomialDepth; depth++ {
		x = flat(x.Args[max(0, slices.IndexFunc(x.Args, func(arg *ir.Node) bool { return arg.Op != ir.Const }))])
		p, ok := expand(n.Args[0], x, nil, polynomialDepth)
		if ok && p == (polynomial{1: {p[1][0]}, 3: {p[3][0]}}) && p[3][0] != 0 {
			return gate{node: n, x: x, linear: scale * p[1][0], cubic: scale * p[3][0], whole: whole}, true
		}
	}
	return gate{}, false
}

// geluRounding is how far float32 constants may be from GELU's own: as far as
// six digits are. The result then moves by less than 2e-7.
const geluRounding = 1e-6

// gelu uses the primitive if the constants are its own, and otherwise keeps the user's.
func (g gate) gelu(b *ir.Builder, shape []int) *ir.Node {
	x := reshaped(b, g.x, shape)
	if x.DType == prim.Float32 && max(math.Abs(g.linear/prim.GELULinear-1), math.Abs(g.cubic/prim.GELUCubic-1)) <= geluRounding {
		return b.Apply(prim.GELU, x)
	}
	return b.Mul(x, b.Apply(prim.Sigmoid, b.Mul(b.With(prim.Add, b.With(prim.Mul, b.Mul(x, x), g.cubic), g.linear), x)))
}

// polynomial holds the coefficient of xⁱ·tʲ at [i][j].
type polynomial [4][2]float64

// polynomialDepth bounds the nesting of an expression that is expanded.
const polynomialDepth = 6

// expand multiplies n out, if it is a polynomial in x and t of low enough degree.
func expand(n, x, t *ir.Node, depth int) (p polynomial, ok bool) {
	n = flat(n)
	switch {
	case n == x:
		return polynomial{1: {1}}, true
	case n == t:
		return polynomial{{0, 1}}, true
	case n.Op == ir.Const:
		return polynomial{{n.Value}}, true
	case depth == 0, !n.Is(prim.Add) && !n.Is(prim.Mul) && (!n.Is(prim.Div) || n.Args[1].Op != ir.Const):
		return p, false
	}
	left, ok := expand(n.Args[0], x, t, depth-1)
	if !ok {
		return p, false
	}
	right, ok := expand(n.Args[1], x, t, depth-1)
	switch {
	case !ok:
		return p, false
	case n.Fn == prim.Add:
		return left.plus(right), true
	case n.Fn == prim.Div:
		right[0][0] = 1 / right[0][0]
	}
	return left.times(right)
}

func (p polynomial) plus(q polynomial) polynomial {
	for i := range p {
		p[i] = [2]float64{p[i][0] + q[i][0], p[i][1] + q[i][1]}
	}
	return p
}

func (p polynomial) times(q polynomial) (product polynomial, ok bool) {
	const terms = len(p) * 2
	for a := range terms {
		for b := range terms {
			i, j, coefficient := a/2+b/2, a%2+b%2, p[a/2][a%2]*q[b/2][b%2]
			if coefficient == 0 {
				continue
			}
			if i >= len(p) || j > 1 {
				return product, false
			}
			product[i][j] += coefficient
		}
	}
	return product, true
}
