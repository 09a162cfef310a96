// Package optimizer is the inside of an optim.Optimizer, and lets Gorgonia's
// solvers stand where one does: in a machine's plan and in a checkpoint.
package optimizer

import (
	"fmt"
	"slices"
	"sync/atomic"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/solvers"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

// Optimizer holds settings and progress, and the moments unless a machine does.
// Package optim defines its own Optimizer on this one, which is why no field is exported.
type Optimizer struct {
	groups   []Group // the first is for the parameters that are in no other
	lazy     bool
	rules    []prim.Rule // of the next step, by group
	progress state.Progress
	identity solvers.Stepper

	plan     *plan     // nil unless a machine makes the updates
	gorgonia *borrowed // the solver that the settings come from, if any

	slots   []slot
	ordered bool // the slots follow Step's list; restored ones do not until the first Step
	update  step
}

// Group is parameters that share settings.
type Group struct {
	Params   gorgonia.Nodes
	Rule     prim.Rule
	Schedule Schedule
}

var created atomic.Uint64

// New returns an optimizer with checked settings. Its name is the constructor's.
// A lazy one updates only the rows of a table that were looked up.
func New(name string, groups []Group, lazy bool) *Optimizer {
	o := &Optimizer{groups: groups, lazy: lazy, rules: make([]prim.Rule, len(groups))}
	scheduled := slices.ContainsFunc(groups, func(g Group) bool { return g.Schedule != Schedule{} })
	o.identity = solvers.Stepper{Name: name, ID: created.Add(1), Stateful: scheduled || o.Moments() > 0}
	return o
}

// IsLazy reports whether tables are updated by rows.
func (o *Optimizer) IsLazy() bool { return o.lazy }

// Moments returns how many values are kept for each weight, in any group.
func (o *Optimizer) Moments() int {
	most := 0
	for i := range o.groups {
		most = max(most, o.groups[i].Rule.Moments())
	}
	return most
}

// Steps returns the number of updates so far.
func (o *Optimizer) Steps() int64 { return o.progress.Steps }

// SetLearningRate replaces the rate, and scales the groups' own by as much.
func (o *Optimizer) SetLearningRate(rate float64) {
	if o.progress.Rate == nil {
		o.progress.Rate = new(float64)
	}
	*o.progress.Rate = rate
}

// Rule returns the next step's settings for the parameters in no group.
func (o *Optimizer) Rule() prim.Rule {
	if o.groups == nil {
		return prim.Rule{}
	}
	return o.Rules()[0]
}

// Rules returns the next step's settings by group, schedules applied. They are
// valid until the next call.
func (o *Optimizer) Rules() []prim.Rule {
	if o.gorgonia != nil {
		o.groups[0].Rule = o.gorgonia.rule()
	}
	for i := range o.groups {
		group := &o.groups[i]
		o.rules[i] = group.Rule
		o.rules[i].LearningRate = o.rateOf(group) * group.Schedule.factor(o.progress.Steps)
		o.rules[i].Step = o.progress.Steps + 1
	}
	return o.rules
}

func (o *Optimizer) rateOf(group *Group) float64 {
	base, own := o.groups[0].Rule.LearningRate, group.Rule.LearningRate
	switch {
	case o.progress.Rate == nil:
		return own
	case own == base:
		return *o.progress.Rate
	case base == 0:
		return own
	}
	return own * (*o.progress.Rate / base)
}

// Facts lists all that ranks must agree on.
func (o *Optimizer) Facts() []string {
	facts := []string{fmt.Sprintf("the optimizer %s with %d parameter groups", o.identity.Name, len(o.groups)-1)}
	for i, rule := range o.Rules() {
		whose := "the optimizer"
		if i > 0 {
			var names []string
			for _, param := range o.groups[i].Params {
				names = append(names, param.Name())
			}
			slices.Sort(names)
			whose = fmt.Sprintf("the optimizer's group %q", names)
		}
		facts = append(facts,
			fmt.Sprintf("%s with the schedule %+v", whose, o.groups[i].Schedule),
			fmt.Sprintf("%s at step %d with the learning rate %v", whose, rule.Step, rule.LearningRate),
			fmt.Sprintf("%s with the settings %+v", whose, rule))
	}
	return facts
}

// groupsOf returns the group of each parameter, of which some may be nil.
func (o *Optimizer) groupsOf(params gorgonia.Nodes) ([]int, error) {
	numbers := make([]int, len(params))
	if len(o.groups) == 1 {
		return numbers, nil
	}
	place := make(map[*gorgonia.Node]int, len(params))
	for i, param := range params {
		place[param] = i
	}
	for number, group := range o.groups {
		for _, param := range group.Params {
			i, listed := place[param]
			if !listed && param.Value() != nil { // a graph of another shape has its own node for the same tensor
				i = slices.IndexFunc(params, func(p *gorgonia.Node) bool { return p != nil && p.Value() == param.Value() })
				listed = i >= 0
			}
			if !listed {
				return nil, fmt.Errorf("WithGroup names %q, which is not among the parameters that are trained", param.Name())
			}
			numbers[i] = number
		}
	}
	return numbers, nil
}
