// Package optim provides SGD, Adam, AdamW and lazy Adam with PyTorch's arithmetic
// and defaults. Each is a gorgonia.Solver, can be made part of a machine's plan
// with ddp.WithOptimizer, and can be saved by package checkpoint.
package optim

import (
	"errors"
	"fmt"
	"math"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/optimizer"
	"github.com/lockstep/lockstep/internal/prim"
)

// Optimizer updates one list of parameters. Make one with SGD, Adam, AdamW or
// LazyAdam, and use it from one goroutine at a time.
type Optimizer optimizer.Optimizer

var _ gorgonia.Solver = (*Optimizer)(nil)

// SGD returns stochastic gradient descent, as torch.optim.SGD.
func SGD(learningRate float64, opts ...Option) (*Optimizer, error) {
	return settings{name: "SGD", rule: prim.Rule{Method: prim.SGD, LearningRate: learningRate}}.build(opts)
}

// Adam returns torch.optim.Adam, whose weight decay is added to the gradient.
func Adam(learningRate float64, opts ...Option) (*Optimizer, error) {
	return settings{name: "Adam", rule: adamRule(learningRate)}.build(opts)
}

// AdamW returns torch.optim.AdamW, whose weight decay shrinks the weights
// directly and is 0.01 unless set.
func AdamW(learningRate float64, opts ...Option) (*Optimizer, error) {
	rule := adamRule(learningRate)
	rule.Decoupled, rule.WeightDecay = true, 0.01
	return settings{name: "AdamW", rule: rule}.build(opts)
}

// LazyAdam is Adam for models with large tables. Of a parameter that the graph
// reads only by looking up rows, a step updates just the rows that some rank
// looked up, as torch.optim.SparseAdam does. It works only with ddp.WithOptimizer.
func LazyAdam(learningRate float64, opts ...Option) (*Optimizer, error) {
	return settings{name: "LazyAdam", lazy: true, rule: adamRule(learningRate)}.build(opts)
}

func adamRule(learningRate float64) prim.Rule {
	return prim.Rule{Method: prim.Adam, LearningRate: learningRate, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8}
}

func (s settings) build(opts []Option) (*Optimizer, error) {
	groups, err := s.resolve(opts)
	if err != nil {
		return nil, named(err)
	}
	return (*Optimizer)(optimizer.New("optim."+s.name, groups, s.lazy)), nil
}

func (o *Optimizer) inside() *optimizer.Optimizer { return (*optimizer.Optimizer)(o) }

// Step updates the parameters from their gradients, then zeroes the gradients.
// As with Gorgonia's solvers, every call must list the same parameters in the
// same order. An error changes nothing. Step does nothing once the optimizer
// was given to ddp.WithOptimizer, since RunAll has then made the update.
func (o *Optimizer) Step(params []gorgonia.ValueGrad) error { return named(o.inside().Step(params)) }

// Steps returns the number of updates so far.
func (o *Optimizer) Steps() int64 { return o.inside().Steps() }

// LearningRate returns the rate of the next step, with the schedule applied,
// for the parameters that are in no group.
func (o *Optimizer) LearningRate() float64 { return o.inside().Rule().LearningRate }

// SetLearningRate replaces the rate from the next step on; a schedule scales
// the new rate, and a group's own rate changes in proportion. All ranks must set
// the same one. Checkpoints keep it.
func (o *Optimizer) SetLearningRate(rate float64) error {
	if err := checkAmount("learning rate", rate); err != nil {
		return named(err)
	}
	o.inside().SetLearningRate(rate)
	return nil
}

func named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("optim: %w", err)
}

func checkAmount(what string, x float64) error {
	if !(x >= 0) || math.IsInf(x, 0) {
		return fmt.Errorf("%s %v must be finite and not negative", what, x)
	}
	return nil
}

// apply changes the settings by the options, and checks them together.
func (s *settings) apply(opts []Option) error {
	var err error
	for _, opt := range opts {
		err = errors.Join(err, opt(s))
	}
	// A group may turn off the momentum that it inherits.
	if s.rule.Nesterov && s.rule.Momentum == 0 && !s.inherits {
		err = errors.Join(err, errors.New("WithNesterov needs WithMomentum above 0"))
	}
	return errors.Join(err, checkAmount("learning rate", s.rule.LearningRate))
}
