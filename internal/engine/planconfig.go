package engine

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/planner"
)

const defaultGatherLimit = 2

// PlanConfig holds the options that shape a plan.
type PlanConfig struct {
	Plan planner.Settings
	// Partners is the number of ranks that divide tensor-parallel weights.
	Partners int
	// Warmup is the steps before PowerSGD compresses.
	Warmup        int64
	LimitsGathers bool
}

func defaultPlanConfig() PlanConfig {
	c := PlanConfig{Partners: 1}
	c.Plan.CheckFinite, c.Plan.Schedule.GatherLimit = true, defaultGatherLimit
	return c
}

// resolve refuses options that contradict each other, and derives what follows from the rest.
func (c *Config) resolve() error {
	plan := &c.Plan
	if c.Optimizer != nil {
		plan.Optimizer, plan.Moments = true, c.Optimizer.Rule().Moments()
	}
	sharded, divided := plan.Sharding != distribute.ShardNone, len(plan.Columns)+len(plan.Rows) > 0
	c.Require(!plan.ByCap || plan.Prefixes == nil, "WithBucketCap and WithBuckets contradict each other: choose one")
	c.Require(plan.LowRank == 0 || plan.Wire.IsFloat(), "WithPowerSGD and WithCompression contradict each other: choose one")
	c.Require(!sharded || plan.Optimizer, "WithSharding needs WithOptimizer and an optimizer from package optim: other solvers cannot work on shards")
	c.Require(!divided || plan.Optimizer, "WithTensorParallel needs WithOptimizer and an optimizer from package optim: other solvers cannot work on parts of weights")
	c.Require(!sharded || !divided, "WithSharding and WithTensorParallel cannot be combined")
	c.Require(plan.LowRank == 0 || !sharded && !divided, "WithPowerSGD cannot be combined with WithSharding or WithTensorParallel")
	c.Require(len(c.Model.Ignored) == 0 || !sharded && !divided, "WithIgnored cannot be combined with WithSharding or WithTensorParallel")
	c.Require(!c.LimitsGathers || plan.Sharding == distribute.ShardParams, "WithGatherLimit needs WithSharding(ShardParams)")
	plan.Resident = plan.Optimizer && (sharded || divided || c.CUDA)
	c.Model.Weighted = plan.Uneven
	return c.err
}

// facts lists the settings that ranks must share.
func (c *PlanConfig) facts() []string {
	plan := c.Plan
	return []string{
		fmt.Sprintf("the bucket plan with caps %d and %d, groups %q and overlap %t", plan.Caps.Cap, plan.Caps.FirstCap, plan.Prefixes, !plan.Serial),
		fmt.Sprintf("the plan with sharding %d, tensor parallelism %d and gather limit %d", plan.Sharding, c.Partners, plan.Schedule.GatherLimit),
		fmt.Sprintf("the plan with gradients sent as %v, PowerSGD rank %d and warm-up %d", plan.Wire, plan.LowRank, c.Warmup),
		fmt.Sprintf("the plan with clipping at %v and the finite check %t", plan.ClipNorm, plan.CheckFinite),
		fmt.Sprintf("the plan with uneven data %t", plan.Uneven),
	}
}
