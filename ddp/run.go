package ddp

import (
	"cmp"
	"errors"
	"math"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// activity is what a rank is about to do.
type activity int

const (
	joining activity = iota // it has no data left, and does as the others do
	accumulating
	synchronising
	evaluating
)

func (a activity) String() string {
	return [...]string{"Join", "Accumulate", "RunAll", "Evaluate"}[a]
}

// RunAll makes a training step: forward, backward, and the averaging of the
// gradients over all ranks. It is collective. Gradients add up from run to run
// until a solver uses them, as with gorgonia.BindDualValues.
func (m *Machine) RunAll() error { return m.onDevice(func() error { return m.run(synchronising) }) }

// Accumulate runs forward and backward, and adds to this rank's gradients without
// sending them; the next RunAll averages the total. It is collective only under
// ShardParams, WithSyncBatchNorm or WithTensorParallel.
func (m *Machine) Accumulate() error { return m.onDevice(func() error { return m.run(accumulating) }) }

// Evaluate runs only the forward pass, with dropout off and BatchNorm on its
// running statistics, which it leaves as they are. It is collective only under
// ShardParams or WithTensorParallel.
func (m *Machine) Evaluate() error { return m.onDevice(func() error { return m.run(evaluating) }) }

func (m *Machine) run(doing activity) error {
	v, err := m.variant(doing == evaluating)
	if err != nil {
		return err
	}
	idle := m.uneven != nil && m.uneven.weight == 0 && doing != evaluating
	if err := m.prepare(v, doing, idle); err != nil {
		return err
	}
	if m.uneven != nil {
		if err := m.uneven.announce(v, doing); err != nil {
			return err
		}
	}
	return m.execute(v, doing, idle)
}

// prepare reads the graph's inputs. Nothing has been sent if it fails, so the
// caller may mend the input and run again.
func (m *Machine) prepare(v *variant, doing activity, idle bool) error {
	if err := m.bindings.bind(v.ports, idle); err != nil {
		return err
	}
	if m.resident != nil {
		if err := m.resident.take(doing != evaluating); err != nil {
			return err
		}
	}
	m.step.Seed = prim.Bits(prim.Bits(m.position.Seed, uint64(m.config.plan.Scopes[program.Replicas].Rank)), m.position.Draws)
	if doing == evaluating {
		m.step.Seed = prim.Bits(^m.step.Seed, m.evaluations)
		return nil
	}
	if m.config.optimizer != nil {
		m.step.Rule, m.step.Accumulate = m.config.optimizer.Rule(), m.accumulated > 0
		return m.gradients.publish()
	}
	var err error
	m.step.Accumulate, err = m.gradients.lend()
	return err
}

func (m *Machine) execute(v *variant, doing activity, idle bool) error {
	if doing == evaluating {
		m.evaluations++
		err := m.planner.Model.SetTraining(false)
		if err == nil {
			err = v.Run(&m.step, exec.Kind{Idle: idle}, m.moves)
		}
		if err = errors.Join(err, m.planner.Model.SetTraining(true)); err != nil {
			return m.fail(err)
		}
		return m.bindings.collect(v.ports, idle)
	}
	if m.accumulated == 0 {
		m.keepStatistics()
	}
	if err := v.Run(&m.step, exec.Kind{Sync: doing == synchronising, Idle: idle}, m.moves); err != nil {
		return m.fail(err)
	}
	m.position.Draws++
	m.accumulated++
	m.record(v, doing)
	if err := cmp.Or(m.bindings.collect(v.ports, idle), m.gradients.collect()); err != nil || doing != synchronising {
		return m.fail(err)
	}
	m.accumulated = 0
	if err := m.executor.Read(m.verdict, m.planner.Layout.Verdict, 0); err != nil {
		return m.fail(err)
	}
	if m.config.plan.CheckFinite && math.IsNaN(m.planner.DType.Get(m.verdict, distribute.VerdictScale)) {
		return m.blameNonFinite()
	}
	m.position.Steps++
	if m.config.optimizer != nil {
		m.config.optimizer.Advance()
	}
	return nil
}

// GradNorm returns the gradients' global norm in the latest step, before
// clipping. It is NaN without WithClipNorm.
func (m *Machine) GradNorm() float64 {
	if m.config.plan.ClipNorm == 0 {
		return math.NaN()
	}
	return m.planner.DType.Get(m.verdict, distribute.VerdictNorm)
}
