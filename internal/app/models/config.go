// Package models builds the trainer's networks as Gorgonia graphs: five with
// its own ops, and four with package nn. At their default sizes they are the
// twins of those in bench/torch_models.py.
package models

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Limits that turn a slip of the keyboard into an error, not a dead machine.
const (
	maxDepth    = 1024
	maxSide     = 1 << 20
	maxElements = 1 << 31
)

// Vocabulary is the number of tokens of a language model: one for each byte.
const Vocabulary = 256

// Config names and sizes a model. Zero sizes take the benchmark's values.
type Config struct {
	Name                string
	Width, Depth, Batch int
	// Heads are those of gpt, and of a llama that is described by Llama.
	Heads int
	// Sample is the shape of one input: features, or channels, height and
	// width, or for a language model the number of tokens.
	Sample []int
	// Classes is 1 for a regression.
	Classes int
	Seed    uint64
	// Recompute marks each block for recomputation.
	Recompute bool

	// Llama replaces the benchmark's settings. LoRA is the rank of its adapters,
	// or 0. Pretrained leaves the weights that a file will give at zero.
	Llama      *Llama
	LoRA       int
	Pretrained bool
}

// Input is the kind of data that a model reads.
type Input uint8

// A model of Features reads an image as a flat list.
const (
	Features Input = iota
	Images
	Tokens
	// Noise is for the models that only benchmarks use.
	Noise
)

type family struct {
	input    Input
	defaults Config
	build    func(*builder)
}

var image = []int{1, 28, 28}

var families = map[string]family{
	"mlp":    {Features, Config{Width: 1024, Depth: 4, Batch: 128, Sample: image, Classes: 10}, mlp},
	"cnn":    {Images, Config{Width: 32, Depth: 2, Batch: 64, Sample: image, Classes: 10}, cnn},
	"resnet": {Images, Config{Width: 32, Depth: 3, Batch: 32, Sample: image, Classes: 10}, resnet},
	"gpt":    {Tokens, Config{Width: 256, Depth: 4, Batch: 8, Heads: 4, Sample: []int{128}, Classes: Vocabulary}, gpt},
	"lstm":   {Tokens, Config{Width: 256, Depth: 2, Batch: 32, Sample: []int{32}, Classes: Vocabulary}, lstm},

	"llama":     {Tokens, Config{Width: 512, Depth: 2, Batch: 2, Sample: []int{128}, Classes: 32_000}, withLayers(llama)},
	"encoder":   {Noise, Config{Width: 256, Depth: 2, Batch: 8, Sample: []int{128}, Classes: 4}, withLayers(encoder)},
	"mobilenet": {Images, Config{Width: 16, Depth: 5, Batch: 16, Sample: []int{3, 64, 64}, Classes: 10}, withLayers(mobilenet)},
	"recsys":    {Noise, Config{Width: 64, Depth: 2, Batch: 1024, Classes: 2}, withLayers(recsys)},
}

// Names lists the models, sorted.
func Names() []string { return slices.Sorted(maps.Keys(families)) }

// Input returns the kind of data that the named model reads.
func (c Config) Input() Input { return families[c.Name].input }

// Resolve fills in the defaults, and refuses sizes that cannot be built.
func (c Config) Resolve() (Config, error) {
	family, known := families[c.Name]
	if !known {
		return c, fmt.Errorf("there is no model %q: use one of %s", c.Name, strings.Join(Names(), ", "))
	}
	d := family.defaults
	c.Width, c.Depth = cmp.Or(c.Width, d.Width), cmp.Or(c.Depth, d.Depth)
	c.Batch, c.Classes = cmp.Or(c.Batch, d.Batch), cmp.Or(c.Classes, d.Classes)
	c.Heads = cmp.Or(c.Heads, d.Heads)
	if c.Sample == nil {
		c.Sample = d.Sample
	}
	switch {
	case c.Width < 2 || c.Width > maxSide:
		return c, fmt.Errorf("the width is %d: it must be from 2 to %d", c.Width, maxSide)
	case c.Depth < 1 || c.Depth > maxDepth:
		return c, fmt.Errorf("the depth is %d: it must be from 1 to %d", c.Depth, maxDepth)
	case c.Batch < 1 || c.Batch > maxSide:
		return c, fmt.Errorf("the batch is %d: it must be from 1 to %d", c.Batch, maxSide)
	case c.Name == "gpt" && (c.Width%c.Heads != 0 || c.Width == c.Heads):
		return c, fmt.Errorf("gpt has %d heads, so its width must be a multiple of %d from %d up, not %d", c.Heads, c.Heads, 2*c.Heads, c.Width)
	case c.Name == "encoder" && c.Width%headSize != 0:
		return c, fmt.Errorf("encoder has heads of %d, so its width must be a multiple of that, not %d", headSize, c.Width)
	case c.Name == "llama" && c.Llama == nil && c.Width%(2*headSize) != 0:
		return c, fmt.Errorf("llama has pairs of heads of %d, so its width must be a multiple of %d, not %d", headSize, 2*headSize, c.Width)
	case c.Recompute && !slices.Contains([]string{"gpt", "resnet", "llama", "encoder", "mobilenet"}, c.Name):
		return c, fmt.Errorf("%s has no blocks to recompute", c.Name)
	case family.input == Images && len(c.Sample) != 3:
		return c, fmt.Errorf("%s reads images, but a sample has shape %v: use the model mlp", c.Name, c.Sample)
	case c.Name == "cnn" && min(c.Sample[1], c.Sample[2])>>c.Depth == 0:
		return c, fmt.Errorf("cnn halves the image at each layer, so %d×%d is too small for depth %d", c.Sample[1], c.Sample[2], c.Depth)
	}
	return c, nil
}
