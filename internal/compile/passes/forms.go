package passes

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Recognisers match normal forms, in which the many spellings of one value look alike:
//
//   - Reshapes do not exist. Elements are named by their row-major index.
//   - A product is a coefficient and a list of factors with powers, so that
//     g·x/√v, x·(1/√v)·g and (x·g)·v^-0.5 are all 1 · g¹ x¹ v^-0.5.
//   - A sum is a list of terms with coefficients.
//   - A reduction or a broadcast is its runs, whatever axes spell them.
//
// The forms are read off the graph, which changes only where a match succeeds.

// matcher looks for patterns in an old graph, and builds in the new one.
type matcher struct {
	*ir.Builder
	users   [][]*ir.Node
	built   []*ir.Node
	matched []bool
}

// recognise replaces the nodes for which match returns another.
func recognise(g *ir.Graph, match func(m *matcher, old *ir.Node) *ir.Node) *ir.Graph {
	m := &matcher{users: g.Users(), built: make([]*ir.Node, len(g.Nodes)), matched: make([]bool, len(g.Nodes))}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		m.Builder = b
		m.built[n.ID] = match(m, n)
		m.matched[n.ID] = m.built[n.ID] != nil
		if !m.matched[n.ID] {
			m.built[n.ID] = b.Like(n, args...)
		}
		return m.built[n.ID]
	})
}

func (m *matcher) rebuilt(old *ir.Node) *ir.Node { return m.built[old.ID] }

// as returns the new form of an old node in a shape.
func (m *matcher) as(old *ir.Node, shape []int) *ir.Node {
	return reshaped(m.Builder, m.rebuilt(old), shape)
}

// term is a multiple of a node.
type term struct {
	coefficient float64
	node        *ir.Node
}

// termOf takes all constant factors off n.
func termOf(n *ir.Node) term {
	t := term{1, flat(n)}
	for {
		switch args := t.node.Args; {
		case t.node.Is(prim.Neg):
			t = term{-t.coefficient, flat(args[0])}
		case t.node.Is(prim.Mul) && isFactor(args[0]):
			t = term{t.coefficient * args[0].Value, flat(args[1])}
		case t.node.Is(prim.Mul) && isFactor(args[1]):
			t = term{t.coefficient * args[1].Value, flat(args[0])}
		case t.node.Is(prim.Div) && isFactor(args[1]):
			t = term{t.coefficient / args[1].Value, flat(args[0])}
		default:
			return t
		}
	}
}

// isFactor reports whether n is a constant that can be moved about and divided by.
func isFactor(n *ir.Node) bool {
	return n.Op == ir.Const && n.Value != 0 && !math.IsInf(n.Value, 0) && !math.IsNaN(n.Value)
}

func (t term) scaled(by float64) term { return term{t.coefficient * by, t.node} }

// halves returns the two terms that t adds up, if it is a sum or a difference.
func (t term) halves() (left, right term, ok bool) {
	if !t.node.Is(prim.Add) && !t.node.Is(prim.Sub) {
		return left, right, false
	}
	left, right = termOf(t.node.Args[0]).scaled(t.coefficient), termOf(t.node.Args[1]).scaled(t.coefficient)
	if t.node.Fn == prim.Sub {
		right = right.scaled(-1)
	}
	return left, right, true
}

// formDepth bounds how far a form is followed, which keeps matching linear.
const formDepth = 5

// terms returns t as a sum.
func (t term) terms(depth int) []term {
	left, right, ok := t.halves()
	if !ok || depth == 0 {
		return []term{t}
	}
	return append(left.terms(depth-1), right.terms(depth-1)...)
}

type product struct {
	coefficient float64
	factors     []factor
}

type factor struct {
	node  *ir.Node
	power float64
}

// productOf returns n as a product. It does not look into whole, which may be
// nil, or into a match that has other users.
func (m *matcher) productOf(n, whole *ir.Node) product {
	p := product{coefficient: 1}
	var gather func(n *ir.Node, power float64, depth int)
	gather = func(n *ir.Node, power float64, depth int) {
		shared := len(m.users[n.ID]) > 1 || len(m.users[flat(n).ID]) > 1
		n = flat(n)
		open := n != whole && depth > 0 && (!m.matched[n.ID] || !shared)
		// A root is not dealt out to a product, whose factors could be negative.
		splits := open && power == math.Trunc(power)
		switch {
		case splits && isFactor(n):
			p.coefficient *= math.Pow(n.Value, power)
		case splits && n.Is(prim.Mul):
			gather(n.Args[0], power, depth-1)
			gather(n.Args[1], power, depth-1)
		case splits && n.Is(prim.Div):
			gather(n.Args[0], power, depth-1)
			gather(n.Args[1], -power, depth-1)
		case open && n.Is(prim.Sqrt):
			gather(n.Args[0], power/2, depth-1)
		case isFactor(n) && n.Value > 0:
			p.coefficient *= math.Pow(n.Value, power)
		case open && n.Is(prim.Div) && n.Args[0].IsConst(1):
			gather(n.Args[1], -power, depth-1)
		default:
			p.factors = append(p.factors, factor{n, power})
		}
	}
	gather(n, 1, formDepth)
	return p
}

func (p product) scaled(by float64) product { return product{p.coefficient * by, p.factors} }

func (p product) without(indices ...int) product {
	rest := product{coefficient: p.coefficient}
	for i, f := range p.factors {
		if !slices.Contains(indices, i) {
			rest.factors = append(rest.factors, f)
		}
	}
	return rest
}

// statistic reads f as coefficient·spread(of^power), where spread is a broadcast.
// It returns nils if f is anything else.
func (m *matcher) statistic(f factor, power float64) (spread, of *ir.Node, coefficient float64) {
	if f.node.Op != ir.Expand || math.Abs(f.power) != 1 {
		return nil, nil, 0
	}
	inner := m.productOf(f.node.Args[0], nil)
	if len(inner.factors) != 1 || inner.factors[0].power*f.power != power {
		return nil, nil, 0
	}
	return f.node, inner.factors[0].node, math.Pow(inner.coefficient, f.power)
}

// times multiplies x, a new node, by a product of old ones, in the shape of like.
func (m *matcher) times(x *ir.Node, p product, like *ir.Node) *ir.Node {
	x = m.Reshape(x, like.Shape...)
	for _, f := range p.factors {
		fn, value := prim.Mul, m.as(f.node, like.Shape)
		if f.power < 0 {
			fn = prim.Div
		}
		for root := math.Abs(f.power); root < 1; root *= 2 {
			value = m.Apply(prim.Sqrt, value)
		}
		x = m.Apply(fn, x, value)
	}
	if near(p.coefficient, 1, x.DType) {
		return x
	}
	return m.With(prim.Mul, x, p.coefficient)
}

// near reports whether two numbers differ by no more than the rounding of a few constants.
func near(got, want float64, dtype prim.DType) bool {
	tolerance := 0x1p-50
	if dtype == prim.Float32 {
		tolerance = 0x1p-22
	}
	return math.Abs(got-want) <= tolerance*math.Abs(want)
}

// runs describes a reduction or a broadcast by the sizes of the axes that it
// keeps and that it folds, in turn, with neighbours of one kind multiplied
// together. Summing the last axis of [2, 3, 4] or of [6, 1, 4] is {6, 4}.
type runs []int

// runsOf takes a Sum, a Max or an Expand.
func runsOf(n *ir.Node) runs {
	large, small := n.Args[0].Shape, n.Shape
	if n.Op == ir.Expand {
		large, small = small, large
	}
	found := runs{1}
	for axis, size := range large {
		folding := len(found)%2 == 0
		if size > 1 && (small[axis] == 1) != folding {
			found = append(found, 1)
		}
		found[len(found)-1] *= size
	}
	return found
}

// axesIn returns the axes of a shape that the runs fold, if they end where axes do.
func (r runs) axesIn(shape []int) (axes []int, ok bool) {
	axis := 0
	for i, run := range r {
		size := 1
		for ; size < run; axis++ {
			size *= shape[axis]
			if i%2 == 1 {
				axes = append(axes, axis)
			}
		}
		if size != run {
			return nil, false
		}
	}
	return axes, true
}

// spreadAxes returns the axes along which an Expand repeats.
func spreadAxes(n *ir.Node) []int {
	return slices.DeleteFunc(ir.Axes(len(n.Shape)), func(axis int) bool { return n.Shape[axis] == n.Args[0].Shape[axis] })
}
