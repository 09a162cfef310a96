package ddp

import (
	"github.com/rs/zerolog"
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
)

// Option changes how a machine is built. Options that contradict each other
// are an error, and all ranks must give the same ones, apart from threads,
// logger and group.
type Option struct{ apply func(*config) }

// WithGroup trains on the given ranks, in place of allreduce.Default().
func WithGroup(group *allreduce.Group) Option {
	return Option{func(c *config) { c.group = group; c.require(group != nil, "WithGroup: the group is nil") }}
}

// WithLoss names the scalar to differentiate, so that no call of gorgonia.Grad
// is needed. Two machines can thus train two losses of one graph.
func WithLoss(cost *gorgonia.Node) Option {
	return Option{func(c *config) {
		c.require(cost != nil, "WithLoss: the loss is nil")
		c.require(c.model.Loss == nil || c.model.Loss == cost, "WithLoss: a machine has one loss; add the two together")
		c.model.Loss = cost
	}}
}

// Keep makes each node's Value valid after a run. Otherwise that holds only for
// the loss, the graph's other roots and the nodes given to gorgonia.Read.
func Keep(nodes ...*gorgonia.Node) Option {
	return Option{func(c *config) { c.model.Keep = append(c.model.Keep, nodes...) }}
}

// WithIgnored leaves parameters to each rank: they are not broadcast, and their
// gradients are neither averaged nor clipped.
func WithIgnored(params ...*gorgonia.Node) Option {
	return Option{func(c *config) { c.model.Ignored = append(c.model.Ignored, params...) }}
}

// WithFrozen names weights that are not trained, but are to be broadcast from
// rank 0 and saved in checkpoints.
func WithFrozen(nodes ...*gorgonia.Node) Option {
	return Option{func(c *config) { c.model.Frozen = append(c.model.Frozen, nodes...) }}
}

// WithBucketCap makes a bucket of each subgraph that split.Graph cuts at this
// many bytes, as PyTorch does. By default buckets follow from measured costs.
func WithBucketCap(bytes int64) Option {
	return Option{func(c *config) {
		c.require(bytes > 0, "WithBucketCap: the bucket cap is %d bytes, and may not be zero or negative", bytes)
		c.plan.ByCap, c.plan.Caps.Cap = true, bytes
	}}
}

// WithFirstBucketCap is WithBucketCap for the bucket nearest the output, whose
// cap is otherwise 1 MiB or the other cap, whichever is less.
func WithFirstBucketCap(bytes int64) Option {
	return Option{func(c *config) {
		c.require(bytes > 0, "WithFirstBucketCap: the first bucket's cap is %d bytes, and may not be zero or negative", bytes)
		c.plan.ByCap, c.plan.Caps.FirstCap = true, bytes
	}}
}

// WithBuckets makes a bucket of each group: the parameters whose names begin
// with one of its prefixes. Those in no group share one more bucket. It is an
// error for a prefix to match nothing, or a parameter to be in two groups.
func WithBuckets(groups ...[]string) Option {
	return Option{func(c *config) {
		c.require(len(groups) > 0, "WithBuckets: there are no groups")
		for i, group := range groups {
			c.require(len(group) > 0, "WithBuckets: group %d is empty", i)
		}
		c.plan.Prefixes = append(c.plan.Prefixes, groups...)
	}}
}

// WithoutOverlap communicates only while nothing is computed: by default in one
// all-reduce after the backward pass. It is the baseline for measuring overlap.
func WithoutOverlap() Option { return Option{func(c *config) { c.plan.Serial = true }} }

// WithMemoryBudget lets scheduling raise the peak of temporary memory by the
// given fraction, to hide more communication. The default is 0.
func WithMemoryBudget(fraction float64) Option {
	return Option{func(c *config) {
		c.require(fraction >= 0, "WithMemoryBudget: the budget is %v, and must be 0 or more", fraction)
		c.plan.Schedule.Budget = fraction
	}}
}

// WithOptimizer puts the update in the plan: RunAll then also steps the
// optimizer, bucket by bucket while later ones are still on the wire, and uses
// the gradients up. It must come from package optim.
func WithOptimizer(optimizer gorgonia.Solver) Option {
	return Option{func(c *config) {
		c.require(optimizer != nil, "WithOptimizer: the optimizer is nil")
		c.require(c.solver == nil, "WithOptimizer: a machine has one optimizer")
		c.solver = optimizer
	}}
}

// WithClipNorm scales the averaged gradients down so that their global L2 norm
// is at most limit, as PyTorch's clip_grad_norm_ does.
func WithClipNorm(limit float64) Option {
	return Option{func(c *config) {
		c.require(limit > 0, "WithClipNorm: the limit is %v, and must be above 0", limit)
		c.plan.ClipNorm = limit
	}}
}

// Compression is a type that gradients can travel in.
type Compression string

// The half types halve float32's traffic. Float16 is the more precise, and
// BFloat16 has float32's range.
const (
	NoCompression Compression = "none"
	Float16       Compression = "fp16"
	BFloat16      Compression = "bf16"
)

// WithCompression rounds gradients for the wire.
func WithCompression(compression Compression) Option {
	return Option{func(c *config) {
		wire, known := wireTypes[compression]
		c.require(known, "WithCompression: %q is not none, fp16 or bf16", compression)
		c.plan.Wire = wire
	}}
}

// WithPowerSGD sends each large gradient matrix as two factors of the given
// rank, and feeds the error back into the next step. The first warmupSteps steps
// are averaged in full.
func WithPowerSGD(rank, warmupSteps int) Option {
	return Option{func(c *config) {
		c.require(rank > 0 && warmupSteps >= 0, "WithPowerSGD: the rank (%d) must be 1 or more, and the warm-up (%d) 0 or more", rank, warmupSteps)
		c.plan.LowRank, c.warmup = rank, int64(warmupSteps)
	}}
}

// Sharding says what the ranks divide among them.
type Sharding string

// ShardOptimizer divides the optimizer's state and work. ShardParams divides
// the weights and gradients too, and gathers a bucket only while it is used.
const (
	ShardNone      Sharding = "none"
	ShardOptimizer Sharding = "optimizer"
	ShardParams    Sharding = "params"
)

// WithSharding divides training state among the ranks. It needs WithOptimizer,
// and the machine then holds the weights: see Machine.SyncWeights.
func WithSharding(sharding Sharding) Option {
	return Option{func(c *config) {
		mode, known := shardings[sharding]
		c.require(known, "WithSharding: %q is not none, optimizer or params", sharding)
		c.plan.Sharding = mode
	}}
}

// WithGatherLimit bounds the buckets that ShardParams holds whole at once. The
// default, 2, is the least that lets a gather overlap compute; 0 is no bound.
func WithGatherLimit(buckets int) Option {
	return Option{func(c *config) {
		c.require(buckets >= 0, "WithGatherLimit: the limit is %d, and must be 0 or more", buckets)
		c.plan.Schedule.GatherLimit, c.limitsGathers = buckets, true
	}}
}

// WithTensorParallel divides weight matrices, by columns or by rows, among each
// run of size consecutive ranks. Those ranks must be given the same batch, and
// act as one replica. Each weight must be the right operand of gorgonia.Mul and
// nothing else. It needs WithOptimizer, and the machine then holds the weights:
// see Machine.SyncWeights.
func WithTensorParallel(size int, columns, rows gorgonia.Nodes) Option {
	return Option{func(c *config) {
		c.require(size > 0, "WithTensorParallel: the size is %d, and must be 1 or more", size)
		c.require(len(columns)+len(rows) > 0, "WithTensorParallel: no weights are named")
		c.partners, c.plan.Columns, c.plan.Rows = size, columns, rows
	}}
}

// WithUnevenData allows Machine.SetWeight and Machine.Join, at the cost of one
// small collective before each step.
func WithUnevenData() Option { return Option{func(c *config) { c.plan.Uneven = true }} }

// WithSyncBatchNorm normalises with the statistics of all ranks' batches together.
func WithSyncBatchNorm() Option { return Option{func(c *config) { c.model.SyncBatchNorm = true }} }

// WithSeed seeds dropout and random nodes; the default is 0. Each replica and
// each step draws numbers of its own from it.
func WithSeed(seed uint64) Option { return Option{func(c *config) { c.seed = seed }} }

// WithThreads sets the threads that a rank computes on, which changes no result.
// The default is the cores divided among the host's ranks.
func WithThreads(threads int) Option {
	return Option{func(c *config) {
		c.require(threads > 0, "WithThreads: the count is %d, and must be 1 or more", threads)
		c.threads = threads
	}}
}

// Device is a kind of hardware.
type Device string

// CUDA needs the build tag gpu; each rank takes the GPU of its local rank.
const (
	CPU  Device = "cpu"
	CUDA Device = "cuda"
)

// WithDevice chooses the hardware; the default is CPU.
func WithDevice(device Device) Option {
	return Option{func(c *config) {
		c.require(device == CPU || device == CUDA, "WithDevice: %q is not cpu or cuda", device)
		c.device = device
	}}
}

// WithLogger takes the machine's warnings and debug messages. The default writes
// to standard error, from the level in DDP_LOG_LEVEL, or warnings only.
func WithLogger(logger zerolog.Logger) Option { return Option{func(c *config) { c.logger = logger }} }

// WithTrace records the first 16 runs of every rank. Close, which all ranks must
// then call, has rank 0 write them to path as a Chrome trace, for Perfetto.
func WithTrace(path string) Option {
	return Option{func(c *config) { c.tracePath = path; c.require(path != "", "WithTrace: the path is empty") }}
}

// WithoutFiniteCheck lets NaN and infinite gradients through: see NonFiniteError.
func WithoutFiniteCheck() Option { return Option{func(c *config) { c.plan.CheckFinite = false }} }
