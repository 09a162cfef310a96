package optimizer

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/solvers"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/prim"
)

// Kind tells apart the optimizers whose moments mean different things. Its
// words are part of the checkpoint format, and PyTorch's where it has some.
type Kind struct {
	Name    string
	Moments []string
}

var (
	kindSGD             = Kind{"sgd", nil}
	kindMomentum        = Kind{"momentum", []string{"momentum_buffer"}}
	kindAdam            = Kind{"adam", []string{"exp_avg", "exp_avg_sq"}}
	kindVelocity        = Kind{"velocity", []string{"velocity"}}
	kindRMSProp         = Kind{"rmsprop", []string{"square_avg"}}
	kindAdaGrad         = Kind{"adagrad", []string{"sum"}}
	kindBarzilaiBorwein = Kind{"barzilai-borwein", []string{"previous_weight", "previous_gradient"}}
)

// Savable is an optimizer as a checkpoint sees it.
type Savable interface {
	Kind() Kind
	// Attached reports whether a machine holds the moments.
	Attached() bool
	// State returns the progress, and the moments that the optimizer holds itself.
	State() (state.Progress, []state.Tensor, error)
	// Restore sets the progress. It replaces the optimizer's own moments with
	// zeros for the given weights, and returns them in that order, to be written.
	Restore(progress state.Progress, weights []state.Tensor) []state.Tensor
	// Is reports whether this is the optimizer that has updated a weight.
	Is(stepper solvers.Stepper, weight state.Tensor) bool
}

// ForCheckpoint opens an Optimizer, or one of Gorgonia's solvers that has been
// stepping some of the weights for that many steps.
func ForCheckpoint(solver gorgonia.Solver, weights []state.Tensor, steps int64) (Savable, error) {
	if o, ours := solver.(*Optimizer); ours {
		if o == nil || o.groups == nil {
			return nil, errUnmade
		}
		return o, nil
	}
	fields, err := inspect.SolverOf(solver)
	if err != nil {
		return nil, err
	}
	if fields == nil {
		return nil, fmt.Errorf("the state of a %T cannot be saved; use an optimizer from package optim or one of Gorgonia's", solver)
	}
	if _, known := gorgoniaKinds[fields.Kind]; !known {
		return nil, fmt.Errorf("the %s of Gorgonia works only in a machine's plan; give it to ddp.WithOptimizer", fields.Kind)
	}
	return &standalone{Solver: fields, weights: weights, steps: steps}, nil
}

// Kind is part of Savable.
func (o *Optimizer) Kind() Kind {
	switch method := o.groups[0].Rule.Method; {
	case method == prim.Adam:
		return kindAdam
	case method == prim.Velocity:
		return kindVelocity
	case method == prim.RMSProp:
		return kindRMSProp
	case o.Moments() > 0:
		return kindMomentum
	}
	return kindSGD
}

// State is part of Savable.
func (o *Optimizer) State() (state.Progress, []state.Tensor, error) {
	return o.progress, o.ownMoments(), nil
}

func (o *Optimizer) ownMoments() (tensors []state.Tensor) {
	for _, s := range o.slots {
		for i, name := range o.Kind().Moments {
			tensors = append(tensors, momentIn(s.moments[i], state.Tensor{Name: s.name, DType: s.dtype, Shape: s.shape}, name))
		}
	}
	return tensors
}

// momentIn describes a weight's moment that lies in memory.
func momentIn(memory []byte, weight state.Tensor, name string) state.Tensor {
	t, size := weight.Moment(name), weight.DType.Size()
	t.Read = func(offset int, dst []byte) error { copy(dst, memory[offset*size:]); return nil }
	t.Write = func(offset int, src []byte) error { copy(memory[offset*size:], src); return nil }
	return t
}

// Restore is part of Savable.
func (o *Optimizer) Restore(progress state.Progress, weights []state.Tensor) []state.Tensor {
	o.progress, o.slots, o.ordered = state.Progress{Steps: progress.Steps, Rate: progress.Rate}, nil, false
	if o.gorgonia != nil && progress.Rate != nil {
		*o.gorgonia.Rate, o.progress.Rate = *progress.Rate, nil
	}
	for _, w := range weights {
		o.slots = append(o.slots, o.newSlot(w.Name, w.DType, w.Shape))
	}
	return o.ownMoments()
}

// Is is part of Savable.
func (o *Optimizer) Is(stepper solvers.Stepper, _ state.Tensor) bool { return stepper == o.identity }

var gorgoniaKinds = map[string]Kind{
	inspect.SolverVanilla: kindSGD, inspect.SolverMomentum: kindVelocity, inspect.SolverAdam: kindAdam,
	inspect.SolverRMSProp: kindRMSProp, inspect.SolverAdaGrad: kindAdaGrad, inspect.SolverBarzilaiBorwein: kindBarzilaiBorwein,
}

// standalone is one of Gorgonia's solvers that the program steps itself.
type standalone struct {
	*inspect.Solver
	weights []state.Tensor
	steps   int64
	order   []string // set by State
}

func (s *standalone) Kind() Kind     { return gorgoniaKinds[s.Solver.Kind] }
func (s *standalone) Attached() bool { return (&borrowed{Solver: s.Solver}).isDisarmed() }

func (s *standalone) State() (progress state.Progress, moments []state.Tensor, err error) {
	cache := s.Cache()
	if !slices.ContainsFunc(cache, func(entry [2]gorgonia.Value) bool { return entry[0] != nil }) {
		return progress, nil, nil
	}
	owners, err := s.ownersOf(cache)
	if err != nil {
		return progress, nil, err
	}
	for i, weight := range owners {
		progress.Order = append(progress.Order, weight.Name)
		for j, name := range s.Kind().Moments {
			moments = append(moments, momentIn(values.Flat(cache[i][j]), *weight, name))
		}
	}
	s.order, progress.Steps = progress.Order, max(s.steps, 1)
	switch s.Solver.Kind {
	case inspect.SolverAdam:
		progress.Steps = int64(*s.Steps)
	case inspect.SolverBarzilaiBorwein: // it works out its own rate
		progress.Rate = new(*s.Rate)
	}
	return progress, moments, nil
}

// ownersOf finds the weight that each entry of the cache is for. A tensor's
// engine tells; scalars are taken to come in the machine's order.
func (s *standalone) ownersOf(cache [][2]gorgonia.Value) ([]*state.Tensor, error) {
	owners := make([]*state.Tensor, len(cache))
	claim := func(fits func(entry [2]gorgonia.Value, weight *state.Tensor) bool) {
		for i, entry := range cache {
			for j := 0; j < len(s.weights) && owners[i] == nil && entry[0] != nil; j++ {
				if weight := &s.weights[j]; weight.Trained && fits(entry, weight) && !slices.Contains(owners, weight) {
					owners[i] = weight
				}
			}
		}
	}
	claim(func(entry [2]gorgonia.Value, weight *state.Tensor) bool {
		return solvers.WatchOf(weight.Node).Owns(entry[1])
	})
	claim(func(entry [2]gorgonia.Value, weight *state.Tensor) bool {
		return values.Like(weight.Node.Value()).Check(entry[0]) == nil
	})
	if i := slices.Index(owners, nil); i >= 0 {
		return nil, fmt.Errorf("parameter %d of the %s is not one that this machine trains; use a solver for each machine", i, s.Solver.Kind)
	}
	return owners, nil
}

func (s *standalone) Restore(progress state.Progress, weights []state.Tensor) (moments []state.Tensor) {
	*s.Steps = int(progress.Steps)
	if progress.Rate != nil {
		*s.Rate = *progress.Rate
	}
	var cache [][2]gorgonia.Value
	for _, weight := range weights {
		var entry [2]gorgonia.Value
		for i, name := range s.Kind().Moments {
			value, memory := values.Like(weight.Node.Value()).New()
			solvers.WatchOf(weight.Node).EquipRestored(value)
			entry[i], entry[1] = value, value
			moments = append(moments, momentIn(memory, weight, name))
		}
		cache = append(cache, entry)
	}
	s.SetCache(cache)
	return moments
}

func (s *standalone) Is(stepper solvers.Stepper, weight state.Tensor) bool {
	return stepper.Name == solvers.GorgoniaName(s.Solver.Kind) && slices.Contains(s.order, weight.Name)
}
