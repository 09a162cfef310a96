package optimizer

import (
	"errors"
	"fmt"
	"math"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/solvers"
	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/prim"
)

// borrowed is one of Gorgonia's solvers whose updates a machine makes. Its
// settings are read at every step, so gorgonia.WithLearnRate(r)(solver) still works.
//
// Programs go on calling its Step. The idle engine skips that Step's work on
// tensors, but a scalar has no engine, so the solver is also disarmed: an
// infinite batch size or epsilon makes each of its updates zero.
type borrowed struct {
	*inspect.Solver
	method prim.Method
	idle   *solvers.Idle // nil until it is attached
	decoys []decoy
}

// decoy is a setting that holds a harmless value in place of the program's.
type decoy struct {
	field          *float64
	harmless, real float64
}

var methods = map[string]prim.Method{
	inspect.SolverVanilla: prim.SGD, inspect.SolverMomentum: prim.Velocity, inspect.SolverRMSProp: prim.RMSProp,
	inspect.SolverAdam: prim.Adam, inspect.SolverAdamW: prim.Adam,
}

func borrow(solver *inspect.Solver) (*Optimizer, error) {
	method, known := methods[solver.Kind]
	switch {
	case solver.Kind == inspect.SolverAdaGrad:
		return nil, errors.New("the AdaGradSolver of Gorgonia drops the rate that WithLearnRate gives it, so the plan cannot know it; " +
			"use another optimizer, or leave the option out and call the solver's Step, at its fixed rate of 0.001")
	case !known:
		return nil, fmt.Errorf("the %s of Gorgonia needs all gradients at once, so it cannot be put in the plan; "+
			"leave the option out and call the solver's Step", solver.Kind)
	}
	b := &borrowed{Solver: solver, method: method}
	o := New(solvers.GorgoniaName(solver.Kind), []Group{{Rule: b.rule()}}, false)
	o.gorgonia = b
	if b.isDisarmed() {
		return nil, o.checkUnused()
	}
	return o, checkRule(o.groups[0].Rule)
}

// setting returns a field as the program last set it, and keeps it harmless.
func (b *borrowed) setting(field *float64) float64 {
	for i := range b.decoys {
		if d := &b.decoys[i]; d.field == field {
			if *field != d.harmless {
				d.real, *field = *field, d.harmless
			}
			return d.real
		}
	}
	return *field
}

func (b *borrowed) rule() prim.Rule {
	return prim.Rule{
		Method: b.method, LearningRate: *b.Rate, Momentum: *b.Momentum, Beta1: *b.Beta1, Beta2: *b.Beta2,
		Decoupled: b.Kind == inspect.SolverAdamW, WeightDecay: *b.WeightDecay, Epsilon: b.setting(b.Epsilon),
		L1: *b.L1, L2: b.setting(b.L2), Batch: b.setting(b.Batch), Clip: max(*b.Clip, 0),
	}
}

// CheckSettings refuses what the program has set in one of Gorgonia's solvers
// if it would turn the weights into NaN. Package optim checks its own when they are set.
func (o *Optimizer) CheckSettings() error {
	if o.gorgonia == nil {
		return nil
	}
	return checkRule(o.gorgonia.rule())
}

func checkRule(r prim.Rule) error {
	sum := r.LearningRate + r.Momentum + r.WeightDecay + r.Epsilon + r.L1 + r.L2 + r.Batch
	switch {
	case math.IsNaN(sum+r.Clip) || math.IsInf(sum, 0):
		return fmt.Errorf("the solver has a setting that is not finite: %+v", r)
	case !(r.Beta1 >= 0 && r.Beta1 < 1 && r.Beta2 >= 0 && r.Beta2 < 1):
		return fmt.Errorf("the solver's decay rates %v and %v must be from 0 to below 1", r.Beta1, r.Beta2)
	case (r.Method == prim.Adam || r.Method == prim.RMSProp) && r.Epsilon < SmallestEpsilon:
		return fmt.Errorf("the solver's epsilon %v must be at least %.1e", r.Epsilon, SmallestEpsilon)
	}
	return nil
}

// SmallestEpsilon is the least that a float32 step does not flush to zero, when
// a zero gradient would give 0/0.
const SmallestEpsilon = 0x1p-126

func (b *borrowed) isDisarmed() bool { return math.IsInf(*b.Batch, 1) || math.IsInf(*b.Epsilon, 1) }

func (b *borrowed) hasStepped() bool { return b.Cache() != nil }

func (b *borrowed) attach() {
	b.idle = solvers.NewIdle(b.Kind)
	b.decoys = []decoy{{field: b.Batch, harmless: math.Inf(1)}, {field: b.Epsilon, harmless: math.Inf(1)}}
	if b.method == prim.RMSProp { // which takes L2·w off the weight itself
		b.decoys = append(b.decoys, decoy{field: b.L2, harmless: math.SmallestNonzeroFloat64})
	}
	b.rule()
}

// detach gives the solver back with no moments. If it had some, an empty cache
// keeps another plan from taking it for new.
func (b *borrowed) detach(stepped bool, params int) {
	for _, d := range b.decoys {
		*d.field = b.setting(d.field)
	}
	b.decoys, *b.Steps = nil, 0
	b.idle.End()
	b.SetCache(nil)
	if stepped {
		b.SetCache(make([][2]gorgonia.Value, params))
	}
}
