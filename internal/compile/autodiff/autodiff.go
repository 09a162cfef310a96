// Package autodiff adds the backward pass to an IR graph.
package autodiff

import (
	"errors"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Differentiate replaces the graph's Loss effects with Accumulate effects on
// its parameters, and its GradOf nodes with their values. It works from the
// last node to the first, hence subgraph by subgraph wherever the cuts lie,
// and builds only gradients that lead to a parameter or a Tap.
func Differentiate(g *ir.Graph) (*ir.Graph, error) {
	if HasInnerLoss(g) {
		withInner, err := differentiate(g, ir.Inner)
		if err != nil {
			return nil, err
		}
		g = withInner
	}
	return differentiate(g, ir.Trained)
}

// HasInnerLoss reports whether gradients will themselves be differentiated.
func HasInnerLoss(g *ir.Graph) bool {
	return slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op == ir.Loss && n.Index == ir.Inner })
}

// differentiate deals with the losses of one role.
func differentiate(g *ir.Graph, role int) (*ir.Graph, error) {
	d := &differentiator{
		Builder: ir.NewBuilder(), trains: role == ir.Trained, asked: map[int]bool{},
		wanted: make(map[*ir.Node]bool, len(g.Nodes)), sums: make(map[*ir.Node]*sum, len(g.Nodes)),
	}
	for _, n := range g.Nodes {
		if n.Op == ir.GradOf {
			d.asked[n.Args[0].Index] = true
		}
	}
	rebuilt := make([]*ir.Node, len(g.Nodes))
	var forward, losses, afterwards []*ir.Node
	for _, old := range g.Nodes {
		args := ir.Lookup(rebuilt, old.Args)
		switch {
		case old.Op == ir.GradOf || slices.Contains(args, nil):
			if old.Op == ir.Loss && old.Index == role {
				return nil, errors.New("a loss depends on its own gradient; name the outer loss with ddp.WithLoss, and call gorgonia.Grad on the inner one only")
			}
			afterwards = append(afterwards, old)
		case old.Op == ir.Loss && old.Index == role:
			losses = append(losses, old)
		default:
			d.Origin = old.Origin
			n := d.Like(old, args...)
			if _, seen := d.wanted[n]; !seen {
				d.wanted[n] = d.needsGradient(n)
				forward = append(forward, n)
			}
			rebuilt[old.ID] = n
		}
	}
	for _, loss := range losses {
		d.Origin = backward(loss)
		d.send(rebuilt[loss.Args[0].ID], func() *ir.Node { return rebuilt[loss.Args[1].ID] })
	}
	for _, n := range slices.Backward(forward) {
		if d.sums[n] == nil {
			continue
		}
		d.Origin = backward(n)
		if err := d.propagate(n, d.total(n)); err != nil {
			return nil, err
		}
	}
	for _, old := range afterwards {
		d.Origin = backward(old)
		args := ir.Lookup(rebuilt, old.Args)
		if old.Op == ir.GradOf {
			rebuilt[old.ID] = d.total(args[0])
		} else {
			rebuilt[old.ID] = d.Like(old, args...)
		}
	}
	return d.Graph(), nil
}

// backward returns the origin of the nodes that make n's gradient.
func backward(n *ir.Node) ir.Origin {
	origin := n.Origin
	origin.Backward = true
	return origin
}

type differentiator struct {
	*ir.Builder
	trains bool
	asked  map[int]bool // the Taps that a GradOf names
	wanted map[*ir.Node]bool
	sums   map[*ir.Node]*sum
}

// sum collects a node's gradient. Gradients of its slices are kept apart, so
// that together they cost one Overlay.
type sum struct {
	whole *ir.Node
	parts []*ir.Node
	cuts  []ir.Cut
}

// Wanted says, by ID, which nodes may get a gradient: those through which one
// would reach a parameter or a Tap.
func Wanted(g *ir.Graph) []bool {
	wanted := make([]bool, len(g.Nodes))
	for _, n := range g.Nodes {
		wanted[n.ID] = isParameter(n) || n.Op == ir.Tap || flows(n, func(arg *ir.Node) bool { return wanted[arg.ID] })
	}
	return wanted
}

func (d *differentiator) needsGradient(n *ir.Node) bool {
	return d.trains && isParameter(n) || n.Op == ir.Tap && d.asked[n.Index] ||
		flows(n, func(arg *ir.Node) bool { return d.wanted[arg] })
}

func isParameter(n *ir.Node) bool { return n.Op == ir.Input && n.Port.Gradient != nil }

// flows reports whether n passes a gradient to an argument that wants one.
func flows(n *ir.Node, wants func(arg *ir.Node) bool) bool {
	switch {
	case !n.DType.IsFloat(), n.Op == ir.Detach, n.Op == ir.Write, n.Op == ir.Apply && isStepFunction(n.Fn):
		return false
	case n.Is(prim.ReLUGrad), n.Op == ir.MaxPoolGrad: // flat in their first argument
		return wants(n.Args[1])
	}
	for i, arg := range n.Args {
		if wants(arg) && (n.Op != ir.Host || n.Host.Flows[i]) {
			return true
		}
	}
	return false
}

func (d *differentiator) sumOf(n *ir.Node) *sum {
	if d.sums[n] == nil {
		d.sums[n] = &sum{}
	}
	return d.sums[n]
}

// send builds one term of n's gradient, if anything needs it.
func (d *differentiator) send(n *ir.Node, build func() *ir.Node) {
	if !d.wanted[n] {
		return
	}
	term := build()
	// A view of a parameter passes each term straight on, so that the term is
	// written into the gradient with no sum held elsewhere.
	if parameterUnder(n) != nil && n.Op != ir.Input {
		d.throughView(n, term)
		return
	}
	if n.Op == ir.Input {
		d.Op(ir.Accumulate, n.Shape, ir.Attrs{Port: n.Port}, term)
		return
	}
	d.addWhole(d.sumOf(n), term)
}

func (d *differentiator) addWhole(s *sum, term *ir.Node) {
	if s.whole != nil {
		term = d.Apply(prim.Add, s.whole, term)
	}
	s.whole = term
}

// total returns the whole gradient of n, once every user has sent its term.
func (d *differentiator) total(n *ir.Node) *ir.Node {
	s := d.sumOf(n)
	if len(s.parts) > 0 {
		d.addWhole(s, d.Op(ir.Overlay, n.Shape, ir.Attrs{Cuts: s.cuts}, s.parts...))
		s.parts, s.cuts = nil, nil
	}
	if s.whole == nil {
		return d.Fill(n, 0)
	}
	return s.whole
}

// parameterUnder returns the parameter that n is, or only rearranges.
func parameterUnder(n *ir.Node) *ir.Node {
	for n.Op == ir.Reshape || n.Op == ir.Permute {
		n = n.Args[0]
	}
	if isParameter(n) {
		return n
	}
	return nil
}
