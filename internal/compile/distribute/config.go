// Package distribute makes one rank's program part of a job. It lays gradients
// out in buckets and writes the plain training step, in which every rank checks,
// all-reduces, clips and updates every gradient. Each other feature is a rewrite
// of that step, in a file of its own: see Layout.Train.
package distribute

import (
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Sharding says what each rank holds only a part of.
type Sharding uint8

// Each mode shards all that the one before it does.
const (
	ShardNone Sharding = iota
	ShardOptimizer
	ShardParams
)

// Member is a rank's place in a scope.
type Member struct{ Rank, Size int }

// Config holds the choices that shape a distributed program.
type Config struct {
	DType  prim.DType
	Scopes [program.ScopeCount]Member
	// HostMemory means that the device takes the ops that only CPUs have.
	HostMemory bool
	// UnlikeCPUs means that the ranks' kernels may round differently.
	UnlikeCPUs bool
	// Optimizer puts the update in the program, with Moments values for each weight.
	Optimizer bool
	Moments   int
	// Squares means that one of the moments is a mean of squared gradients.
	Squares  bool
	Sharding Sharding
	// HostSizes, if not nil, has the number of ranks on each host, and keeps
	// sharding within hosts.
	HostSizes []int
	// Resident weights live in Layout.Weights, not in the user's tensors.
	Resident bool
	// Wire is the type that gradients travel in.
	Wire prim.DType
	// LowRank is PowerSGD's rank, or zero.
	LowRank     int
	ClipNorm    float64
	CheckFinite bool
	Uneven      bool
	// Serial puts every collective after the backward pass.
	Serial bool
}

// owners returns the ranks that divide among them what a scope would replicate.
func (c *Config) owners(scope program.Scope) program.Scope {
	switch {
	case len(c.HostSizes) < 2:
		return scope
	case scope == program.World:
		return program.LocalRanks
	}
	return program.LocalReplicas
}

// shardMultiple returns a number that the owners of a scope divide on every host.
func (c *Config) shardMultiple(scope program.Scope) int {
	if c.Sharding == ShardNone {
		return 1
	}
	if c.owners(scope) == scope {
		return c.Scopes[scope].Size
	}
	multiple := 1
	for _, ranks := range c.HostSizes {
		if scope == program.Replicas {
			ranks /= c.Scopes[program.Partners].Size
		}
		step := multiple
		for multiple%ranks != 0 {
			multiple += step
		}
	}
	return multiple
}

// Param is a trained parameter as this rank computes with it.
type Param struct {
	Name string
	Port *ir.Port
	// Ignored parameters are in no bucket.
	Ignored bool
	// Divided ones are a partner's part of a tensor-parallel matrix, along Axis.
	Divided bool
	Axis    int
	// Group is its group in the optimizer.
	Group int
	// Width is the length of a row, if rows are only ever looked up, and otherwise 0.
	Width int
	// Lazy tables have only those rows updated that some rank looked up.
	Lazy bool
	// Lookups, if not zero, makes a table's gradient travel by rows. It is how many
	// a rank usually looks up.
	Lookups int
	// Offset is its place in the flat order, set by NewLayout.
	Offset int
}

// Len returns the number of elements.
func (p *Param) Len() int { return p.Port.Buffer.Len }

// Scope returns the ranks that hold the same values of the parameter.
func (p *Param) Scope() program.Scope {
	if p.Divided {
		return program.Replicas
	}
	return program.World
}

// ByRows reports whether only the touched rows of the gradient are sent and cleared.
func (p *Param) ByRows() bool { return p.Lookups > 0 }

// HasGradient reports whether Layout.Gradients has room for the parameter.
func (p *Param) HasGradient() bool { return !p.Lazy || !p.ByRows() }
