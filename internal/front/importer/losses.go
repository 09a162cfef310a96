package importer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/values"
	"gorgonia.org/gorgonia"
)

// objective is a differentiated node, and its gradient: nil for 1.
type objective struct{ node, seed *gorgonia.Node }

// findLosses decides what is trained, and what the graph's gradient nodes are gradients of.
// own is the part of the whole graph that the machine was given.
func (m *Model) findLosses(whole, own gorgonia.Nodes) error {
	found, err := differentiated(whole)
	m.objectives = slices.DeleteFunc(slices.Clone(found), func(o objective) bool { return !slices.Contains(own, o.node) })
	switch loss := m.Config.Loss; {
	case loss == nil && len(m.objectives) == len(found):
	case loss == nil && len(m.objectives) == 0:
		err = errors.New("the subgraph holds no loss that gorgonia.Grad was called on: pass ddp.WithLoss(cost), or use ddp.NewPredictor to run it forward only")
	case loss == nil && len(m.objectives) == 1:
		m.inner, m.innerErr, err = found, err, nil
	case loss != nil:
		m.objectives = []objective{{node: loss}}
		if len(found) != 1 || found[0].node != loss || inspect.Kind(found[0].seed) != inspect.KindScalarConstant {
			m.inner, m.innerErr = found, err
		}
		err = nil
	}
	for _, o := range m.objectives {
		m.Losses = append(m.Losses, o.node)
	}
	return err
}

// differentiated recovers the arguments of Grad or Backpropagate: a cost is a
// differentiated node that no other such node depends on.
func differentiated(all gorgonia.Nodes) (found []objective, err error) {
	used := make(map[*gorgonia.Node]bool, len(all))
	var constantSeeds []string
	for _, n := range slices.Backward(all) {
		if n.Deriv() != nil {
			seed := n.Deriv()
			if used[n] {
				seed = innerSeed(n)
			} else if inspect.Kind(seed) == inspect.KindScalarConstant {
				constantSeeds = append(constantSeeds, n.Name())
			}
			if seed != nil {
				found = append(found, objective{n, seed})
			}
		}
		if n.Deriv() != nil || used[n] {
			for _, child := range inspect.Children(n) {
				used[child] = true
			}
		}
	}
	switch {
	case len(found) == 0:
		return nil, errors.New("the graph has no gradients: call gorgonia.Grad(cost, params...) first, or pass ddp.WithLoss(cost)")
	case len(constantSeeds) > 1:
		return found, fmt.Errorf("gorgonia.Grad was called on more than one cost, %q, so its gradient nodes are mixed up: "+
			"name this machine's with ddp.WithLoss, and take gradients from the parameters' Grad", constantSeeds)
	}
	return found, nil
}

// innerSeed returns the seed of a Backpropagate output that also feeds another
// output. Its gradient is a sum whose first term is that seed.
func innerSeed(n *gorgonia.Node) *gorgonia.Node {
	term := n.Deriv()
	for operationName(term) == "+" {
		term = inspect.Children(term)[0]
		if len(term.DerivOf()) > 0 {
			return nil
		}
	}
	if term != n.Deriv() && inspect.IsLeaf(term) {
		return term
	}
	return nil
}

// findGradients maps each of Gorgonia's gradient nodes to a node that it is the
// gradient of, by preference a parameter.
func (m *Model) findGradients(all gorgonia.Nodes) {
	m.gradients = map[*gorgonia.Node]*gorgonia.Node{}
	for _, n := range slices.Concat(all, m.Config.Params) {
		if deriv := n.Deriv(); deriv != nil && !inspect.IsLeaf(deriv) && inspect.Count(deriv) == inspect.Count(n) {
			m.gradients[deriv] = n
		}
	}
	// Gorgonia merges the gradients of a Concat's parts if their bounds differ by a multiple of 256.
	m.mixedUp = map[*gorgonia.Node]bool{}
	for _, n := range all {
		if inspect.Kind(n) != inspect.KindConcat {
			continue
		}
		owners := map[*gorgonia.Node]*gorgonia.Node{}
		for _, part := range inspect.Children(n) {
			deriv := part.Deriv()
			if owner := owners[deriv]; owner != nil && owner != part && deriv != nil {
				m.mixedUp[deriv] = true
			}
			owners[deriv] = part
		}
	}
	// A seed that is computed from the forward values is one of them.
	for _, o := range slices.Concat(m.objectives, m.inner) {
		delete(m.gradients, o.seed)
	}
}

// findResults lists the losses, the kept nodes, the targets of statements, and
// the nodes that would hold a value after a run of the tape.
func (m *Model) findResults(all gorgonia.Nodes, isSubgraph bool) error {
	backward, hasUser := map[*gorgonia.Node]bool{}, map[*gorgonia.Node]bool{}
	var lastGradient int64
	for _, n := range all {
		if m.gradients[n] != nil {
			backward[n], lastGradient = true, n.ID()
		}
		for _, child := range inspect.Children(n) {
			hasUser[child], backward[n] = true, backward[n] || backward[child]
		}
	}
	results := map[*gorgonia.Node]*Result{}
	var failure error
	publish := func(n *gorgonia.Node) *Result {
		if results[n] == nil {
			spec := values.SpecOf(n)
			port, err := newPort(n.Name(), spec)
			failure = errors.Join(failure, err)
			results[n] = &Result{Node: n, Port: port, Spec: spec, NeedsBackward: backward[n]}
			m.Results = append(m.Results, results[n])
		}
		return results[n]
	}
	for _, n := range slices.Concat(m.Losses, m.Config.Keep) {
		publish(n)
	}
	for _, n := range all {
		kind, children := inspect.Kind(n), inspect.Children(n)
		switch {
		case kind == inspect.KindRead:
			fields := inspect.FieldsOf(n)
			if into := fields.ReadTarget(); into != nil {
				result := publish(children[0])
				result.Reads = append(result.Reads, into)
			}
			failure = errors.Join(failure, fields.Err())
		case kind == inspect.KindSet:
			if inspect.Kind(children[0]) != inspect.KindInput || inspect.Count(children[0]) != inspect.Count(children[1]) {
				return fmt.Errorf("the target of Set, %q, must be an input of the same shape as its new value", children[0].Name())
			}
			result := publish(children[1])
			result.Sets = append(result.Sets, children[0])
		case backward[n]:
			if !hasUser[n] && n.ID() > lastGradient && !inspect.MadeByGrad(n) && m.inner == nil {
				publish(n)
			}
		case isSubgraph && !hasUser[n] && !inspect.IsLeaf(n):
			publish(n)
		case m.Config.Loss != nil: // the graph's other roots belong to other machines
		case kind == inspect.KindInput:
			if m.GradientNode(n) != nil && (m.leaves[n] == nil || m.leaves[n].Port.Gradient == nil) {
				publish(n.Deriv())
			}
		case hasUser[n] || inspect.IsLeaf(n) || kind == inspect.KindSize:
		case n.ID() < m.Losses[0].ID() || n.ID() > lastGradient: // between them lie Grad's leftovers
			publish(n)
		}
	}
	return failure
}

// forwardNodes lists what the losses and results need, stopping at gradient
// nodes, which stand for our own gradients.
func (m *Model) forwardNodes() gorgonia.Nodes {
	roots := nodesOf(m.objectives)
	for _, result := range m.Results {
		roots = append(roots, result.Node)
	}
	return inspect.Reach(roots, func(n *gorgonia.Node) gorgonia.Nodes {
		if of := m.gradients[n]; of != nil {
			return append(nodesOf(m.inner), of)
		}
		return inspect.Children(n)
	})
}

func nodesOf(objectives []objective) (nodes gorgonia.Nodes) {
	for _, o := range objectives {
		nodes = append(nodes, o.node)
		if o.seed != nil {
			nodes = append(nodes, o.seed)
		}
	}
	return nodes
}

// GradientNode returns the node that gorgonia.Grad made for a leaf's gradient,
// if there is one that stands for this leaf's alone.
func (m *Model) GradientNode(leaf *gorgonia.Node) *gorgonia.Node {
	if deriv := leaf.Deriv(); m.gradients[deriv] != nil && !m.mixedUp[deriv] && m.inner == nil {
		return deriv
	}
	return nil
}
