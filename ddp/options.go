package ddp

import (
	"github.com/rs/zerolog"
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/engine"
)

// Option changes how a machine is built. Options that contradict each other
// are an error, and all ranks must give the same ones, apart from threads,
// logger and group.
type Option struct{ apply func(*engine.Config) }

func configure(params gorgonia.Nodes, opts []Option) *engine.Config {
	c := engine.NewConfig(params)
	c.NonFinite = func(rank int, param string) error { return &NonFiniteError{rank, param} }
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(c)
		}
	}
	return c
}

// WithGroup trains on the given ranks, in place of allreduce.Default().
func WithGroup(group *allreduce.Group) Option {
	return Option{func(c *engine.Config) { c.Group = group; c.Require(group != nil, "WithGroup: the group is nil") }}
}

// WithLoss names the scalar to differentiate, so that no call of gorgonia.Grad
// is needed. Two machines can thus train two losses of one graph.
func WithLoss(cost *gorgonia.Node) Option {
	return Option{func(c *engine.Config) {
		c.Require(cost != nil, "WithLoss: the loss is nil")
		c.Require(c.Model.Loss == nil || c.Model.Loss == cost, "WithLoss: a machine has one loss; add the two together")
		c.Model.Loss = cost
		c.GraphOptions++
	}}
}

// Keep makes each node's Value valid after a run. Otherwise that holds only for
// the loss, the graph's other roots and the nodes given to gorgonia.Read.
func Keep(nodes ...*gorgonia.Node) Option {
	return Option{func(c *engine.Config) { c.Model.Keep = append(c.Model.Keep, nodes...); c.GraphOptions++ }}
}

// WithIgnored leaves parameters to each rank: they are not broadcast, and their
// gradients are neither averaged nor clipped.
func WithIgnored(params ...*gorgonia.Node) Option {
	return Option{func(c *engine.Config) { c.Model.Ignored = append(c.Model.Ignored, params...) }}
}

// WithFrozen names weights that are not trained, but are to be broadcast from
// rank 0 and saved in checkpoints.
func WithFrozen(nodes ...*gorgonia.Node) Option {
	return Option{func(c *engine.Config) { c.Model.Frozen = append(c.Model.Frozen, nodes...) }}
}

// WithData says that inputs hold each rank's own data, even though they stay
// fixed while the batches change. Otherwise such an input is taken for a weight:
// it must be the same on all ranks, and checkpoints hold it.
func WithData(inputs ...*gorgonia.Node) Option {
	return Option{func(c *engine.Config) { c.Data = append(c.Data, inputs...); c.GraphOptions++ }}
}

// WithUnevenData allows Machine.SetWeight and Machine.Join, at the cost of one
// small collective before each step.
func WithUnevenData() Option { return Option{func(c *engine.Config) { c.Plan.Uneven = true }} }

// WithSyncBatchNorm normalises with the statistics of all ranks' batches together.
func WithSyncBatchNorm() Option {
	return Option{func(c *engine.Config) { c.Model.SyncBatchNorm = true }}
}

// WithSeed seeds dropout and random nodes; the default is 0. Each replica and
// each step draws numbers of its own from it.
func WithSeed(seed uint64) Option { return Option{func(c *engine.Config) { c.Seed = seed }} }

// WithThreads sets the threads that a rank computes on, which changes no result.
// The default is the cores divided among the host's ranks.
func WithThreads(threads int) Option {
	return Option{func(c *engine.Config) {
		c.Require(threads > 0, "WithThreads: the count is %d, and must be 1 or more", threads)
		c.Threads = threads
	}}
}

// WithLogger takes the machine's warnings and debug messages. The default writes
// to standard error, from the level in DDP_LOG_LEVEL, or warnings only.
func WithLogger(logger zerolog.Logger) Option {
	return Option{func(c *engine.Config) { c.Logger = logger }}
}

// WithTrace records the first 16 runs of every rank. Close, which all ranks must
// then call, has rank 0 write them to path as a Chrome trace, for Perfetto.
func WithTrace(path string) Option {
	return Option{func(c *engine.Config) { c.TracePath = path; c.Require(path != "", "WithTrace: the path is empty") }}
}

// WithoutFiniteCheck lets NaN and infinite gradients through: see NonFiniteError.
func WithoutFiniteCheck() Option {
	return Option{func(c *engine.Config) { c.Plan.CheckFinite = false }}
}
