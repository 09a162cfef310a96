// Package trainer trains and applies the sample models, through the library's
// public API alone, even where an internal package would spare it a few lines.
package trainer

import (
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/app/data"
)

// Recipe is what decides the weights, apart from the data and the number of ranks.
type Recipe struct {
	Model string `json:"model"`
	Width int    `json:"width"`
	Depth int    `json:"depth"`
	Seed  uint64 `json:"seed"`
	// LoRA is the rank of the adapters, or 0 to train all weights.
	LoRA int `json:"lora,omitempty"`

	Epochs int `json:"epochs"`
	// A step is Accumulate runs, each of Batch samples on every rank.
	Batch      int `json:"batch"`
	Accumulate int `json:"accumulate"`

	Optimizer    string  `json:"optimizer"`
	LearningRate float64 `json:"learning_rate"`
	WeightDecay  float64 `json:"weight_decay"`
	// Clip bounds the gradient's norm, unless it is 0.
	Clip          float64     `json:"clip"`
	Compression   Compression `json:"compression"`
	SyncBatchNorm bool        `json:"sync_batch_norm"`
}

// Compression says how gradients are shrunk for the wire.
type Compression struct {
	// Method is PowerSGD or a ddp.Compression.
	Method string `json:"method"`
	// Rank is that of PowerSGD's factors.
	Rank int `json:"rank"`
}

// PowerSGD names the low-rank compression.
const PowerSGD = "powersgd"

// Option returns the machine's option. PowerSGD starts after plainSteps.
func (c Compression) Option(plainSteps int) ddp.Option {
	if c.Method == PowerSGD {
		return ddp.WithPowerSGD(c.Rank, plainSteps)
	}
	return ddp.WithCompression(ddp.Compression(c.Method))
}

// Settings describe one call of Train. Sizes, epochs and a learning rate of 0
// are chosen for the data, and so is the weight decay unless DecayGiven.
type Settings struct {
	Recipe
	DecayGiven bool
	// Length is the tokens in a sample of text.
	Length    int
	Recompute bool
	// From is the Hugging Face folder to start from, and Export the one to
	// write, with weights of ExportType. Either may be empty.
	From, Export, ExportType string
	// Data is a path, or empty for the embedded digits.
	Data    string
	Columns data.Options
	// Checkpoint is a folder that exists, or empty. It is saved to after each epoch, and
	// after every SaveEvery steps unless that is 0.
	Checkpoint string
	SaveEvery  int
	// StopAt ends the run at that step, unless it is 0.
	StopAt int
	// Trace is a file for a Chrome trace, or empty.
	Trace string
	// Machine holds the options that change no weight, such as threads.
	Machine []ddp.Option
}

const (
	momentum = 0.9
	// The first 1/warmupShare of a run raises the learning rate.
	warmupShare = 20
	// PowerSGD harms the first steps, whose gradients change fastest.
	plainSteps = 20
)

func (r Recipe) newOptimizer(params gorgonia.Nodes, totalSteps int) (*optim.Optimizer, error) {
	opts := []optim.Option{optim.WithWeightDecay(r.WeightDecay), optim.WithCosineSchedule(totalSteps/warmupShare, totalSteps, 0)}
	// Only the models of package nn have vectors: their norms' gains, and their biases.
	vectors := slices.DeleteFunc(slices.Clone(params), func(param *gorgonia.Node) bool { return param.Dims() > 1 })
	if r.WeightDecay > 0 && len(vectors) > 0 {
		opts = append(opts, optim.WithGroup(vectors, optim.WithWeightDecay(0)))
	}
	switch r.Optimizer {
	case "sgd":
		return optim.SGD(r.LearningRate, append(opts, optim.WithMomentum(momentum))...)
	case "adamw":
		return optim.AdamW(r.LearningRate, opts...)
	}
	return optim.Adam(r.LearningRate, opts...)
}

func (r Recipe) machineOptions() []ddp.Option {
	opts := []ddp.Option{ddp.WithSeed(r.Seed), r.Compression.Option(plainSteps)}
	if r.Clip > 0 {
		opts = append(opts, ddp.WithClipNorm(r.Clip))
	}
	if r.SyncBatchNorm {
		opts = append(opts, ddp.WithSyncBatchNorm())
	}
	return opts
}
