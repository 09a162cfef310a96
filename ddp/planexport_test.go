package ddp

import (
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/engine"
)

// WithFixedCosts plans from estimates and the given link, in place of measurements. It changes no default.
func WithFixedCosts(link cost.Link) Option {
	return Option{func(c *engine.Config) { c.FixedLink = &link }}
}

// SimulatedProgram returns the training step that Simulate describes.
func SimulatedProgram(g *gorgonia.ExprGraph, params gorgonia.Nodes, cluster engine.Cluster, opts ...Option) (*compile.Program, error) {
	planning, err := engine.Simulate(g, configure(params, opts), cluster)
	if err != nil {
		return nil, err
	}
	return planning.First, nil
}
