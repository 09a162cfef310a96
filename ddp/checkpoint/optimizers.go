package checkpoint

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/engine/optimizer"
	"github.com/lockstep/lockstep/internal/engine/solvers"
	"github.com/lockstep/lockstep/internal/engine/state"
)

func (o *opened) openOptimizers(r Run) error {
	planned, inside := o.machine.Planned()
	if planned != nil {
		o.optimizers = append(o.optimizers, inside)
	}
	var seen []gorgonia.Solver
	open := func(field string, solver gorgonia.Solver) error {
		if ours, isOurs := solver.(*optim.Optimizer); isOurs {
			solver = (*optimizer.Optimizer)(ours)
		}
		if planned != nil && solver == planned {
			return nil
		}
		savable, err := optimizer.ForCheckpoint(solver, o.tensors, o.machine.Position().Steps)
		switch {
		case err != nil:
			return fmt.Errorf("%s: %w", field, err)
		case planned != nil:
			return fmt.Errorf("%s is not the optimizer in the machine's plan; leave it out", field)
		case savable.Attached():
			return fmt.Errorf("%s is in another machine's plan; leave it out", field)
		case !slices.Contains(seen, solver):
			seen, o.optimizers = append(seen, solver), append(o.optimizers, savable)
		}
		return nil
	}
	var err error
	if r.Optimizer != nil {
		err = open("Run.Optimizer", r.Optimizer)
	}
	for i, solver := range r.Solvers {
		err = errors.Join(err, open(fmt.Sprintf("Run.Solvers[%d]", i), solver))
	}
	return err
}

// recordOptimizers notes the optimizers in r, and returns the moments that they hold themselves.
func (o *opened) recordOptimizers(r *record) (tensors []state.Tensor, err error) {
	allHaveStepped := true
	for i, savable := range o.optimizers {
		progress, moments, err := savable.State()
		if err != nil {
			return nil, err
		}
		for _, moment := range moments {
			moment.PerRank = o.weight(moment.Of).PerRank
			for _, t := range o.ofEachRank(moment) {
				tensors = append(tensors, stored(t, i))
			}
		}
		saved := optimizerRecord{Kind: savable.Kind().Name, Steps: progress.Steps, Rate: progress.Rate, Order: progress.Order}
		if i == 0 {
			r.Optimizer = &saved
		} else {
			r.Further = append(r.Further, saved)
		}
		allHaveStepped = allHaveStepped && (progress.Steps > 0 || saved.Kind == "sgd")
	}
	// One that has yet to step may be taking over from the one that is left out.
	if allHaveStepped {
		r.LeftOut = o.leftOut()
	}
	return tensors, nil
}

// weight returns the machine's weight of a name, or the zero Tensor.
func (o *opened) weight(name string) state.Tensor {
	for _, t := range o.tensors {
		if t.Role == state.Weight && t.Name == name {
			return t
		}
	}
	return state.Tensor{}
}

// steppersOf lists the optimizers outside the plan that are updating a tensor.
func (o *opened) steppersOf(t state.Tensor) []solvers.Stepper {
	if !t.Trained || !o.machine.IsSteppedOutside() {
		return nil
	}
	return solvers.WatchOf(t.Node).Steppers()
}

// leftOut lists the optimizers with state that the program steps, but did not name in the Run.
func (o *opened) leftOut() (records []leftOutRecord) {
	var seen []solvers.Stepper
	for _, t := range o.tensors {
		for _, stepper := range o.steppersOf(t) {
			isNamed := slices.ContainsFunc(o.optimizers, func(s optimizer.Savable) bool { return s.Is(stepper, t) })
			if stepper.Stateful && !isNamed && !slices.Contains(seen, stepper) {
				seen, records = append(seen, stepper), append(records, leftOutRecord{stepper.Name, t.Name})
			}
		}
	}
	return records
}

// checkOptimizers refuses a file from which some optimizer would start afresh.
func (o *opened) checkOptimizers(r record) error {
	const cure = "LoadWeights reads weights alone"
	saved := r.optimizers()
	switch {
	case len(o.optimizers) > 0 && len(saved) == 0:
		return errors.New("it holds no optimizer; " + cure)
	case len(o.optimizers) > 0 && len(saved) != len(o.optimizers):
		return fmt.Errorf("it holds %d optimizers, and this run names %d; list the same ones in Run.Solvers, or none; %s", len(saved), len(o.optimizers), cure)
	}
	for i, savable := range o.optimizers {
		if kind := savable.Kind().Name; saved[i].Kind != kind {
			return fmt.Errorf("its optimizer is of kind %q, and this run's is %q; %s", saved[i].Kind, kind, cure)
		}
	}
	for _, missing := range r.LeftOut {
		// A program that goes back to its best weights still has the optimizer.
		isAlive := slices.ContainsFunc(o.steppersOf(o.weight(missing.Parameter)), func(s solvers.Stepper) bool { return s.Name == missing.Optimizer })
		if !isAlive {
			return fmt.Errorf("it lacks the state of the optimizer (%s) that was updating %q, so training would not go on as it was; "+
				"name every optimizer in Run.Solvers when saving and loading; %s", missing.Optimizer, missing.Parameter, cure)
		}
	}
	return nil
}

// ownWeights lists the weights whose saved moments an optimizer outside the plan
// will hold. Only the file knows them, since the optimizer may not have stepped yet.
func (o *opened) ownWeights(h *header, i int, saved optimizerRecord) (weights []state.Tensor) {
	moments := o.optimizers[i].Kind().Moments
	if o.optimizers[i].Attached() || moments == nil {
		return nil
	}
	for _, t := range o.tensors {
		if t.Role == state.Weight && h.tensors[stored(t.Moment(moments[0]), i).Name] != nil {
			weights = append(weights, t)
		}
	}
	if saved.Order != nil {
		slices.SortStableFunc(weights, func(a, b state.Tensor) int {
			return slices.Index(saved.Order, a.Name) - slices.Index(saved.Order, b.Name)
		})
	}
	return weights
}

// ownMoments describes the moments that Restore will make, which cannot be written yet.
func (o *opened) ownMoments(h *header, i int, saved optimizerRecord) (moments []state.Tensor) {
	for _, weight := range o.ownWeights(h, i, saved) {
		for _, name := range o.optimizers[i].Kind().Moments {
			moments = append(moments, weight.Moment(name))
		}
	}
	return moments
}

// forgetSteppers comes when the run's optimizers have become the file's.
func (o *opened) forgetSteppers() {
	for _, t := range o.tensors {
		if t.Trained {
			solvers.WatchOf(t.Node).Forget()
		}
	}
}
