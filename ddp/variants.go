package ddp

import (
	"slices"

	"github.com/lockstep/lockstep/internal/planner"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// variant is one of a machine's programs. Evaluation and training, before and
// after PowerSGD's warm-up, each have one for every combination of ops' modes
// that they meet. All share the machine's state.
type variant struct {
	step planner.Step
	*exec.Executable
	ports ports
	// chatty means that even a run that averages nothing needs the other replicas.
	chatty bool
}

func (m *Machine) compressing() bool {
	return m.config.plan.LowRank > 0 && m.position.Steps >= m.config.warmup
}

func (m *Machine) variantKey(evaluate bool) []byte {
	kind := "train"
	if evaluate {
		kind = "evaluate"
	} else if m.compressing() {
		kind = "compress"
	}
	m.key = m.planner.Model.AppendModes(append(m.key[:0], kind...))
	return m.key
}

// variant returns the program for the next run, which it compiles on first use.
func (m *Machine) variant(evaluate bool) (*variant, error) {
	if err := m.planner.Model.Moves(m.moves); err != nil {
		return nil, err
	}
	if v := m.variants[string(m.variantKey(evaluate))]; v != nil {
		return v, nil
	}
	v := &variant{}
	var err error
	if evaluate {
		v.step, err = m.planner.Evaluate()
	} else {
		v.step, err = m.planner.Train(m.compressing())
	}
	if err == nil {
		err = m.loadVariant(v)
	}
	if err != nil {
		return nil, err
	}
	m.variants[string(m.key)] = v
	return v, nil
}

func (m *Machine) loadVariant(v *variant) (err error) {
	if v.Executable, err = m.executor.Load(v.step.Program, m.tracer != nil); err != nil {
		return err
	}
	v.ports = m.bindings.portsOf(v.Externals)
	v.chatty = slices.ContainsFunc(v.step.Program, func(in *program.Instr) bool {
		return in.Op == program.Start && in.Phase != program.Sync && in.Collective.Scope != program.Partners
	})
	m.config.logger.Debug().Int("rank", m.Rank()).Int("instructions", len(v.step.Program)).
		Int("buckets", len(m.planner.Layout.Buckets)).Msg("compiled a program")
	return nil
}
