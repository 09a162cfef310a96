package optim

import (
	"errors"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/engine/optimizer"
	"github.com/lockstep/lockstep/internal/prim"
)

type settings struct {
	name     string // of the constructor
	lazy     bool
	rule     prim.Rule
	schedule optimizer.Schedule
	groups   []group

	inGroup  bool
	inherits bool // Nesterov's momentum, from the optimizer
}

// Option configures an optimizer. One that the optimizer has no use for is an error.
type Option func(*settings) error

// WithWeightDecay sets the weight decay of any optimizer.
func WithWeightDecay(decay float64) Option {
	return func(s *settings) error {
		s.rule.WeightDecay = decay
		return checkAmount("weight decay", decay)
	}
}

// WithMomentum sets SGD's momentum, from 0 to below 1. The default is 0.
func WithMomentum(momentum float64) Option {
	return func(s *settings) error {
		s.rule.Momentum = momentum
		return errors.Join(s.require(prim.SGD, "WithMomentum"), checkDecayRate("momentum", momentum))
	}
}

// WithNesterov makes SGD's momentum Nesterov's.
func WithNesterov() Option {
	return func(s *settings) error {
		s.rule.Nesterov = true
		return s.require(prim.SGD, "WithNesterov")
	}
}

// WithBetas sets the decay rates of Adam's and AdamW's two moments, each from 0
// to below 1. The defaults are 0.9 and 0.999.
func WithBetas(beta1, beta2 float64) Option {
	return func(s *settings) error {
		s.rule.Beta1, s.rule.Beta2 = beta1, beta2
		return errors.Join(s.require(prim.Adam, "WithBetas"), checkDecayRate("beta1", beta1), checkDecayRate("beta2", beta2))
	}
}

// WithEpsilon sets what Adam and AdamW add to the denominator. The default is 1e-8.
func WithEpsilon(epsilon float64) Option {
	const smallest = optimizer.SmallestEpsilon
	return func(s *settings) error {
		s.rule.Epsilon = epsilon
		if !(epsilon >= smallest) || math.IsInf(epsilon, 0) {
			return fmt.Errorf("epsilon %v must be finite and at least %.1e", epsilon, smallest)
		}
		return s.require(prim.Adam, "WithEpsilon")
	}
}

// WithCosineSchedule raises the learning rate in a line over the first
// warmupSteps, of which the last has the full rate. It then falls along half a
// cosine, to finalFraction of the full rate after totalSteps, and stays there.
func WithCosineSchedule(warmupSteps, totalSteps int, finalFraction float64) Option {
	return func(s *settings) error {
		switch {
		case totalSteps < 1:
			return fmt.Errorf("a schedule of %d steps must have at least one", totalSteps)
		case warmupSteps < 0 || warmupSteps > totalSteps:
			return fmt.Errorf("a warm-up of %d steps must be from 0 to the schedule's %d", warmupSteps, totalSteps)
		case !(finalFraction >= 0 && finalFraction <= 1):
			return fmt.Errorf("the schedule's final fraction %v must be from 0 to 1", finalFraction)
		}
		s.schedule = optimizer.Schedule{Warmup: int64(warmupSteps), Total: int64(totalSteps), Final: finalFraction}
		return nil
	}
}

func (s *settings) require(method prim.Method, option string) error {
	if s.rule.Method == method {
		return nil
	}
	return fmt.Errorf("%s is only for %s", option, [...]string{prim.SGD: "SGD", prim.Adam: "Adam, AdamW and LazyAdam"}[method])
}

func checkDecayRate(what string, x float64) error {
	if !(x >= 0 && x < 1) {
		return fmt.Errorf("%s %v must be from 0 to below 1", what, x)
	}
	return nil
}
