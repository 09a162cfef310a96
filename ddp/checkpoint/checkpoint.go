// Package checkpoint saves and restores a training run as one safetensors file.
//
// Save, Load and LoadWeights are collective: all ranks call them together,
// between steps. Only rank 0 touches the file system, only its path and
// metadata count, and a failure gives every rank the same error. State moves in
// pieces, so no rank of a sharded run holds all of it. A file loads at any world
// size and in any sharding mode.
package checkpoint

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/engine/state"
)

// Run names the parts of a training run. Only Machine is required.
type Run struct {
	// Machine has the weights, BatchNorm statistics and random generator, and
	// the optimizer if it was given one with ddp.WithOptimizer.
	Machine *ddp.Machine
	// Optimizer is one that the program steps itself.
	Optimizer *optim.Optimizer
	Sampler   *ddp.Sampler
}

// opened is a Run with its insides exposed.
type opened struct {
	ranks
	machine   state.Machine
	tensors   []state.Tensor         // the machine's
	optimizer state.SavableOptimizer // nil if there is none
	sampler   *ddp.Sampler
}

// with opens the run on all ranks, and calls do. Errors start with action.
func (r Run) with(action string, do func(*opened) error) error {
	if r.Machine == nil {
		return fmt.Errorf("checkpoint: %s: the machine is nil", action)
	}
	machine, planned := state.OfMachine(r.Machine)
	o := &opened{ranks: ranks{handle.Of(r.Machine.Group())}, machine: machine, sampler: r.Sampler}
	var err error
	if o.tensors, err = machine.Tensors(); err == nil {
		err = o.openOptimizer(planned, r.Optimizer)
	}
	if err = o.agree(err); err == nil {
		err = do(o)
	}
	if err != nil {
		return fmt.Errorf("checkpoint: %s: %w", action, err)
	}
	return nil
}

func (o *opened) openOptimizer(planned gorgonia.Solver, given *optim.Optimizer) error {
	solver := planned
	switch {
	case given == nil && planned == nil:
		return nil
	case planned == nil:
		solver = given
	case given != nil && planned != gorgonia.Solver(given):
		return errors.New("Run.Optimizer is not the optimizer in the machine's plan; leave it nil")
	}
	optimizer, ok := state.OfOptimizer(solver)
	switch {
	case !ok:
		return errors.New("make the optimizer with optim.SGD, optim.Adam or optim.AdamW")
	case planned == nil && optimizer.Attached():
		return errors.New("Run.Optimizer is in another machine's plan; leave it nil")
	}
	o.optimizer = optimizer
	return nil
}
