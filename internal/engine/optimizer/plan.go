package optimizer

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/engine/solvers"
	"github.com/lockstep/lockstep/internal/front/inspect"
)

var errUnmade = errors.New("make the Optimizer with optim.SGD, Adam, AdamW or LazyAdam")

// plan is what an optimizer knows of the machine that makes its updates.
type plan struct {
	params gorgonia.Nodes
	closed bool
}

// ForPlan opens an Optimizer or one of Gorgonia's solvers, for a machine that
// will make its updates, and returns the group of each parameter. It changes nothing.
func ForPlan(solver gorgonia.Solver, params gorgonia.Nodes) (*Optimizer, []int, error) {
	o, ours := solver.(*Optimizer)
	if !ours {
		fields, err := inspect.SolverOf(solver)
		if err != nil {
			return nil, nil, err
		}
		if fields == nil {
			return nil, nil, fmt.Errorf("a %T cannot be put in the plan or work on shards; "+
				"use an optimizer from package optim or one of Gorgonia's, or leave the option out and call the solver's Step", solver)
		}
		o, err = borrow(fields)
		if err != nil {
			return nil, nil, err
		}
	}
	if o == nil || o.groups == nil {
		return nil, nil, errUnmade
	}
	groups, err := o.groupsOf(params)
	return o, groups, err
}

// checkUnused says why Attach would fail, if it would.
func (o *Optimizer) checkUnused() error {
	switch {
	case o.plan != nil && !o.plan.closed, o.gorgonia != nil && o.gorgonia.isDisarmed():
		return errors.New("the optimizer is already in another machine's plan; make one for each machine")
	case o.progress.Steps > 0, o.gorgonia != nil && o.gorgonia.hasStepped():
		return errors.New("the optimizer has already made steps; make a new one, and carry its state over with a checkpoint")
	}
	return nil
}

// Attach hands the update and the moments to a machine, after which the
// solver's own Step changes no weight.
func (o *Optimizer) Attach(params gorgonia.Nodes) error {
	if err := o.checkUnused(); err != nil {
		return err
	}
	o.plan = &plan{params: slices.Clone(params)}
	if o.gorgonia != nil {
		o.gorgonia.attach()
	}
	return nil
}

// Attached reports whether a machine holds the moments, or did until it was closed.
func (o *Optimizer) Attached() bool { return o.plan != nil }

// Advance counts a step that the machine has made.
func (o *Optimizer) Advance() { o.progress.Steps++ }

// Idle returns what makes the Step of one of Gorgonia's solvers cheap while it is attached, or nil.
func (o *Optimizer) Idle() *solvers.Idle {
	if o.gorgonia == nil {
		return nil
	}
	return o.gorgonia.idle
}

// Detach comes when the machine is freed, and the moments with it.
func (o *Optimizer) Detach() {
	if o.gorgonia != nil {
		o.gorgonia.detach(o.progress.Steps > 0, len(o.plan.params))
	}
	o.plan = &plan{closed: true}
	if o.progress.Steps == 0 {
		o.plan = nil
	}
}

// checkIdleStep refuses a Step that the program must expect to do something.
func (p *plan) checkIdleStep(params []gorgonia.ValueGrad) error {
	if p.closed {
		return errors.New("the optimizer was in the plan of a machine that is closed; make a new one, and carry its state over with a checkpoint")
	}
	for i, param := range params {
		node, isNode := param.(*gorgonia.Node)
		if !isNode || node == nil || i < len(p.params) && p.params[i] == node || slices.Contains(p.params, node) {
			continue
		}
		// A graph of another shape has nodes of its own for the same parameters.
		if !slices.ContainsFunc(p.params, func(own *gorgonia.Node) bool { return own.Name() == node.Name() }) {
			return fmt.Errorf("the optimizer is in the plan of a machine that does not train %q; make an optimizer for each machine", node.Name())
		}
	}
	return nil
}
