package optim

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/optimizer"
)

// group is what WithGroup was given.
type group struct {
	params gorgonia.Nodes
	opts   []Option
}

// WithGroup gives some of the parameters settings of their own, such as no
// weight decay for norms and biases. What opts leave out is as for the rest of
// the optimizer. A parameter may be in one group at most.
func WithGroup(params gorgonia.Nodes, opts ...Option) Option {
	return func(s *settings) error {
		if s.inGroup {
			return errors.New("WithGroup cannot be used inside a group")
		}
		s.groups = append(s.groups, group{slices.Clone(params), opts})
		return nil
	}
}

// WithLearningRate sets a group's own rate.
func WithLearningRate(rate float64) Option {
	return func(s *settings) error {
		if !s.inGroup {
			return errors.New("WithLearningRate is only for WithGroup; the optimizer's own rate is its first argument")
		}
		s.rule.LearningRate = rate
		return nil
	}
}

// resolve applies the options, the groups' own last, so that their order does not matter.
func (s settings) resolve(opts []Option) ([]optimizer.Group, error) {
	if err := s.apply(opts); err != nil {
		return nil, err
	}
	groups := []optimizer.Group{{Rule: s.rule, Schedule: s.schedule}}
	grouped := map[*gorgonia.Node]int{}
	for i, g := range s.groups {
		own := settings{rule: s.rule, schedule: s.schedule, inGroup: true, inherits: s.rule.Nesterov}
		if err := own.apply(g.opts); err != nil {
			return nil, fmt.Errorf("group %d: %w", i+1, err)
		}
		for _, param := range g.params {
			switch earlier := grouped[param]; {
			case param == nil:
				return nil, fmt.Errorf("group %d has a nil parameter", i+1)
			case earlier != 0 && earlier != i+1:
				return nil, fmt.Errorf("the parameter %q is in groups %d and %d; it may be in only one", param.Name(), earlier, i+1)
			}
			grouped[param] = i + 1
		}
		groups = append(groups, optimizer.Group{Params: g.params, Rule: own.rule, Schedule: own.schedule})
	}
	return groups, nil
}
