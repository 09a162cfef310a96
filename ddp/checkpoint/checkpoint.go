// Package checkpoint saves and restores a training run as one safetensors file,
// and moves weights alone in and out of other programs' files.
//
// Save, Load, SaveWeights and LoadWeights are collective: all ranks call them
// together, between steps. Only rank 0 touches the file system, only its path and
// metadata count, and a failure gives every rank the same error. State moves in
// pieces, so no rank of a sharded run holds all of it. A file loads at any world
// size and in any sharding mode.
package checkpoint

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/comm/handle"
	"github.com/lockstep/lockstep/internal/engine"
	"github.com/lockstep/lockstep/internal/engine/optimizer"
	"github.com/lockstep/lockstep/internal/engine/state"
)

// Run names the parts of a training run. Only Machine is required.
type Run struct {
	// Machine has the weights, BatchNorm statistics and random generator, and
	// the optimizer if it was given one with ddp.WithOptimizer.
	Machine *ddp.Machine
	// Optimizer is one that the program steps itself.
	Optimizer *optim.Optimizer
	// Solvers are any others that it steps, from package optim or Gorgonia.
	// Load needs them in the order that Save had.
	Solvers []gorgonia.Solver
	Sampler *ddp.Sampler
}

// opened is a Run with its insides exposed.
type opened struct {
	ranks
	machine    *engine.Machine
	tensors    []state.Tensor // the machine's
	optimizers []optimizer.Savable
	sampler    *ddp.Sampler
}

// saving is like with, once the replicas are found equal, and adds the weights that no option lists.
func (r Run) saving(action string, do func(*opened) error) error {
	return r.with(action, func(o *opened) error {
		unlisted, err := o.machine.AuditForSaving()
		if err != nil {
			return err
		}
		for _, t := range unlisted {
			if slices.ContainsFunc(o.tensors, func(other state.Tensor) bool { return other.Name == t.Name }) {
				return fmt.Errorf("the input %q stays fixed as a weight does, but its name is used twice; "+
					"give it its own with gorgonia.WithName", t.Name)
			}
			o.tensors = append(o.tensors, t)
		}
		return do(o)
	})
}

// loading is like with, and adds the inputs that a file may hold weights for.
func (r Run) loading(action string, do func(*opened) error) error {
	return r.with(action, func(o *opened) error {
		o.tensors = append(o.tensors, o.machine.Inputs()...)
		return do(o)
	})
}

// with opens the run on all ranks, and calls do. Errors start with action.
func (r Run) with(action string, do func(*opened) error) error {
	if r.Machine == nil {
		return fmt.Errorf("checkpoint: %s: the machine is nil", action)
	}
	o := &opened{ranks: ranks{handle.Of(r.Machine.Group())}, machine: (*engine.Machine)(r.Machine), sampler: r.Sampler}
	var err error
	o.tensors, err = o.machine.Tensors()
	if err == nil {
		err = o.openOptimizers(r)
	}
	err = o.agree(err)
	if err == nil {
		err = do(o)
	}
	if err != nil {
		return fmt.Errorf("checkpoint: %s: %w", action, err)
	}
	return nil
}
