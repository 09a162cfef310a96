package engine

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Activity is what a rank is about to do.
type Activity int

// The activities, which errors call by the methods of ddp.Machine.
const (
	joining Activity = iota // it has no data left, and does as the others do
	Accumulating
	Synchronising
	Evaluating
)

func (a Activity) String() string {
	return [...]string{"Join", "Accumulate", "RunAll", "Evaluate"}[a]
}

// Run makes one run of the graph.
func (m *Machine) Run(doing Activity) error { return m.do(func() error { return m.run(doing) }) }

func (m *Machine) run(doing Activity) error {
	idle := m.uneven != nil && m.uneven.weight == 0 && doing != Evaluating
	v, err := m.prepare(doing, idle)
	if err != nil {
		return err
	}
	if m.uneven != nil {
		if doing == Accumulating && m.progress.accumulated == 0 && m.config.Optimizer == nil && !m.gradients.areZero() {
			return errors.New("the last step's gradients are still there, and would be weighted again; step the solver or zero them before Accumulate")
		}
		if err := m.uneven.announce(doing, v.alwaysCollective, &m.progress); err != nil {
			return err
		}
	}
	return m.execute(v, doing, idle)
}

// prepare reads the graph's inputs. Nothing has been sent if it fails, so the
// caller may mend the input and run again.
func (m *Machine) prepare(doing Activity, idle bool) (*variant, error) {
	v, err := m.programs.next(doing == Evaluating, m.progress.Steps)
	if err != nil {
		return nil, err
	}
	if err := m.bindings.bind(v.ports, idle); err != nil {
		return nil, err
	}
	if m.resident != nil {
		if err := m.resident.take(doing != Evaluating); err != nil {
			return nil, err
		}
	}
	args, replica := &m.programs.args, m.planning.Scopes[program.Replicas].Rank
	args.Seed = prim.Bits(prim.Bits(m.progress.Seed, uint64(replica)), m.progress.Draws)
	if doing == Evaluating {
		args.Seed = prim.Bits(^args.Seed, m.progress.evaluations)
		return v, nil
	}
	if m.config.Optimizer != nil {
		if err := m.config.setRule(args); err != nil {
			return nil, err
		}
	}
	if err := m.graphs.publish(m.gradients); err != nil {
		return nil, err
	}
	args.Accumulate, err = m.gradients.lend(m.progress.accumulated > 0)
	args.Inherited = m.gradients.inherited
	return v, err
}

func (m *Machine) execute(v *variant, doing Activity, idle bool) error {
	if doing == Evaluating {
		return m.evaluate(v, idle)
	}
	if m.progress.accumulated == 0 {
		m.statistics.keep()
	}
	if !idle {
		m.audit.inputs.observe(m.feed, m.programs.moves, doing == Synchronising && m.audit.isDue())
		if err := m.audit.inputs.checkTwins(m.feed); err != nil {
			return midstream(err)
		}
	}
	if doing == Synchronising {
		if err := m.audit.step(&m.programs.args); err != nil {
			return err
		}
	}
	if err := m.gradients.beforeRun(doing); err != nil {
		return midstream(err)
	}
	err := m.programs.run(v, exec.Kind{Sync: doing == Synchronising, Idle: idle})
	if err == nil {
		err = m.bindings.collect(v.ports, idle)
	}
	if err != nil {
		return m.abandonRun(err)
	}
	m.progress.Draws++
	m.recorder.add(v, doing)
	defer m.equipForSolver()
	if doing == Accumulating {
		m.progress.accumulated++
		return nil
	}
	return m.finishStep()
}

// abandonRun follows a run that stopped part way, as when a user's op fails. A
// rank that is alone can try again, unless the run was adding to earlier gradients.
func (m *Machine) abandonRun(err error) error {
	if m.WorldSize() > 1 {
		return midstream(err)
	}
	if m.programs.args.Accumulate {
		m.err = fmt.Errorf("%w; part of that run was added to earlier gradients, so the machine cannot go on", err)
		return m.err
	}
	m.statistics.restore()
	if m.uneven != nil {
		m.uneven.window = 0
	}
	return errors.Join(err, m.gradients.clear())
}

// finishStep counts a step, or undoes it if its gradients were not finite.
func (m *Machine) finishStep() error {
	m.progress.accumulated = 0
	scale, norm := m.gradients.readVerdict()
	m.recorder.gradNorm = norm
	if m.planning.CheckFinite && math.IsNaN(scale) {
		return m.undoNonFinite()
	}
	m.progress.Steps++
	if m.config.Optimizer != nil {
		m.config.Optimizer.Advance()
	}
	return nil
}

func (m *Machine) evaluate(v *variant, idle bool) error {
	m.progress.evaluations++
	m.audit.inputs.observeEvaluation(m.feed)
	model := m.programs.planning.Model
	err := model.SetTraining(false)
	if err == nil {
		err = m.programs.run(v, exec.Kind{Idle: idle})
	}
	err = errors.Join(err, model.SetTraining(true))
	if err != nil {
		return midstream(err)
	}
	return m.bindings.collect(v.ports, idle)
}

// undoNonFinite leaves the machine as it was before a step whose gradients were not finite.
func (m *Machine) undoNonFinite() error {
	m.statistics.restore()
	rank, param, err := blameNonFinite(m.executor, m.ranks.world, m.planning.Layout)
	err = cmp.Or(err, m.gradients.clear())
	if err != nil {
		return midstream(err)
	}
	return m.config.NonFinite(rank, param)
}

// GradNorm returns the gradients' norm in the latest step, or NaN if they are not clipped.
func (m *Machine) GradNorm() float64 {
	if m.config.Plan.ClipNorm == 0 {
		return math.NaN()
	}
	return m.recorder.gradNorm
}
