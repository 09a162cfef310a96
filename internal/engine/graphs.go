package engine

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/inspect"
)

// graph is what a machine has for each shape of its model.
type graph struct {
	source   *gorgonia.ExprGraph
	programs *programs
	bindings *bindings
	feed     *feed
	// ties are empty in the first graph, whose tensors are the weights.
	ties []tie
}

// tie keeps a node of an added graph on the tensor of the first graph's node.
type tie struct {
	node, first *gorgonia.Node
	value       gorgonia.Value // that both last had
}

type graphs []graph

func (gs graphs) find(g *gorgonia.ExprGraph) int {
	return slices.IndexFunc(gs, func(known graph) bool { return known.source == g })
}

// tie passes on a value that Let has given to a weight in any of the graphs.
func (gs graphs) tie() error {
	for _, g := range gs {
		for i, t := range g.ties {
			if own := t.node.Value(); own != t.value {
				if err := gorgonia.Let(t.first, own); err != nil {
					return err
				}
				g.ties[i].value = own
			}
		}
	}
	for _, g := range gs {
		for i, t := range g.ties {
			if shared := t.first.Value(); shared != t.value {
				if err := gorgonia.Let(t.node, shared); err != nil {
					return err
				}
				g.ties[i].value = t.node.Value()
			}
		}
	}
	return nil
}

// publish shows the gradients on the parameters of every graph.
func (gs graphs) publish(gradients *gradients) error {
	for _, g := range gs {
		if err := gradients.publish(g.bindings.model.Config.Params); err != nil {
			return err
		}
	}
	return nil
}

// AddGraph compiles another graph of the model. Of the options, only those that name its nodes count.
func (m *Machine) AddGraph(g *gorgonia.ExprGraph, options *Config) error {
	return m.do(func() error {
		if m.graphs.find(g) >= 0 {
			return errors.New("the machine has that graph already")
		}
		model, err := analyseLike(m.planning.Model, g, options)
		if err != nil {
			return err
		}
		m.config.logWarnings(model)
		planning, err := m.planning.forGraph(model)
		if err != nil {
			return err
		}
		added := graph{source: g, bindings: newBindings(m.executor, model)}
		if added.programs, err = newPrograms(planning, added.bindings, m.config); err != nil {
			return err
		}
		leaves := slices.Concat(model.Params, model.Frozen)
		for i, node := range slices.Concat(model.Config.Params, model.Config.Frozen) {
			added.ties = append(added.ties, tie{node, leaves[i].Node, node.Value()})
		}
		added.feed = m.audit.inputs.add(model, options.Data)
		m.graphs = append(m.graphs, added)
		defer returnGarbage(m.planning.Bytes()) // its own first weights, and the arena if that grew
		if err := errors.Join(m.graphs.tie(), model.SetTraining(true)); err != nil {
			return err
		}
		return m.gradients.show(model)
	})
}

// analyseLike imports a graph whose weights stand for those of first.
func analyseLike(first *importer.Model, g *gorgonia.ExprGraph, options *Config) (*importer.Model, error) {
	switch {
	case options.err != nil:
		return nil, options.err
	case g == nil:
		return nil, errors.New("the graph is nil")
	}
	config := first.Config
	config.Base, config.Params, config.Loss, config.Keep = first, options.Model.Params, options.Model.Loss, options.Model.Keep
	config.Frozen, config.Ignored = nil, nil
	for _, leaf := range first.Frozen {
		named := g.ByName(leaf.Name)
		if len(named) != 1 {
			return nil, fmt.Errorf("the graph has %d nodes called %q, which is a frozen weight of the machine's first", len(named), leaf.Name)
		}
		config.Frozen = append(config.Frozen, named[0])
	}
	for i, leaf := range first.Params {
		if leaf.Ignored && i < len(config.Params) {
			config.Ignored = append(config.Ignored, config.Params[i])
		}
	}
	if err := inspect.CheckLeaves(g, "data input", options.Data); err != nil {
		return nil, err
	}
	return importer.Analyse(g, config)
}

// Use chooses the graph of the coming runs.
func (m *Machine) Use(g *gorgonia.ExprGraph) error {
	if m.err != nil {
		return m.named(m.err)
	}
	i := m.graphs.find(g)
	if i < 0 {
		return m.named(errors.New("the machine does not have that graph; call AddGraph first"))
	}
	m.graph = m.graphs[i]
	return nil
}
