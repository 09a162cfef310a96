package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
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
	m.ranks = &ranks{world: handle.Of(c.Group)}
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
	dev.Enter()
	defer dev.Leave()
	if err := m.ranks.split(c.Partners); err != nil {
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
	if c.Optimizer != nil {
		if err := c.Optimizer.Attach(); err != nil {
			return err
		}
	}
	if p.Layout.Sharding == distribute.ShardParams {
		return m.resident.take(true)
	}
	return nil
}

// compile does all that needs no other rank.
func (m *Machine) compile(g *gorgonia.ExprGraph) (err error) {
	c := m.config
	if m.planning, err = newPlanning(g, c, m.Rank(), m.WorldSize(), m.executor.Device.Traits()); err != nil {
		return err
	}
	model := m.planning.Model
	for _, leaf := range slices.Concat(model.Params, model.Frozen) {
		if err := leaf.Spec.Check(leaf.Value()); err != nil {
			return fmt.Errorf("the weight %q %w", leaf.Name, err)
		}
	}
	for _, warning := range model.Warnings() {
		c.Logger.Warn().Int("rank", m.Rank()).Msg(warning)
	}
	if m.recorder, err = newRecorder(c.TracePath, m.Rank()); err != nil {
		return err
	}
	return model.SetTraining(true)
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

// load allocates the state and prepares the first program.
func (m *Machine) load() error {
	p, layout := m.planning, m.planning.Layout
	var shared []*program.Buffer
	if layout.Sharding != distribute.ShardParams {
		shared = append(shared, cmp.Or(layout.Packed, layout.Gradients))
	}
	if layout.Sharding == distribute.ShardOptimizer {
		shared = append(shared, layout.Weights)
	}
	for _, buffer := range shared {
		if err := m.executor.Share(buffer, program.World); err != nil {
			return midstream(err)
		}
	}
	m.progress.Seed = m.config.Seed
	m.bindings, m.statistics = newBindings(m.executor, p.Model), newStatistics(p.Model.Statistics)
	if layout.Resident {
		m.resident = newResident(p, newStore(m.executor, m.ranks, p, layout.Weights))
	}
	if layout.Uneven {
		m.uneven = newUneven(m.executor, m.ranks.world, p)
	}
	var err error
	if m.gradients, err = newGradients(m.executor, p); err != nil {
		return err
	}
	m.programs, err = newPrograms(p, m.bindings, m.config)
	return errors.Join(err, startLowRanks(m.executor, layout))
}

// startLowRanks gives PowerSGD the same random bases on every rank, and no residuals.
func startLowRanks(executor *exec.Executor, layout *distribute.Layout) error {
	for i, low := range layout.LowRanks {
		basis, residual := low.Basis.Buffer, low.Residual.Buffer
		memory := make([]byte, basis.Bytes())
		for j := range basis.Len {
			basis.DType.Set(memory, j, prim.Normal.Draw(uint64(i), uint64(j)))
		}
		if err := cmp.Or(executor.Write(basis, 0, memory), executor.Clear(residual)); err != nil {
			return err
		}
	}
	return nil
}
