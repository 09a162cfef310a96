package ddp

import (
	"math"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/internal/prim"
)

var (
	// The compiler reads any full float type as the parameters' own.
	wireTypes = map[Compression]prim.DType{NoCompression: prim.Float32, Float16: prim.Float16, BFloat16: prim.BFloat16}
	shardings = map[Sharding]distribute.Sharding{
		ShardNone: distribute.ShardNone, ShardOptimizer: distribute.ShardOptimizer, ShardParams: distribute.ShardParams,
	}
)

// WithBucketCap cuts the graph where split.Graph does at this many bytes, which
// is PyTorch's rule. By default the cuts follow from measured costs.
func WithBucketCap(bytes int64) Option {
	return Option{func(c *engine.Config) {
		c.Require(bytes > 0, "WithBucketCap: the bucket cap is %d bytes, and may not be zero or negative", bytes)
		c.Caps.Cap = bytes
	}}
}

// WithFirstBucketCap is WithBucketCap for the bucket nearest the output, whose
// cap is otherwise 1 MiB or the other cap, whichever is less.
func WithFirstBucketCap(bytes int64) Option {
	return Option{func(c *engine.Config) {
		c.Require(bytes > 0, "WithFirstBucketCap: the first bucket's cap is %d bytes, and may not be zero or negative", bytes)
		c.Caps.FirstCap = bytes
	}}
}

// WithBuckets makes a bucket of each group: the parameters whose names begin
// with one of its prefixes. Those in no group share one more bucket. It is an
// error for a prefix to match nothing, or a parameter to be in two groups.
func WithBuckets(groups ...[]string) Option {
	return Option{func(c *engine.Config) {
		c.Require(len(groups) > 0, "WithBuckets: there are no groups")
		for i, group := range groups {
			c.Require(len(group) > 0, "WithBuckets: group %d is empty", i)
		}
		c.Prefixes = append(c.Prefixes, groups...)
	}}
}

// WithoutOverlap communicates only while nothing is computed: by default in one
// all-reduce after the backward pass. It is the baseline for measuring overlap.
func WithoutOverlap() Option { return Option{func(c *engine.Config) { c.Plan.Serial = true }} }

// WithMemoryBudget lets scheduling raise the peak of temporary memory by the
// given fraction, to hide more communication. The default is 0.
func WithMemoryBudget(fraction float64) Option {
	return Option{func(c *engine.Config) {
		c.Require(fraction >= 0, "WithMemoryBudget: the budget is %v, and must be 0 or more", fraction)
		c.Plan.Schedule.Budget = fraction
	}}
}

// WithActivationLimit keeps the temporary values of a training step, most of which
// are activations, within so many bytes. The backward pass then computes again
// what the forward pass could not keep, which changes no bit of the result. It
// is an error, which names the least that is possible, if the limit cannot be met.
func WithActivationLimit(bytes int64) Option {
	return Option{func(c *engine.Config) {
		c.Require(bytes > 0, "WithActivationLimit: the limit is %d bytes, and must be above 0", bytes)
		c.Plan.ActivationLimit = int(min(bytes, math.MaxInt))
	}}
}

// WithClipNorm scales the averaged gradients down so that their global L2 norm
// is at most limit, as PyTorch's clip_grad_norm_ does.
func WithClipNorm(limit float64) Option {
	return Option{func(c *engine.Config) {
		c.Require(limit > 0, "WithClipNorm: the limit is %v, and must be above 0", limit)
		c.Plan.ClipNorm = limit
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
	return Option{func(c *engine.Config) {
		wire, known := wireTypes[compression]
		c.Require(known, "WithCompression: %q is not none, fp16 or bf16", compression)
		c.Plan.Wire = wire
	}}
}

// WithPowerSGD sends each large gradient matrix as two factors of the given
// rank, and feeds the error back into the next step. The first warmupSteps steps
// are averaged in full.
func WithPowerSGD(rank, warmupSteps int) Option {
	return Option{func(c *engine.Config) {
		c.Require(rank > 0 && warmupSteps >= 0, "WithPowerSGD: the rank (%d) must be 1 or more, and the warm-up (%d) 0 or more", rank, warmupSteps)
		c.Plan.LowRank, c.Warmup = rank, int64(warmupSteps)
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
	return Option{func(c *engine.Config) {
		mode, known := shardings[sharding]
		c.Require(known, "WithSharding: %q is not none, optimizer or params", sharding)
		c.Plan.Sharding = mode
	}}
}

// WithHybridSharding keeps WithSharding within each host: every host holds one
// whole copy of the state, divided among its ranks. Weights then never cross the
// network, which carries only what it does in plain training.
func WithHybridSharding() Option { return Option{func(c *engine.Config) { c.Hybrid = true }} }

// WithGatherLimit bounds the buckets that ShardParams holds whole at once. The
// default, 2, is the least that lets a gather overlap compute; 0 is no bound.
func WithGatherLimit(buckets int) Option {
	return Option{func(c *engine.Config) {
		c.Require(buckets >= 0, "WithGatherLimit: the limit is %d, and must be 0 or more", buckets)
		c.Plan.Schedule.GatherLimit, c.LimitsGathers = buckets, true
	}}
}

// WithTensorParallel divides weight matrices, by columns or by rows, among each
// run of size consecutive ranks. Those ranks must be given the same batch, and
// act as one replica. Each weight must be the right operand of gorgonia.Mul, or the
// weight of nn.Linear, and nothing else. Columns and rows are those of the matrix
// as it is stored. It needs WithOptimizer, and the machine then holds the weights:
// see Machine.SyncWeights.
func WithTensorParallel(size int, columns, rows gorgonia.Nodes) Option {
	return Option{func(c *engine.Config) {
		c.Require(size > 0, "WithTensorParallel: the size is %d, and must be 1 or more", size)
		c.Require(len(columns)+len(rows) > 0, "WithTensorParallel: no weights are named")
		c.Partners, c.Columns, c.Rows = size, columns, rows
	}}
}
