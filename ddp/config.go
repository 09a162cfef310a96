package ddp

import (
	"fmt"
	"os"

	"github.com/rs/zerolog"
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/planner"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

const defaultGatherLimit = 2

var (
	// The planner reads any full float type as the parameters' own.
	wireTypes = map[Compression]prim.DType{NoCompression: prim.Float32, Float16: prim.Float16, BFloat16: prim.BFloat16}
	shardings = map[Sharding]distribute.Sharding{
		ShardNone: distribute.ShardNone, ShardOptimizer: distribute.ShardOptimizer, ShardParams: distribute.ShardParams,
	}
)

// config is what the options add up to.
type config struct {
	model         importer.Config
	plan          planner.Settings
	group         *allreduce.Group
	solver        gorgonia.Solver
	optimizer     state.Optimizer
	partners      int
	warmup        int64
	limitsGathers bool
	seed          uint64
	threads       int
	device        Device
	logger        zerolog.Logger
	tracePath     string
	err           error
}

// require keeps the first complaint.
func (c *config) require(holds bool, format string, args ...any) {
	if !holds && c.err == nil {
		c.err = fmt.Errorf(format, args...)
	}
}

func configure(params gorgonia.Nodes, opts []Option) *config {
	c := &config{partners: 1, device: CPU}
	c.logger, _ = environ.Logger(os.Getenv) // joining a group reports a malformed level
	c.model.Params, c.plan.CheckFinite, c.plan.Schedule.GatherLimit = params, true, defaultGatherLimit
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(c)
		}
	}
	if c.solver != nil {
		c.openOptimizer()
	}
	plan := &c.plan
	sharded, divided := plan.Sharding != distribute.ShardNone, len(plan.Columns)+len(plan.Rows) > 0
	c.require(!plan.ByCap || plan.Prefixes == nil, "WithBucketCap and WithBuckets contradict each other: choose one")
	c.require(plan.LowRank == 0 || plan.Wire.IsFloat(), "WithPowerSGD and WithCompression contradict each other: choose one")
	c.require(!sharded || plan.Optimizer, "WithSharding needs WithOptimizer and an optimizer from package optim: other solvers cannot work on shards")
	c.require(!divided || plan.Optimizer, "WithTensorParallel needs WithOptimizer and an optimizer from package optim: other solvers cannot work on parts of weights")
	c.require(!sharded || !divided, "WithSharding and WithTensorParallel cannot be combined")
	c.require(plan.LowRank == 0 || !sharded && !divided, "WithPowerSGD cannot be combined with WithSharding or WithTensorParallel")
	c.require(len(c.model.Ignored) == 0 || !sharded && !divided, "WithIgnored cannot be combined with WithSharding or WithTensorParallel")
	c.require(!c.limitsGathers || plan.Sharding == distribute.ShardParams, "WithGatherLimit needs WithSharding(ShardParams)")
	plan.Resident = plan.Optimizer && (sharded || divided || c.device != CPU)
	c.model.Weighted = plan.Uneven
	return c
}

func (c *config) openOptimizer() {
	if state.OfOptimizer != nil {
		if optimizer, ours := state.OfOptimizer(c.solver); ours {
			c.optimizer, c.plan.Optimizer, c.plan.Moments = optimizer, true, optimizer.Rule().Moments()
		}
	}
	c.require(c.optimizer != nil, "WithOptimizer: a %T cannot be put in the plan or work on shards; "+
		"use an optimizer from package optim, or leave the option out and call the solver's Step", c.solver)
}

// newPlanner compiles the graph for one rank of a world.
func (c *config) newPlanner(g *gorgonia.ExprGraph, rank, world int, fuseAttention bool) (*planner.Planner, error) {
	c.require(c.err != nil || world%c.partners == 0, "WithTensorParallel: %d ranks do not divide into groups of %d", world, c.partners)
	if c.err != nil {
		return nil, c.err
	}
	c.plan.Scopes[program.World] = distribute.Member{Rank: rank, Size: world}
	c.plan.Scopes[program.Replicas] = distribute.Member{Rank: rank / c.partners, Size: world / c.partners}
	c.plan.Scopes[program.Partners] = distribute.Member{Rank: rank % c.partners, Size: c.partners}
	c.model.Replicas, c.plan.FuseAttention = world/c.partners, fuseAttention
	model, err := importer.Analyse(g, c.model)
	if err != nil {
		return nil, err
	}
	return planner.New(model, c.plan)
}
