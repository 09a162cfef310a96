package engine

import (
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/program"
)

// SolverConfig holds the optimizer in the plan, if there is one.
type SolverConfig struct {
	// Solver is what the user gave, and Optimizer its inside.
	Solver    gorgonia.Solver
	Optimizer state.Optimizer
}

// facts lists the optimizer's settings for the next step.
func (c *SolverConfig) facts() []string {
	if c.Optimizer == nil {
		return []string{"no optimizer in the plan"}
	}
	return []string{fmt.Sprintf("the optimizer %+v", c.Optimizer.Rule())}
}

func (c *SolverConfig) attachOptimizer() error {
	if c.Optimizer == nil {
		return nil
	}
	return c.Optimizer.Attach()
}

// detachOptimizer comes when the machine is freed.
func (c *SolverConfig) detachOptimizer() {}

// setRule gives a training run the optimizer's settings. It allocates nothing.
func (c *SolverConfig) setRule(args *program.Step) error {
	args.Rule = c.Optimizer.Rule()
	return nil
}
