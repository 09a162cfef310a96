// Package optim provides SGD, Adam and AdamW with PyTorch's arithmetic and
// defaults. Each is a gorgonia.Solver for any VM, can be made part of a
// machine's plan with ddp.WithOptimizer, and can be saved by package checkpoint.
package optim

import (
	"errors"
	"fmt"
	"math"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
)

// Optimizer updates one list of parameters. Make one with SGD, Adam or AdamW,
// and use it from one goroutine at a time.
type Optimizer struct {
	settings
	progress state.Progress
	attached bool

	slots   []slot
	ordered bool // the slots follow Step's list; restored ones do not until the first Step
	update  update
	pool    *workers.Pool
}

var _ gorgonia.Solver = (*Optimizer)(nil)

// SGD returns stochastic gradient descent, as torch.optim.SGD.
func SGD(learningRate float64, opts ...Option) (*Optimizer, error) {
	return newOptimizer(prim.Rule{Method: prim.SGD, LearningRate: learningRate}, opts)
}

// Adam returns torch.optim.Adam, whose weight decay is added to the gradient.
func Adam(learningRate float64, opts ...Option) (*Optimizer, error) {
	return newOptimizer(adamRule(learningRate), opts)
}

// AdamW returns torch.optim.AdamW, whose weight decay shrinks the weights
// directly and is 0.01 unless set.
func AdamW(learningRate float64, opts ...Option) (*Optimizer, error) {
	rule := adamRule(learningRate)
	rule.Decoupled, rule.WeightDecay = true, 0.01
	return newOptimizer(rule, opts)
}

func adamRule(learningRate float64) prim.Rule {
	return prim.Rule{Method: prim.Adam, LearningRate: learningRate, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8}
}

func newOptimizer(rule prim.Rule, opts []Option) (*Optimizer, error) {
	o := &Optimizer{settings: settings{rule: rule}, pool: workers.New(1)}
	err := checkAmount("learning rate", rule.LearningRate)
	for _, opt := range opts {
		err = errors.Join(err, opt(&o.settings))
	}
	if o.rule.Nesterov && o.rule.Momentum == 0 {
		err = errors.Join(err, errors.New("WithNesterov needs WithMomentum above 0"))
	}
	if err != nil {
		return nil, fmt.Errorf("optim: %w", err)
	}
	return o, nil
}

// Step updates the parameters from their gradients, then zeroes the gradients.
// As with Gorgonia's solvers, every call must list the same parameters in the
// same order. An error changes nothing. Step does nothing once the optimizer
// was given to ddp.WithOptimizer, since RunAll has then made the update.
func (o *Optimizer) Step(params []gorgonia.ValueGrad) error {
	if o.attached {
		return nil
	}
	if o.pool == nil {
		return errors.New("optim: make the Optimizer with SGD, Adam or AdamW")
	}
	err := o.update.collect(params)
	if err == nil {
		err = o.matchSlots(o.update.operands)
	}
	if err != nil {
		return fmt.Errorf("optim: %w", err)
	}
	o.update.rule, o.update.slots = o.nextRule(), o.slots
	// The pool flushes denormals, as a machine's does, so both give the same bits.
	o.pool.Run(len(params), &o.update)
	o.progress.Steps++
	return nil
}

// Steps returns the number of updates so far.
func (o *Optimizer) Steps() int64 { return o.progress.Steps }

// LearningRate returns the rate of the next step, with the schedule applied.
func (o *Optimizer) LearningRate() float64 {
	rate := o.rule.LearningRate
	if o.progress.Rate != nil {
		rate = *o.progress.Rate
	}
	return rate * o.schedule.factor(o.progress.Steps)
}

// SetLearningRate replaces the rate from the next step on; a schedule scales
// the new rate. All ranks must set the same one. Checkpoints keep it.
func (o *Optimizer) SetLearningRate(rate float64) error {
	if err := checkAmount("learning rate", rate); err != nil {
		return fmt.Errorf("optim: %w", err)
	}
	if o.progress.Rate == nil {
		o.progress.Rate = new(float64)
	}
	*o.progress.Rate = rate
	return nil
}

func (o *Optimizer) nextRule() prim.Rule {
	rule := o.rule
	rule.LearningRate, rule.Step = o.LearningRate(), o.progress.Steps+1
	return rule
}

func checkAmount(what string, x float64) error {
	if !(x >= 0) || math.IsInf(x, 0) {
		return fmt.Errorf("%s %v must be finite and not negative", what, x)
	}
	return nil
}
