package engine

import (
	"slices"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// variant is one of a machine's programs. Evaluation and training, before and
// after PowerSGD's warm-up, each have one for every combination of ops' modes
// that they meet. All share the machine's state.
type variant struct {
	*exec.Executable
	program *compile.Program
	ports   ports
	// alwaysCollective means that even a run that averages nothing needs the other replicas.
	alwaysCollective bool
}

// programs compiles each variant on first use.
type programs struct {
	planning *Planning
	bindings *bindings
	config   *Config
	variants map[string]*variant
	key      []byte // scratch for looking up a variant
	// args and moves are what the next run passes to its program.
	args  program.Step
	moves []int
}

func newPrograms(p *Planning, b *bindings, c *Config) (*programs, error) {
	ps := &programs{planning: p, bindings: b, config: c, variants: map[string]*variant{}, moves: make([]int, p.Model.Slots())}
	ps.setKey(false, p.compresses(0))
	_, err := ps.load(p.First)
	return ps, err
}

func (ps *programs) setKey(evaluate, compress bool) {
	kind := "train"
	if evaluate {
		kind = "evaluate"
	} else if compress {
		kind = "compress"
	}
	ps.key = ps.planning.Model.AppendModes(append(ps.key[:0], kind...))
}

// next returns the program for a run that follows so many steps.
func (ps *programs) next(evaluate bool, steps int64) (*variant, error) {
	p := ps.planning
	if err := p.Model.Moves(ps.moves); err != nil {
		return nil, err
	}
	ps.setKey(evaluate, p.compresses(steps))
	if v := ps.variants[string(ps.key)]; v != nil {
		return v, nil
	}
	var step *compile.Program
	var err error
	if evaluate {
		step, err = p.Evaluate()
	} else {
		step, err = p.Train(p.compresses(steps))
	}
	if err != nil {
		return nil, err
	}
	return ps.load(step)
}

// load prepares a program, and files it under the present key.
func (ps *programs) load(step *compile.Program) (*variant, error) {
	executable, err := ps.bindings.executor.Load(step.Program, ps.config.TracePath != "")
	if err != nil {
		return nil, err
	}
	var stages []int
	for _, stage := range step.Stages[1:] {
		stages = append(stages, stage.First)
	}
	if err := executable.Mark(stages); err != nil {
		return nil, err
	}
	v := &variant{Executable: executable, program: step, ports: ps.bindings.portsOf(executable.Externals)}
	v.alwaysCollective = slices.ContainsFunc(step.Program, func(in *program.Instr) bool {
		return in.Op == program.Start && in.Phase != program.Sync && in.Collective.Scope != program.Partners
	})
	ps.variants[string(ps.key)] = v
	ps.config.Logger.Debug().Int("rank", ps.config.Group.Rank()).Int("instructions", len(step.Program)).
		Int("buckets", len(ps.planning.Layout.Buckets)).Msg("compiled a program")
	return v, nil
}

// run runs a variant with the present arguments.
func (ps *programs) run(v *variant, kind exec.Kind) error {
	err := v.Run(&ps.args, kind, ps.moves)
	if o := ps.planning.observer; err == nil && v.program == o.program && kind.Sync && !kind.Idle {
		o.add(v.Executable)
	}
	return err
}
