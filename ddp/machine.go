// Package ddp trains a Gorgonia graph on many processes at once. NewMachine
// takes the place of gorgonia.NewTapeMachine; after each RunAll, every
// parameter's gradient is the mean over all ranks.
//
// A method that is called collective must be called by all ranks, in the same order.
package ddp

import (
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/internal/engine"
)

// Machine runs training steps of one graph. It is a gorgonia.VM, and like the
// others it is for one goroutine at a time.
type Machine engine.Machine

var _ gorgonia.VM = (*Machine)(nil)

func (m *Machine) inside() *engine.Machine { return (*engine.Machine)(m) }

// NewMachine compiles the graph for training params. The graph must hold the
// gradients from gorgonia.Grad or Backpropagate, unless WithLoss is given.
//
// It is collective: it checks that all ranks have the same model, and gives
// them rank 0's weights. With no launcher the world is this process alone.
func NewMachine(g *gorgonia.ExprGraph, params gorgonia.Nodes, opts ...Option) (*Machine, error) {
	m, err := engine.New(g, configure(params, opts))
	return (*Machine)(m), err
}

// AddGraph lets the machine run the same model at another batch size or length.
// params must match the first graph's in order, name, type and shape, and are
// given its tensors and gradients; frozen weights are matched by name. All graphs
// share the optimizer, the buckets and the memory for activations.
//
// It takes the options WithLoss, Keep and WithData. It is not collective.
func (m *Machine) AddGraph(g *gorgonia.ExprGraph, params gorgonia.Nodes, opts ...Option) error {
	c := configure(params, opts)
	c.Require(c.GraphOptions == len(opts), "AddGraph takes only WithLoss, Keep and WithData; the machine's other options hold for all its graphs")
	return m.inside().AddGraph(g, c)
}

// Use chooses the graph for the runs that follow: the one given to NewMachine,
// which is in use at first, or one given to AddGraph. Ranks may use different
// graphs in one step, unless they are tensor-parallel partners.
func (m *Machine) Use(g *gorgonia.ExprGraph) error { return m.inside().Use(g) }

// RunAll makes a training step: forward, backward, and the averaging of the
// gradients over all ranks. It is collective. Gradients add up from run to run
// until a solver uses them, as with gorgonia.BindDualValues.
func (m *Machine) RunAll() error { return m.inside().Run(engine.Synchronising) }

// Accumulate runs forward and backward, and adds to this rank's gradients without
// sending them; the next RunAll averages the total. It is collective only under
// ShardParams, WithSyncBatchNorm or WithTensorParallel.
func (m *Machine) Accumulate() error { return m.inside().Run(engine.Accumulating) }

// Evaluate runs only the forward pass, with dropout off and BatchNorm on its
// running statistics, which it leaves as they are. It is collective only under
// ShardParams or WithTensorParallel.
func (m *Machine) Evaluate() error { return m.inside().Run(engine.Evaluating) }

// GradNorm returns the gradients' global norm in the latest step, before
// clipping. It is NaN without WithClipNorm.
func (m *Machine) GradNorm() float64 { return m.inside().GradNorm() }

// SetWeight says how many samples this rank's next runs stand for, until it is
// set again; it starts at 1. The gradient is then the mean over ranks by weight,
// so a padded last batch, masked out of the loss, gives the exact global mean.
// With weight 0 the rank computes nothing and only takes part.
//
// Over K runs of Accumulate and RunAll, the gradient is K times the weighted
// mean over all of them; equal weights thus change nothing.
func (m *Machine) SetWeight(samples float64) error { return m.inside().SetWeight(samples) }

// Join is for a rank whose data has ended, and every rank must call it in the
// end. It takes part, with weight 0, in the steps of those that still have data,
// and returns when none has. After each step it calls afterStep, if that is not
// nil, which must do what the others do after RunAll: step the solver, as a rule.
func (m *Machine) Join(afterStep func() error) error { return m.inside().Join(afterStep) }

// Average returns the mean of each value over the ranks, each counting by its
// weight: its number of samples, say. A rank of weight 0 counts for nothing,
// whatever its values. It is collective.
func (m *Machine) Average(weight float64, values ...float64) ([]float64, error) {
	return m.inside().Average(weight, values)
}

// CheckReplicas compares, bit for bit, the weights and running statistics that
// all ranks should share, and names the first that differs. It is collective.
func (m *Machine) CheckReplicas() error { return m.inside().CheckReplicas() }

// SyncWeights makes every parameter's Value whole and current, until the next
// training run, which takes in any changes to it. It is collective.
//
// It is needed where the machine holds the weights: with WithSharding, with
// WithTensorParallel, and with WithOptimizer on a GPU. There a parameter's Value
// is otherwise an empty tensor (NaN for a scalar), and it has no Grad. Elsewhere
// SyncWeights does nothing.
func (m *Machine) SyncWeights() error { return m.inside().SyncWeights() }

// Rank returns this process's number, from 0.
func (m *Machine) Rank() int { return m.inside().Rank() }

// WorldSize returns the number of ranks.
func (m *Machine) WorldSize() int { return m.inside().WorldSize() }

// Group returns the ranks, for collectives of the caller's own.
func (m *Machine) Group() *allreduce.Group { return m.inside().Group() }

// Close frees the machine, and leaves its group open. Weights that the machine
// holds whole are handed back; for sharded or divided ones call SyncWeights first.
// It is collective only with WithTrace.
func (m *Machine) Close() error { return m.inside().Close() }

// Reset does nothing: every RunAll is a whole step. It is there for gorgonia.VM.
func (m *Machine) Reset() {}
