package importer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
)

// AnalyseForward reads a graph that is only to be run forward. The model's Inputs
// are the given ones, and its Results the outputs, both in order. Every other input
// node that the outputs need is Frozen. Those whose name and shape are base's too
// share its leaves, as do the statistics; base may be nil.
func AnalyseForward(inputs, outputs gorgonia.Nodes, base *Model) (*Model, error) {
	if len(outputs) == 0 || outputs[0] == nil || outputs[0].Graph() == nil {
		return nil, errors.New("there must be an output, and it must belong to a graph")
	}
	g := outputs[0].Graph()
	if err := cmp.Or(inspect.CheckLayout(), inspect.CheckNodes(g, "output", outputs), inspect.CheckLeaves(g, "input", inputs)); err != nil {
		return nil, err
	}
	m := newModel(Config{Base: base})
	m.forward = inspect.Ancestors(outputs...)
	if err := m.addForwardLeaves(inputs); err != nil {
		return nil, err
	}
	for _, n := range outputs {
		port, err := newPort(n.Name(), values.SpecOf(n))
		if err != nil {
			return nil, err
		}
		m.Results = append(m.Results, &Result{Node: n, Port: port, Spec: values.SpecOf(n)})
	}
	// Statistics are named by their order, so those that the outputs skip count too.
	whole := inspect.Ancestors(g.AllNodes()...)
	for _, n := range whole {
		if inspect.Kind(n) != kindBatchNorm {
			continue
		}
		if err := m.watchNorm(n); err != nil {
			return nil, fmt.Errorf("%s: %w", n.Name(), err)
		}
	}
	for _, n := range m.forward {
		// A forward node can be a seed too, but then it is older than the node that it is for.
		if slices.ContainsFunc(n.DerivOf(), func(of *gorgonia.Node) bool { return of.ID() < n.ID() }) && !inspect.IsLeaf(n) {
			return nil, fmt.Errorf("the outputs need the gradient %s, and a predictor runs only forward", n.Name())
		}
	}
	if err := m.survey(whole); err != nil {
		return nil, err
	}
	return m, m.Moves(make([]int, m.Slots()))
}

func (m *Model) addForwardLeaves(inputs gorgonia.Nodes) error {
	for _, n := range inputs {
		leaf, err := m.leaf(n)
		if err != nil {
			return err
		}
		m.Inputs = append(m.Inputs, leaf)
	}
	known := map[string]*Leaf{}
	if m.Config.Base != nil {
		for _, leaf := range m.Config.Base.Frozen {
			known[leaf.Name] = leaf
		}
	}
	for _, n := range m.forward {
		if inspect.Kind(n) != inspect.KindInput || m.leaves[n] != nil {
			continue
		}
		if twin := known[n.Name()]; twin != nil && !inspect.IsUnnamed(n) && twin.Spec.Dtype == n.Dtype() && slices.Equal(twin.Spec.Shape, n.Shape()) {
			m.leaves[n], m.byBuffer[twin.Port.Buffer] = twin, twin
		}
		leaf, err := m.leaf(n)
		if err != nil {
			return err
		}
		m.Frozen = append(m.Frozen, leaf)
	}
	return nil
}

// ImportForward builds the graph of a model from AnalyseForward, as for evaluation.
// past is nil but for a generator. finish may add effects of its own, and says
// whether the results are wanted; if it is nil, they are.
func (m *Model) ImportForward(past layer.Past, finish func(*ir.Builder) (results bool)) (*ir.Graph, error) {
	im := m.newImporter(ir.NewBuilder())
	im.evaluate = true
	im.layers().Past = past
	for _, n := range m.forward {
		if _, err := im.value(n); err != nil {
			return nil, err
		}
	}
	if finish == nil || finish(im.Builder) {
		for _, result := range m.Results {
			im.Store(result.Port, im.imported[result.Node])
		}
	}
	return im.Graph(), nil
}

// IsReentrant reports whether several goroutines may run the imported programs
// at once. An op's own Do may keep state.
func (m *Model) IsReentrant() bool {
	return !m.keepsState && !slices.ContainsFunc(m.forward, func(n *gorgonia.Node) bool {
		return inspect.Kind(n) == kindCTC || inspect.Kind(n) == "sparsemaxOp"
	})
}
