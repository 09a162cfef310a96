package ddp

import (
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/internal/engine/state"
)

// WithOptimizer puts the update in the plan: RunAll then also steps the
// optimizer, bucket by bucket while later ones are still on the wire, and uses
// the gradients up. It must come from package optim.
func WithOptimizer(optimizer gorgonia.Solver) Option {
	return Option{func(c *engine.Config) {
		c.Require(optimizer != nil, "WithOptimizer: the optimizer is nil")
		c.Require(c.Solver == nil, "WithOptimizer: a machine has one optimizer")
		c.Solver = optimizer
		if state.OfOptimizer != nil {
			if inside, ours := state.OfOptimizer(optimizer); ours {
				c.Optimizer = inside
			}
		}
		c.Require(c.Optimizer != nil, "WithOptimizer: a %T cannot be put in the plan or work on shards; "+
			"use an optimizer from package optim, or leave the option out and call the solver's Step", optimizer)
	}}
}
