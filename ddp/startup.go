package ddp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/kernels/cores"
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
	"github.com/lockstep/lockstep/internal/run/device/cuda"
	"github.com/lockstep/lockstep/internal/run/exec"
	"github.com/lockstep/lockstep/internal/run/measure"
)

// start builds the machine. What can fail on one rank alone is followed by a
// comparison, so that all ranks return the same error and none is left waiting.
func (m *Machine) start(g *gorgonia.ExprGraph) error {
	c := m.config
	if c.group == nil {
		var err error
		if c.group, err = allreduce.Default(); err != nil {
			return cmp.Or(c.err, err)
		}
	}
	m.world = handle.Of(c.group)
	if err := m.compare("models", m.modelFacts, m.compile(g)); err != nil {
		return err
	}
	m.device.Enter()
	defer m.device.Leave()
	if err := m.formGroups(); err != nil {
		return err
	}
	m.executor = exec.New(m.device, m.groups)
	if err := m.compare("plans", m.planFacts, m.makePlan()); err != nil {
		return err
	}
	if err := m.broadcast(); err != nil {
		return err
	}
	if err := m.compare("plans", func() []string { return nil }, m.load()); err != nil {
		return err
	}
	if c.optimizer != nil {
		if err := c.optimizer.Attach(); err != nil {
			return err
		}
	}
	if c.plan.Sharding == distribute.ShardParams {
		return m.resident.take(true)
	}
	return nil
}

func (c *config) openDevice(localRank, localRanks int) (device.Device, error) {
	if c.device == CUDA {
		return cuda.Open(localRank, localRanks)
	}
	if err := isa.Check(); err != nil {
		return nil, err
	}
	return cpu.New(cmp.Or(c.threads, max(1, min(runtime.NumCPU(), cores.ForKernels())/localRanks))), nil
}

// compile does all that needs no other rank.
func (m *Machine) compile(g *gorgonia.ExprGraph) (err error) {
	c := m.config
	if c.err != nil {
		return c.err
	}
	if m.device, err = c.openDevice(m.world.LocalRank(), m.world.LocalWorldSize()); err != nil {
		return err
	}
	if m.planner, err = c.newPlanner(g, m.Rank(), m.WorldSize(), m.device.Traits().FusesAttention); err != nil {
		return err
	}
	model := m.planner.Model
	for _, leaf := range slices.Concat(model.Params, model.Frozen) {
		if err := leaf.Spec.Check(leaf.Value()); err != nil {
			return fmt.Errorf("the weight %q %w", leaf.Name, err)
		}
	}
	for _, warning := range model.Warnings() {
		c.logger.Warn().Int("rank", m.Rank()).Msg(warning)
	}
	if c.tracePath != "" {
		if m.tracer, err = newTracer(c.tracePath, m.Rank()); err != nil {
			return err
		}
	}
	return model.SetTraining(true)
}

func (m *Machine) formGroups() error {
	m.groups[program.World], m.groups[program.Replicas] = m.world, m.world
	if partners := m.config.partners; partners > 1 {
		var first, second error
		m.groups[program.Partners], first = m.world.Split(context.Background(), m.Rank()/partners)
		m.groups[program.Replicas], second = m.world.Split(context.Background(), m.Rank()%partners)
		return cmp.Or(first, second)
	}
	return nil
}

// makePlan measures, agrees on the measurements, and plans from them.
func (m *Machine) makePlan() error {
	p := m.planner
	for scope, group := range m.groups {
		var err error
		if group != nil && (group != m.world || program.Scope(scope) == program.World) {
			if m.costs.Links[scope], err = measure.Link(m.device, m.groups, program.Scope(scope), p.Bytes()); err != nil {
				return m.fail(err)
			}
		}
	}
	if m.groups[program.Replicas] == m.world {
		m.costs.Links[program.Replicas] = m.costs.Links[program.World]
	}
	if p.NeedsCosts() {
		if err := m.config.measure(m.device, p.Measurable(), &m.costs); err != nil {
			return m.fail(err)
		}
	}
	profile := p.Profile(&m.costs)
	slowest, err := agree.Largest(m.world, "measured compute", profile.End)
	if err != nil {
		return err
	}
	if profile.End > 0 {
		m.costs.Straggle = slowest/profile.End - 1
	}
	numbers := []*float64{&profile.End, &profile.UpdatePerByte}
	for i := range profile.Ready {
		numbers = append(numbers, &profile.Ready[i])
	}
	if err := agree.Medians(m.world, "measured costs", numbers...); err != nil {
		return err
	}
	if err := p.Bucket(profile); err != nil {
		return err
	}
	step, err := p.Train(m.compressing())
	m.first = &variant{step: step}
	return err
}

// replicated lists the leaves that are the same on every rank.
func (m *Machine) replicated() []*importer.Leaf {
	model := m.planner.Model
	return slices.DeleteFunc(slices.Concat(model.Params, model.Frozen, model.Statistics), func(leaf *importer.Leaf) bool { return leaf.Ignored })
}

func (m *Machine) broadcast() error {
	if m.WorldSize() == 1 {
		return nil
	}
	leaves := m.replicated()
	requests := make([]comm.Request, len(leaves))
	for i, leaf := range leaves {
		requests[i] = comm.Request{Kind: comm.Broadcast, Elem: comm.Uint8, Data: values.Flat(leaf.Value()), Label: leaf.Name}
		m.world.Start(&requests[i])
	}
	var failure error
	for i, leaf := range leaves {
		if failure = cmp.Or(failure, m.world.Wait(context.Background(), &requests[i])); failure == nil {
			values.Write(leaf.Value(), requests[i].Data)
		}
	}
	return failure
}

// load allocates the state and prepares the first program.
func (m *Machine) load() error {
	layout := m.planner.Layout
	var shared []*program.Buffer
	if layout.Sharding != distribute.ShardParams {
		shared = append(shared, cmp.Or(layout.Packed, layout.Gradients))
	}
	if layout.Sharding == distribute.ShardOptimizer {
		shared = append(shared, layout.Weights)
	}
	for _, buffer := range shared {
		if err := m.executor.Share(buffer, program.World); err != nil {
			return m.fail(err)
		}
	}
	m.position.Seed, m.moves = m.config.seed, make([]int, m.planner.Model.Slots())
	m.verdict = make([]byte, layout.Verdict.Bytes())
	m.bindings = newBindings(m.executor, m.planner.Model)
	if layout.Resident {
		m.resident = newResident(m)
	}
	if layout.Uneven {
		m.uneven = newUneven(m)
	}
	var err error
	if m.gradients, err = newGradients(m.executor, m.planner); err != nil {
		return err
	}
	m.variants[string(m.variantKey(false))] = m.first
	return errors.Join(m.startLowRanks(), m.loadVariant(m.first))
}

// startLowRanks gives PowerSGD the same random bases on every rank, and no residuals.
func (m *Machine) startLowRanks() error {
	for i, low := range m.planner.Layout.LowRanks {
		basis, residual := low.Basis.Buffer, low.Residual.Buffer
		memory := make([]byte, basis.Bytes())
		for j := range basis.Len {
			basis.DType.Set(memory, j, prim.Normal.Draw(uint64(i), uint64(j)))
		}
		if err := cmp.Or(m.executor.Write(basis, 0, memory), m.executor.Clear(residual)); err != nil {
			return err
		}
	}
	return nil
}
