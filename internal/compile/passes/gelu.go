package passes

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// recogniseGELU finds x/2·(1 + tanh(√(2/π)·(x + 0.044715·x³))), however its sums
// and products are arranged. It is for float32 alone, whose constants hide the
// digit at which a user cut them short.
func recogniseGELU(g *ir.Graph) *ir.Graph {
	if autodiff.HasInnerLoss(g) || !slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Is(prim.Tanh) }) {
		return g
	}
	// gates holds each GELU's tanh, and the sums and products that have been made of it.
	type gate struct {
		x, tanh *ir.Node
		depth   int
	}
	gates := map[*ir.Node]gate{}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if n.Op != ir.Apply || n.DType != prim.Float32 {
			return nil
		}
		if n.Fn == prim.Tanh {
			if x := geluArgument(args[0]); x != nil {
				tanh := b.Like(n, args...)
				gates[tanh] = gate{x: x, tanh: tanh}
			}
			return nil
		}
		for _, arg := range args {
			if from, ok := gates[arg]; ok && from.depth < polynomialDepth {
				built := b.Like(n, args...)
				if p, ok := expand(built, from.x, from.tanh, polynomialDepth); ok && p == (polynomial{1: {0.5, 0.5}}) {
					return b.Apply(prim.GELU, from.x)
				}
				gates[built] = gate{from.x, from.tanh, from.depth + 1}
			}
		}
		return nil
	})
}

// geluArgument returns the x of which n is the cubic that GELU takes the tanh of.
func geluArgument(n *ir.Node) *ir.Node {
	const rounding = 3e-7 // of two or three float32 constants
	near := func(got, want float64) bool { return math.Abs(got-want) <= rounding*want }
	for x, depth := n, 0; x.Op == ir.Apply && depth < polynomialDepth; depth++ {
		x = x.Args[max(0, slices.IndexFunc(x.Args, func(arg *ir.Node) bool { return arg.Op != ir.Const }))]
		p, ok := expand(n, x, nil, polynomialDepth)
		if ok && p == (polynomial{1: {p[1][0]}, 3: {p[3][0]}}) && near(2*p[1][0], prim.GELULinear) && near(2*p[3][0], prim.GELUCubic) {
			return x
		}
	}
	return nil
}

// polynomial holds the coefficient of xⁱ·tʲ at [i][j].
type polynomial [4][2]float64

// polynomialDepth bounds the nesting of an expression that is expanded.
const polynomialDepth = 6

// expand multiplies n out, if it is a polynomial in x and t of low enough degree.
func expand(n, x, t *ir.Node, depth int) (p polynomial, ok bool) {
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
