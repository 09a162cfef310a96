package main

import (
	"errors"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/app/models"
	"github.com/lockstep/lockstep/internal/app/trainer"
)

const (
	manySteps = 1_000_000_000
	manyUnits = 1 << 20
)

func (f flags) model(config *models.Config) {
	others := slices.DeleteFunc(models.Names(), func(name string) bool { return name == "mlp" })
	f.choice(&config.Name, "model", "model", append([]string{"mlp"}, others...)...)
	f.count(&config.Width, "width", 0, 1, manyUnits, "units or channels of a layer (default: the model's)")
	f.count(&config.Depth, "depth", 0, 1, manyUnits, "layers or blocks (default: the model's)")
	f.count(&config.Batch, "batch", 0, 1, manyUnits, "samples on each rank at a time (default: the model's)")
}

// deviceFlags say where a machine computes.
type deviceFlags struct {
	device  string
	threads int
}

func (d *deviceFlags) define(f flags) {
	f.choice(&d.device, "device", "where to compute", string(ddp.CPU), string(ddp.CUDA))
	f.count(&d.threads, "threads", 0, 1, 4096, "threads of each rank (default: the cores, shared among local ranks)")
}

func (d *deviceFlags) options() []ddp.Option {
	opts := []ddp.Option{ddp.WithDevice(ddp.Device(d.device))}
	if d.threads > 0 {
		opts = append(opts, ddp.WithThreads(d.threads))
	}
	return opts
}

// machineFlags say how a machine plans its step.
type machineFlags struct {
	deviceFlags
	bucketCap    int64
	buckets      []string
	compression  trainer.Compression
	shard        string
	gatherLimit  int
	memoryBudget float64
	given        func(flag string) bool
}

func (m *machineFlags) define(f flags) {
	m.deviceFlags.define(f)
	f.size(&m.bucketCap, "bucket-cap", "close a bucket at this size, as PyTorch does (default: automatic buckets)")
	f.StringArrayVar(&m.buckets, "bucket", nil, "one bucket, of the parameters whose names start with these comma-separated `PREFIXES`; repeat for each")
	f.choice(&m.compression.Method, "compress", "gradient compression", string(ddp.NoCompression), string(ddp.Float16), string(ddp.BFloat16), trainer.PowerSGD)
	f.count(&m.compression.Rank, "powersgd-rank", 4, 1, 1024, "rank of PowerSGD's factors")
	f.choice(&m.shard, "shard", "what to divide among the ranks", string(ddp.ShardNone), string(ddp.ShardOptimizer), string(ddp.ShardParams))
	f.count(&m.gatherLimit, "gather-limit", 2, 0, manyUnits, "with --shard params, the gathers in flight at once; 0 for no limit")
	f.amount(&m.memoryBudget, "memory-budget", "share by which overlapping may raise peak memory, such as 0.2")
	m.given = f.Changed
}

func (m *machineFlags) check() error {
	switch {
	case m.bucketCap > 0 && m.buckets != nil:
		return errors.New("--bucket-cap and --bucket are two ways to choose buckets: give one")
	case m.given("powersgd-rank") && m.compression.Method != trainer.PowerSGD:
		return errors.New("--powersgd-rank needs --compress powersgd")
	case m.compression.Method == trainer.PowerSGD && ddp.Sharding(m.shard) != ddp.ShardNone:
		return errors.New("--compress powersgd cannot be combined with --shard")
	case m.given("gather-limit") && ddp.Sharding(m.shard) != ddp.ShardParams:
		return errors.New("--gather-limit needs --shard params")
	}
	return nil
}

// options returns all but the compression, which is part of a training recipe.
func (m *machineFlags) options() []ddp.Option {
	opts := append(m.deviceFlags.options(), ddp.WithSharding(ddp.Sharding(m.shard)), ddp.WithMemoryBudget(m.memoryBudget))
	if m.given("gather-limit") {
		opts = append(opts, ddp.WithGatherLimit(m.gatherLimit))
	}
	if m.bucketCap > 0 {
		opts = append(opts, ddp.WithBucketCap(m.bucketCap))
	}
	if m.buckets != nil {
		groups := make([][]string, len(m.buckets))
		for i, prefixes := range m.buckets {
			groups[i] = strings.Split(prefixes, ",")
		}
		opts = append(opts, ddp.WithBuckets(groups...))
	}
	return opts
}

// steadyOptions are for a step in the middle of a run, with PowerSGD under way.
func (m *machineFlags) steadyOptions() []ddp.Option {
	return append(m.options(), m.compression.Option(0))
}
