package ddp

import (
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/internal/engine/optimizer"
)

// WithOptimizer puts the update in the plan: RunAll then also steps the
// optimizer, bucket by bucket while later ones are still on the wire, and uses
// the gradients up. The solver's own Step changes no weight any more.
//
// It takes a new optimizer from package optim, or a new VanillaSolver, Momentum,
// AdamSolver, AdamW or RMSPropSolver from Gorgonia.
func WithOptimizer(solver gorgonia.Solver) Option {
	if ours, isOurs := solver.(*optim.Optimizer); isOurs {
		solver = (*optimizer.Optimizer)(ours)
	}
	return Option{func(c *engine.Config) {
		c.Require(solver != nil, "WithOptimizer: the optimizer is nil")
		c.Require(c.Solver == nil, "WithOptimizer: a machine has one optimizer; optim.WithGroup gives some parameters other settings")
		var err error
		c.Solver = solver
		c.Optimizer, c.ParamGroups, err = optimizer.ForPlan(solver, c.Model.Params)
		c.Require(err == nil, "WithOptimizer: %w", err)
	}}
}
