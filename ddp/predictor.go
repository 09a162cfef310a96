package ddp

import (
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/engine/serve"
	"github.com/lockstep/lockstep/internal/engine/state"
)

// Weights is where a Predictor or a Generator reads its weights, by name:
// Machine.Weights, or checkpoint.Weights for a file.
type Weights = state.Source

// Weights stands for the machine's weights and BatchNorm statistics as they are
// when a predictor reads them. That must not be while the machine runs, and is
// collective under ShardParams or WithTensorParallel.
func (m *Machine) Weights() Weights { return m.inside().CopyWeights }

// Predictor runs a graph forward, with dropout off and BatchNorm on its running
// statistics. It needs no loss and no other rank, and holds no gradients. Any
// number of goroutines may use it at once, on one copy of the weights.
type Predictor struct{ inside *serve.Predictor }

// NewPredictor compiles what outputs need of their graph. Every input node that
// is not among inputs is a weight, which it copies from weights or, if that is nil,
// from the node. Later training does not reach the copy; see Load.
//
// Of the options, it heeds WithThreads, WithDevice, WithPrecision, WithSeed and WithLogger.
func NewPredictor(inputs, outputs gorgonia.Nodes, weights Weights, opts ...Option) (*Predictor, error) {
	config, err := configure(nil, opts).Serving()
	if err != nil {
		return nil, of("predictor", err)
	}
	inside, err := serve.NewPredictor(inputs, outputs, weights, config)
	if err != nil {
		return nil, of("predictor", err)
	}
	return &Predictor{inside}, nil
}

// of says whose error it is.
func of(owner string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("ddp %s: %w", owner, err)
}

// Run takes a value for each input, of its node's type and shape, and returns a
// new tensor for each output.
func (p *Predictor) Run(inputs ...tensor.Tensor) ([]*tensor.Dense, error) {
	outputs, err := p.inside.Run(inputs)
	return outputs, of("predictor", err)
}

// Load replaces the weights. Runs that have begun finish on the old ones, and if
// it fails, nothing changes.
func (p *Predictor) Load(weights Weights) error { return of("predictor", p.inside.Load(weights)) }

// Close waits for the runs that have begun, and frees the predictor.
func (p *Predictor) Close() error { return of("predictor", p.inside.Close()) }

// LanguageModel builds a model's ordinary graph for one sequence of a given
// length: tokens are tensor.Int [1, length], and logits [1, length, vocabulary]
// or [length, vocabulary]. Weights must have the same names at every length.
type LanguageModel func(length int) (tokens, logits *gorgonia.Node, err error)

// Generator continues sequences of tokens. It keeps the keys and values of every
// causal nn.Attention, so that a new token costs one position's work. Any number
// of goroutines may use it at once, each with sequences of its own.
type Generator struct{ inside *serve.Generator }

// NewGenerator calls model for two short lengths, and compiles it for sequences of
// up to maxLength tokens. Weights and options are as for NewPredictor.
//
// The model may look at other positions only through nn.Attention with Causal,
// nn.Rotary and nn.Positions. It is tried with the cache and without, and refused
// if the logits differ.
func NewGenerator(model LanguageModel, maxLength int, weights Weights, opts ...Option) (*Generator, error) {
	config, err := configure(nil, opts).Serving()
	if err != nil {
		return nil, of("generator", err)
	}
	inside, err := serve.NewGenerator(serve.Model(model), maxLength, weights, config)
	if err != nil {
		return nil, of("generator", err)
	}
	return &Generator{inside}, nil
}

// Greedy returns the n tokens that follow the prompt, each the likeliest. It ends
// early with any token of stop.
func (g *Generator) Greedy(prompt []int, n int, stop ...int) ([]int, error) {
	tokens, err := g.inside.Greedy(prompt, n, stop)
	return tokens, of("generator", err)
}

// NewSequence starts an empty sequence, for choosing tokens in a way of your own.
func (g *Generator) NewSequence() *Sequence { return &Sequence{g.inside.NewSequence()} }

// Load replaces the weights. Sequences that have begun keep the old ones, and if
// it fails, nothing changes.
func (g *Generator) Load(weights Weights) error { return of("generator", g.inside.Load(weights)) }

// Close waits for the steps that have begun, and frees the generator.
func (g *Generator) Close() error { return of("generator", g.inside.Close()) }

// Sequence is the cache of the tokens so far. It is for one goroutine at a time.
type Sequence struct{ inside *serve.Sequence }

// Append adds tokens, and returns the logits of the one to follow them. If it
// fails, the sequence is as it was.
func (s *Sequence) Append(tokens ...int) (logits []float64, err error) {
	logits, err = s.inside.Append(tokens)
	return logits, of("generator", err)
}

// Len returns the number of tokens so far.
func (s *Sequence) Len() int { return s.inside.Len() }
