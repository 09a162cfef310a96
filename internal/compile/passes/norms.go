package passes

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// recogniseNorms finds products that hold the factors of a layer norm,
// (x - mean x) and (variance x + ε)^-½, or of an RMS norm, x and (mean x² + ε)^-½.
func recogniseNorms(g *ir.Graph) *ir.Graph {
	if !applies(g, prim.Sqrt) {
		return g
	}
	trained := autodiff.Wanted(g)
	return recognise(g, func(m *matcher, n *ir.Node) *ir.Node {
		if !n.Is(prim.Mul) && !n.Is(prim.Div) {
			return nil
		}
		for _, f := range m.productOf(n, nil).factors {
			spread, padded, coefficient := m.statistic(f, -0.5)
			if spread == nil {
				continue
			}
			v, ok := varianceOf(padded, runsOf(spread), trained)
			if !ok {
				continue
			}
			whole := m.productOf(n, v.x)
			i, j, scale := slices.Index(whole.factors, f), -1, 0.0
			for index, candidate := range whole.factors {
				if numerator := v.numerator(candidate, runsOf(spread)); numerator != 0 {
					j, scale = index, numerator
				}
			}
			if i >= 0 && j >= 0 {
				return m.times(m.normalized(v, spread, n.Shape), whole.without(i, j).scaled(coefficient*scale/math.Sqrt(v.scale)), n)
			}
		}
		return nil
	})
}

// variance is scale·mean(x²) + Σ epsilon, where x is centred first if centred is set.
type variance struct {
	x       *ir.Node
	centred bool
	scale   float64
	epsilon []term
}

// varianceOf reads n as a variance over the given runs.
func varianceOf(n *ir.Node, over runs, trained []bool) (v variance, ok bool) {
	var moments []term
	for _, t := range termOf(n).terms(formDepth) {
		source := under(t.node, ir.Reshape, ir.Expand)
		if source.Op == ir.Const || source.Count() == 1 && n.Count() > 1 && !trained[source.ID] {
			v.epsilon = append(v.epsilon, t)
		} else {
			moments = append(moments, t)
		}
	}
	if len(moments) == 1 {
		moments = withoutFloor(moments[0]).terms(1)
	}
	if len(moments) == 2 && moments[0].node.Op != ir.Sum {
		slices.Reverse(moments)
	}
	if len(moments) == 0 || len(moments) > 2 {
		return v, false
	}
	x := squareOf(meanOf(moments[0], over))
	if x.node == nil || x.coefficient <= 0 {
		return v, false
	}
	v.x, v.scale = x.node, x.coefficient
	if len(moments) == 2 { // mean(x²) - mean(x)²
		root := squareOf(moments[1])
		mean := meanOf(term{1, root.node}, over)
		v.centred = true
		return v, mean.node == v.x && near(-root.coefficient*mean.coefficient*mean.coefficient, v.scale, n.DType)
	}
	if inner := centredOf(v.x, over); inner.node != nil {
		v.x, v.centred, v.scale = inner.node, true, v.scale*inner.coefficient*inner.coefficient
	}
	return v, true
}

// withoutFloor drops a max(·, 0), which guards a variance against rounding alone.
func withoutFloor(t term) term {
	switch args := t.node.Args; {
	case t.node.Is(prim.ReLU), t.node.Is(prim.Max) && args[1].IsConst(0):
		return termOf(args[0]).scaled(t.coefficient)
	case t.node.Is(prim.Max) && args[0].IsConst(0):
		return termOf(args[1]).scaled(t.coefficient)
	}
	return t
}

// numerator returns c if f is c times what v is the mean square of, and otherwise 0.
func (v variance) numerator(f factor, over runs) float64 {
	t := term{1, f.node}
	if v.centred {
		t = centredOf(f.node, over)
	}
	if t.node != v.x || f.power != 1 {
		return 0
	}
	return t.coefficient
}

// The next three return c·x if their argument is c·mean(x), c·x² or
// c·(x - mean x), and otherwise no node.

func meanOf(t term, over runs) term {
	if t.node == nil || t.node.Op != ir.Sum || !slices.Equal(runsOf(t.node), over) {
		return term{}
	}
	return termOf(t.node.Args[0]).scaled(t.coefficient * float64(t.node.Args[0].Count()/t.node.Count()))
}

func squareOf(t term) term {
	if t.node == nil || !t.node.Is(prim.Mul) {
		return term{}
	}
	left, right := termOf(t.node.Args[0]), termOf(t.node.Args[1])
	if left.node != right.node {
		return term{}
	}
	return left.scaled(t.coefficient * right.coefficient)
}

func centredOf(n *ir.Node, over runs) term {
	x, spread, ok := term{1, n}.halves()
	if !ok {
		return term{}
	}
	if x.node.Op == ir.Expand {
		x, spread = spread, x
	}
	if spread.node.Op != ir.Expand || !slices.Equal(runsOf(spread.node), over) {
		return term{}
	}
	mean := meanOf(termOf(spread.node.Args[0]).scaled(spread.coefficient), over)
	if mean.node != x.node || !near(-mean.coefficient, x.coefficient, n.DType) {
		return term{}
	}
	return x
}

// normalized builds the norm whose variance is v/v.scale, in the shape
// that its user wants if it can: lowering does not fuse across a reshape.
func (m *matcher) normalized(v variance, spread *ir.Node, shape []int) *ir.Node {
	axes, ok := runsOf(spread).axesIn(shape)
	if !ok {
		shape, axes = spread.Shape, spreadAxes(spread)
	}
	small, scale := slices.Clone(shape), v.scale
	for _, axis := range axes {
		small[axis] = 1
	}
	if near(scale, 1, spread.DType) {
		scale = 1
	}
	epsilon := m.Const(spread.DType, 0, small...)
	for _, t := range v.epsilon {
		epsilon = m.Apply(prim.Add, epsilon, m.With(prim.Mul, m.as(t.node, small), t.coefficient/scale))
	}
	return m.Norm(m.as(v.x, shape), epsilon, v.centred, axes...)
}
