package engine

import (
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/compile/bucketing"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/prim"
)

const defaultGatherLimit = 2

// PlanConfig holds the options that shape a plan.
type PlanConfig struct {
	Plan compile.Settings
	// Caps or Prefixes, if one is set, is the policy that chooses the cuts.
	Caps     bucketing.Cap
	Prefixes bucketing.Prefixes
	// Partners is the number of ranks that divide the tensor-parallel weights, which are Columns and Rows.
	Partners      int
	Columns, Rows gorgonia.Nodes
	// Hybrid keeps sharding within hosts.
	Hybrid bool
	// Warmup is the steps before PowerSGD compresses.
	Warmup        int64
	LimitsGathers bool
	// FixedLink, if not nil, stands for every measured link, and estimates for the
	// measured instructions. Tests set it, to get one plan on any machine.
	FixedLink *cost.Link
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
		plan.Optimizer, plan.Moments = true, c.Optimizer.Moments()
		method := c.Optimizer.Rule().Method
		plan.Squares = method == prim.Adam || method == prim.RMSProp
	}
	sharded, divided := plan.Sharding != distribute.ShardNone, len(c.Columns)+len(c.Rows) > 0
	byCap := c.Caps != bucketing.Cap{}
	if byCap {
		plan.Policy = c.Caps
	} else if c.Prefixes != nil {
		plan.Policy = c.Prefixes
	}
	c.Require(!byCap || c.Prefixes == nil, "WithBucketCap and WithBuckets contradict each other: choose one")
	c.Require(plan.LowRank == 0 || plan.Wire.IsFloat(), "WithPowerSGD and WithCompression contradict each other: choose one")
	c.Require(!sharded || plan.Optimizer, "WithSharding needs WithOptimizer: a solver outside the plan cannot work on shards")
	c.Require(!divided || plan.Optimizer, "WithTensorParallel needs WithOptimizer: a solver outside the plan cannot work on parts of weights")
	c.Require(sharded || !c.Hybrid, "WithHybridSharding needs WithSharding(ShardOptimizer) or WithSharding(ShardParams)")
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
		fmt.Sprintf("the bucket plan with caps %d and %d, groups %q and overlap %t", c.Caps.Cap, c.Caps.FirstCap, c.Prefixes, !plan.Serial),
		fmt.Sprintf("the plan with sharding %d, hybrid %t, tensor parallelism %d and gather limit %d", plan.Sharding, c.Hybrid, c.Partners, plan.Schedule.GatherLimit),
		fmt.Sprintf("the plan with gradients sent as %v, PowerSGD rank %d and warm-up %d", plan.Wire, plan.LowRank, c.Warmup),
		fmt.Sprintf("the plan with clipping at %v and the finite check %t", plan.ClipNorm, plan.CheckFinite),
		fmt.Sprintf("the plan with uneven data %t and the activation limit %d", plan.Uneven, plan.ActivationLimit),
	}
}
