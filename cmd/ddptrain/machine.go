package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/app/huggingface"
	"github.com/lockstep/lockstep/internal/app/models"
	"github.com/lockstep/lockstep/internal/app/trainer"
)

const (
	manySteps = 1_000_000_000
	manyUnits = 1 << 20
)

// modelFlags name and size a model.
type modelFlags struct {
	models.Config
	// from is a Hugging Face folder, which then decides the model.
	from         string
	length, side int
	given        func(flag string) bool
}

// define offers the models that only take noise if there is no data.
func (m *modelFlags) define(f flags, hasData bool) {
	others := slices.DeleteFunc(models.Names(), func(name string) bool {
		return name == "mlp" || hasData && models.Config{Name: name}.Input() == models.Noise
	})
	f.choice(&m.Name, "model", "model", append([]string{"mlp"}, others...)...)
	f.count(&m.Width, "width", 0, 1, manyUnits, "units or channels of a layer (default: the model's)")
	f.count(&m.Depth, "depth", 0, 1, manyUnits, "layers or blocks (default: the model's)")
	f.count(&m.Batch, "batch", 0, 1, manyUnits, "samples on each rank at a time (default: the model's)")
	f.count(&m.length, "length", 0, 2, manyUnits, "tokens in a sample of text (default: the model's)")
	if hasData {
		f.path(&m.from, "from", "DIR", "Hugging Face folder of a Llama to fine-tune, in place of --model")
	} else {
		f.count(&m.side, "side", 0, 1, manyUnits, "height and width of an image (default: the model's)")
		f.count(&m.Heads, "heads", 0, 1, manyUnits, "attention heads of gpt (default 4)")
		f.path(&m.from, "from", "DIR", "folder whose config.json describes a Llama, in place of --model; its weights are not read")
	}
	f.BoolVar(&m.Recompute, "recompute", false, "compute each block's activations again in the backward pass, to save memory")
	_ = f.command.MarkFlagDirname("from") // fails only for a missing flag
	m.given = f.Changed
}

// check completes the Config from the other flags, without reading any file.
func (m *modelFlags) check() error {
	if m.from != "" {
		m.Name = "llama"
	}
	usual, err := models.Config{Name: m.Name}.Resolve()
	switch {
	case err != nil:
		return err
	case m.from != "" && slices.ContainsFunc([]string{"model", "width", "depth"}, m.given):
		return errors.New("--from decides the model: leave out --model, --width and --depth")
	case m.length > 0 && len(usual.Sample) != 1:
		return fmt.Errorf("%s reads no text, so it has no --length", m.Name)
	case m.side > 0 && len(usual.Sample) != 3:
		return fmt.Errorf("%s reads no images, so it has no --side", m.Name)
	case m.Heads > 0 && m.Name != "gpt":
		return errors.New("--heads is for --model gpt")
	case m.length > 0:
		m.Sample = []int{m.length}
	case m.side > 0:
		m.Sample = []int{usual.Sample[0], m.side, m.side}
	}
	return nil
}

// checkForNoise is check for a model that has no data to take its shape from.
func (m *modelFlags) checkForNoise() error {
	if err := m.check(); err != nil {
		return err
	}
	_, err := m.Resolve()
	return err
}

// config reads the folder, if there is one.
func (m *modelFlags) config() (models.Config, error) {
	if m.from == "" {
		return m.Config, nil
	}
	config, err := huggingface.ReadModel(m.from)
	config.Batch, config.Sample, config.Recompute = m.Batch, m.Sample, m.Recompute
	return config, err
}

// deviceFlags say where a machine computes.
type deviceFlags struct {
	device, precision string
	threads           int
}

func (d *deviceFlags) define(f flags) {
	f.choice(&d.device, "device", "where to compute", string(ddp.CPU), string(ddp.CUDA))
	f.choice(&d.precision, "precision", "of the operands of matrix products on a GPU", string(ddp.FullPrecision), string(ddp.TF32), string(ddp.BF16))
	f.count(&d.threads, "threads", 0, 1, 4096, "threads of each rank (default: the cores, shared among local ranks)")
}

func (d *deviceFlags) options() []ddp.Option {
	opts := []ddp.Option{ddp.WithDevice(ddp.Device(d.device)), ddp.WithPrecision(ddp.Precision(d.precision))}
	if d.threads > 0 {
		opts = append(opts, ddp.WithThreads(d.threads))
	}
	return opts
}

// machineFlags say how a machine plans its step.
type machineFlags struct {
	deviceFlags
	bucketCap       int64
	buckets         []string
	compression     trainer.Compression
	shard           string
	hybrid          bool
	activationLimit int64
	gatherLimit     int
	memoryBudget    float64
	given           func(flag string) bool
}

func (m *machineFlags) define(f flags) {
	m.deviceFlags.define(f)
	f.size(&m.bucketCap, "bucket-cap", "close a bucket at this size, as PyTorch does (default: automatic buckets)")
	f.StringArrayVar(&m.buckets, "bucket", nil, "one bucket, of the parameters whose names start with these comma-separated `PREFIXES`; repeat for each")
	f.choice(&m.compression.Method, "compress", "gradient compression", string(ddp.NoCompression), string(ddp.Float16), string(ddp.BFloat16), trainer.PowerSGD)
	f.count(&m.compression.Rank, "powersgd-rank", 4, 1, 1024, "rank of PowerSGD's factors")
	f.choice(&m.shard, "shard", "what to divide among the ranks", string(ddp.ShardNone), string(ddp.ShardOptimizer), string(ddp.ShardParams))
	f.BoolVar(&m.hybrid, "hybrid", false, "with --shard, divide within each host, and keep a whole copy on every host")
	f.count(&m.gatherLimit, "gather-limit", 2, 0, manyUnits, "with --shard params, the gathers in flight at once; 0 for no limit")
	f.amount(&m.memoryBudget, "memory-budget", "share by which overlapping may raise peak memory, such as 0.2")
	f.size(&m.activationLimit, "activation-limit", "recompute as many activations as it takes to keep a step's temporary values within this size")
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
	case m.hybrid && ddp.Sharding(m.shard) == ddp.ShardNone:
		return errors.New("--hybrid needs --shard")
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
	if m.hybrid {
		opts = append(opts, ddp.WithHybridSharding())
	}
	if m.activationLimit > 0 {
		opts = append(opts, ddp.WithActivationLimit(m.activationLimit))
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
