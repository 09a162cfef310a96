package engine

import (
	"encoding/binary"
	"math"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/optimizer"
	"github.com/lockstep/lockstep/internal/engine/solvers"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

// SolverConfig holds the optimizer in the plan, if there is one.
type SolverConfig struct {
	// Solver is what the user gave, and Optimizer its inside.
	Solver    gorgonia.Solver
	Optimizer *optimizer.Optimizer
	// ParamGroups has the optimizer's group of each parameter.
	ParamGroups []int

	attached  bool
	equipment *solvers.Equipment // for solvers outside the plan
}

// facts lists the optimizer's settings for the next step.
func (c *SolverConfig) facts() []string {
	if c.Optimizer == nil {
		return []string{"no optimizer in the plan"}
	}
	return c.Optimizer.Facts()
}

func (c *Config) attachOptimizer() error {
	if c.Optimizer == nil {
		return nil
	}
	err := c.Optimizer.Attach(c.Model.Params)
	c.attached = err == nil
	return err
}

// detachOptimizer comes when the machine is freed.
func (c *SolverConfig) detachOptimizer() {
	if c.attached {
		c.Optimizer.Detach()
	}
	if c.equipment != nil {
		c.equipment.Close()
	}
	c.attached, c.equipment = false, nil
}

// setRule gives a training run the optimizer's settings. It allocates nothing.
func (c *SolverConfig) setRule(args *program.Step) error {
	rules := c.Optimizer.Rules()
	args.Rule, args.Groups = rules[0], append(args.Groups[:0], rules[1:]...)
	return c.Optimizer.CheckSettings()
}

// appendRule appends the settings that setRule gave a run, in bytes that are the
// same on every architecture.
func (c *SolverConfig) appendRule(dst []byte, args *program.Step) []byte {
	for group := range 1 + len(args.Groups) {
		r := args.RuleOf(group)
		for _, x := range [...]float64{r.LearningRate, r.WeightDecay, r.Momentum, r.Beta1, r.Beta2, r.Epsilon, r.L1, r.L2, r.Batch, r.Clip, float64(r.Step)} {
			dst = binary.LittleEndian.AppendUint64(dst, math.Float64bits(x))
		}
	}
	return dst
}

// equipForSolver follows every training run. It gives the weights and gradients
// the engine through which Gorgonia's solvers then compute.
func (m *Machine) equipForSolver() {
	c := m.config
	if c.Optimizer == nil {
		if c.equipment == nil {
			c.equipment = solvers.NewEquipment(c.Model.Params, cpu.PoolOf(m.executor.Device))
		}
		c.equipment.Equip()
	} else if idle := c.Optimizer.Idle(); idle != nil {
		for _, g := range m.graphs {
			for _, param := range g.bindings.model.Config.Params {
				idle.Equip(param)
			}
		}
	}
}
