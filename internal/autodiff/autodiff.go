// Package autodiff adds the backward pass to an IR graph.
package autodiff

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Differentiate replaces the graph's Loss effects with Accumulate effects on
// its parameters, and its GradOf nodes with their values. It works from the
// last node to the first, hence subgraph by subgraph wherever the cuts lie,
// and builds only gradients that lead to a parameter or a Tap.
func Differentiate(g *ir.Graph) (*ir.Graph, error) {
	d := &differentiator{Builder: ir.NewBuilder(), wanted: map[*ir.Node]bool{}, sums: map[*ir.Node]*sum{}}
	rebuilt := make([]*ir.Node, len(g.Nodes))
	var forward, losses, afterwards []*ir.Node
	for _, old := range g.Nodes {
		args := ir.Lookup(rebuilt, old.Args)
		switch {
		case old.Op == ir.GradOf || slices.Contains(args, nil):
			if old.Op == ir.Loss {
				return nil, fmt.Errorf("the loss depends on a gradient, and gradients of gradients are not supported")
			}
			afterwards = append(afterwards, old)
		case old.Op == ir.Loss:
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
		d.Origin = ir.Origin{Label: loss.Label, Backward: true}
		d.send(rebuilt[loss.Args[0].ID], func() *ir.Node { return rebuilt[loss.Args[1].ID] })
	}
	for _, n := range slices.Backward(forward) {
		if d.sums[n] == nil {
			continue
		}
		d.Origin = ir.Origin{Label: n.Label, Backward: true}
		if err := d.propagate(n, d.total(n)); err != nil {
			return nil, err
		}
	}
	for _, old := range afterwards {
		d.Origin = ir.Origin{Label: old.Label, Backward: true}
		args := ir.Lookup(rebuilt, old.Args)
		if old.Op == ir.GradOf {
			rebuilt[old.ID] = d.total(args[0])
		} else {
			rebuilt[old.ID] = d.Like(old, args...)
		}
	}
	return d.Graph(), nil
}

type differentiator struct {
	*ir.Builder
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

func (d *differentiator) needsGradient(n *ir.Node) bool {
	switch {
	case n.Op == ir.Input:
		return n.Port.Gradient != nil
	case n.Op == ir.Tap:
		return true
	case !n.DType.IsFloat(), n.Op == ir.Apply && isStepFunction(n.Fn):
		return false
	}
	for i, arg := range n.Args {
		if d.wanted[arg] && (n.Op != ir.Host || n.Host.Flows[i]) {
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
	if base := parameterUnder(n); base != nil && n.Op != ir.Input {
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
	if n.Op == ir.Input && n.Port.Gradient != nil {
		return n
	}
	return nil
}
