package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// start builds the machine. What can fail on one rank alone is followed by a
// comparison, so that all ranks return the same error and none is left waiting.
func (m *Machine) start(g *gorgonia.ExprGraph) error {
	c := m.config
	failure := c.resolve()
	if c.Group == nil {
		var err error
		if c.Group, err = allreduce.Default(); err != nil {
			return cmp.Or(failure, err)
		}
	}
	m.ranks = &ranks{world: handle.Of(c.Group).ForMachine()}
	var dev device.Device
	if failure == nil {
		dev, failure = c.openDevice(m.ranks.world.LocalRank(), m.ranks.world.LocalWorldSize())
	}
	if failure == nil {
		m.executor = exec.New(dev, exec.Groups{})
		failure = m.compile(g)
	}
	if err := m.ranks.compare("models", func() []string { return modelFacts(c, m.planning) }, failure); err != nil {
		return err
	}
	if err := compareFigures(m.ranks, m.planning.Model); err != nil {
		return err
	}
	dev.Enter()
	defer dev.Leave()
	if err := m.ranks.split(&c.PlanConfig); err != nil {
		return err
	}
	m.executor = exec.New(dev, m.ranks.groups)
	p := m.planning
	if err := m.ranks.compare("plans", func() []string { return p.facts(p.First) }, p.agree(dev, m.ranks)); err != nil {
		return err
	}
	if err := broadcast(m.ranks.world, replicated(p.Model)); err != nil {
		return err
	}
	if err := m.ranks.compare("plans", func() []string { return nil }, m.load()); err != nil {
		return err
	}
	p.Model.NoteStatistics()
	m.progress.Seed = c.Seed
	inputs := &inputs{hasPartners: c.Partners > 1}
	m.feed = inputs.add(p.Model, c.Data)
	m.source = g
	m.graphs = graphs{m.graph}
	m.audit = newAudit(m.ranks.world, c, newReplicas(m.ranks.world, p.Model, m.statistics, m.resident, &c.SolverConfig), inputs)
	if err := c.attachOptimizer(); err != nil {
		return err
	}
	if m.resident != nil {
		return m.resident.start()
	}
	return nil
}

// compile does all that needs no other rank.
func (m *Machine) compile(g *gorgonia.ExprGraph) (err error) {
	c := m.config
	if m.planning, err = newPlanning(g, c, m.Rank(), m.ranks.world.Hosts(), m.executor.Device.Traits()); err != nil {
		return err
	}
	model := m.planning.Model
	for _, leaf := range slices.Concat(model.Params, model.Frozen) {
		if err := leaf.Spec.Check(leaf.Value()); err != nil {
			return fmt.Errorf("the weight %q %w", leaf.Name, err)
		}
	}
	if err := inspect.CheckLeaves(g, "data input", c.Data); err != nil {
		return err
	}
	c.logWarnings(model)
	if m.recorder, err = newRecorder(c.TracePath, m.Rank()); err != nil {
		return err
	}
	return model.SetTraining(true)
}

func (c *Config) logWarnings(model *importer.Model) {
	for _, warning := range model.Warnings() {
		c.Logger.Warn().Int("rank", c.Group.Rank()).Msg(warning)
	}
}

// replicated lists the leaves that are the same on every rank.
func replicated(model *importer.Model) []*importer.Leaf {
	return slices.DeleteFunc(slices.Concat(model.Params, model.Frozen, model.Statistics), func(leaf *importer.Leaf) bool { return leaf.Ignored })
}

// broadcast gives every rank the values of rank 0.
func broadcast(world *comm.Comm, leaves []*importer.Leaf) error {
	if world.WorldSize() == 1 {
		return nil
	}
	requests := make([]comm.Request, len(leaves))
	for i, leaf := range leaves {
		requests[i] = comm.Request{Kind: comm.Broadcast, Elem: comm.Uint8, Data: values.Flat(leaf.Value()), Label: leaf.Name}
		world.Start(&requests[i])
	}
	var failure error
	for i, leaf := range leaves {
		failure = cmp.Or(failure, world.Wait(context.Background(), &requests[i]))
		if failure == nil {
			values.Write(leaf.Value(), requests[i].Data)
		}
	}
	return failure
}
