package models

import (
	"fmt"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
)

// Model is a forward graph and the buffers of its one batch. A classifier
// makes one prediction for a sample, and a language model one for each token;
// "position" counts them.
type Model struct {
	Config
	Graph *G.ExprGraph
	// Params are trained, and Frozen are the weights that LoRA leaves alone.
	Params, Frozen G.Nodes
	// Tokens is a llama's input.
	Tokens *G.Node
	// Logits has a row for each prediction, and Loss is their cross-entropy.
	Logits, Loss *G.Node
	// BatchNorm says that the samples of a batch affect each other.
	BatchNorm bool
	Positions int
	// Columns and Rows are the weights of pairs of layers that tensor
	// parallelism can divide: the first by columns, the second by rows.
	Columns, Rows G.Nodes

	params   *nn.Params
	inputs   G.Nodes
	features []float32
	tokens   []int
	// The models of package nn have classes and one weight for all of them. The
	// others have one-hot targets, or in a regression numbers with a weight each.
	classes          []int
	targets, weights []float32
	loss             G.Value
	// randomize fills an input that is not uniform noise.
	randomize func(*rand.Rand)
	// positionMajor puts the rows of one position together, not of one sample.
	positionMajor bool
}

// New builds a model, with initial weights that depend on the seed alone.
func New(c Config) (*Model, error) {
	return assemble(c, nn.NewParams(G.NewGraph(), tensor.Float32, c.Seed), nil)
}

// Resized returns the model for another batch or sample shape, to be added to
// the first's machine. Its loss is still divided by the first's batch, so that
// a sample counts the same in both.
func (m *Model) Resized(batch int, sample []int) (*Model, error) {
	c := m.Config
	c.Batch, c.Sample = batch, sample
	return assemble(c, m.params.In(G.NewGraph()), m)
}

func assemble(c Config, params *nn.Params, first *Model) (*Model, error) {
	c, err := c.Resolve()
	if err != nil {
		return nil, err
	}
	b := &builder{Model: &Model{Config: c, Graph: params.Graph(), params: params, Positions: 1}, first: first, random: rand.New(rand.NewPCG(c.Seed, 0))}
	if err := b.trace(); err != nil {
		return nil, err
	}
	if err := b.checkSize(); err != nil {
		return nil, err
	}
	for _, leaf := range b.leaves {
		value := tensor.New(tensor.WithShape(leaf.node.Shape().Clone()...), leaf.backing())
		if err := G.Let(leaf.node, value); err != nil {
			return nil, fmt.Errorf("binding %s: %w", leaf.node.Name(), err)
		}
		if !slices.Contains(b.Params, leaf.node) {
			b.inputs = append(b.inputs, leaf.node)
		}
	}
	return b.Model, nil
}

// Options tell a machine which node is the loss, and that no input is a weight,
// even one that seldom changes.
func (m *Model) Options() []ddp.Option {
	return []ddp.Option{ddp.WithLoss(m.Loss), ddp.WithData(m.inputs...)}
}

// ParamCount returns the number of trained values.
func (m *Model) ParamCount() int { return Count(m.Params) }

// Count returns the number of values in some parameters.
func Count(params G.Nodes) (count int) {
	for _, param := range params {
		count += param.Shape().TotalSize()
	}
	return count
}

// Features returns a classifier's input for one sample, to be filled.
func (m *Model) Features(sample int) []float32 {
	size := len(m.features) / m.Batch
	return m.features[sample*size:][:size]
}

// SetToken sets one input of a language model.
func (m *Model) SetToken(sample, position, token int) { m.tokens[m.row(sample, position)] = token }

// SetTarget sets the right answer of one prediction. The loss is the mean over
// a full batch's rows of weight times cross-entropy, so weight 0 masks a row of padding.
// All other rows of a batch must have the same weight.
func (m *Model) SetTarget(sample, position, class int, weight float32) {
	if m.classes != nil {
		m.classes[m.row(sample, position)] = nn.Ignored
		if weight > 0 {
			m.classes[m.row(sample, position)], m.weights[0] = class, weight
		}
		return
	}
	row := m.targets[m.row(sample, position)*m.Classes:][:m.Classes]
	clear(row)
	row[class] = weight
}

// SetNumber is SetTarget for a regression.
func (m *Model) SetNumber(sample int, number, weight float32) {
	m.targets[sample], m.weights[sample] = number, weight
}

// Scores returns one prediction's logits. The machine must keep m.Logits.
func (m *Model) Scores(sample, position int) []float32 {
	return m.Logits.Value().(*tensor.Dense).Float32s()[m.row(sample, position)*m.Classes:][:m.Classes]
}

// LastLoss returns the loss of the latest run.
func (m *Model) LastLoss() float64 { return float64(m.loss.Data().(float32)) }

// Randomize fills the batch with noise.
func (m *Model) Randomize(random *rand.Rand) {
	for i := range m.features {
		m.features[i] = float32(random.NormFloat64())
	}
	if m.randomize != nil {
		m.randomize(random)
	} else {
		for i := range m.tokens {
			m.tokens[i] = random.IntN(m.Classes)
		}
	}
	for sample := range m.Batch {
		for position := range m.Positions {
			m.SetTarget(sample, position, random.IntN(m.Classes), 1)
		}
	}
}

func (m *Model) row(sample, position int) int {
	if m.positionMajor {
		return position*m.Batch + sample
	}
	return sample*m.Positions + position
}
