package optim

import (
	"errors"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/prim"
)

type settings struct {
	rule     prim.Rule
	schedule schedule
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
	// A float32 step flushes anything smaller to zero, and a zero gradient then gives 0/0.
	const smallest = 0x1p-126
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
		s.schedule = schedule{warmup: int64(warmupSteps), total: int64(totalSteps), final: finalFraction}
		return nil
	}
}

// schedule scales the learning rate; its zero value leaves the rate alone.
type schedule struct {
	warmup, total int64
	final         float64
}

func (s schedule) factor(stepsDone int64) float64 {
	switch {
	case s.total == 0:
		return 1
	case stepsDone < s.warmup:
		return float64(stepsDone+1) / float64(s.warmup)
	case stepsDone >= s.total:
		return s.final
	}
	angle := math.Pi * float64(stepsDone-s.warmup) / float64(s.total-s.warmup)
	return s.final + (1-s.final)*(1+math.Cos(angle))/2
}

func (s *settings) require(method prim.Method, option string) error {
	if s.rule.Method == method {
		return nil
	}
	return fmt.Errorf("%s is only for %s", option, [...]string{prim.SGD: "SGD", prim.Adam: "Adam and AdamW"}[method])
}

func checkDecayRate(what string, x float64) error {
	if !(x >= 0 && x < 1) {
		return fmt.Errorf("%s %v must be from 0 to below 1", what, x)
	}
	return nil
}
