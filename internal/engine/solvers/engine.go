package solvers

import (
	"errors"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/prim"
)

// engine is the standard engine, with the operations that solvers use done by
// vector instructions. Every result has the standard engine's bits, except that
// a solver's denormal numbers count as zero, and x/0 is not always +Inf.
type engine struct {
	arithmetic
	watch *Watch
}

var (
	barzilaiBorwein = GorgoniaName(inspect.SolverBarzilaiBorwein)
	adamW           = GorgoniaName(inspect.SolverAdamW)
	errAdamW        = errors.New("ddp: the Step of Gorgonia's AdamW never changes the weights; give the solver to ddp.WithOptimizer, or use optim.AdamW")
)

// call is one operation of an engine.
type call struct {
	operation
	a, b tensor.Tensor // b is nil if the operation takes scalars or nothing more
	// The tensor package passes scalars untyped.
	scalars [2]any
	opts    []tensor.FuncOpt
}

// run makes the call, or reports that it is one for the standard engine.
func (e *engine) run(c call) (result tensor.Tensor, done bool, err error) {
	options := tensor.ParseFuncOpts(c.opts...)
	solver := callingSolver()
	if solver != nil {
		if solver.Name == adamW {
			return nil, true, errAdamW
		}
		if err := checkOwners(c.a, c.b, options.Incr()); err != nil {
			return nil, true, err
		}
		if e == &e.watch.gradient.engine {
			e.watch.Note(solver)
		}
	}
	recycler := e.watch.recyclerFor(solver)
	if recycler != nil {
		recycler.meet(c.a, c.b, options.Incr())
	}
	job, fits := newJob(c, options)
	if !fits {
		return nil, false, nil
	}
	switch {
	case options.Incr() != nil:
		result = options.Incr()
	case options.Safe() && recycler != nil:
		job.dst = recycler.take(len(job.a))
		result = values.Like(c.a).Over(job.dst).(*tensor.Dense)
		tensor.WithEngine(c.a.Engine())(result)
		recycler.meet(result)
	case options.Safe():
		clone := c.a.Clone().(*tensor.Dense)
		result, job.dst = clone, clone.Raw
	default:
		result = c.a
	}
	job.run(solver != nil)
	return result, true, nil
}

// checkOwners refuses to mix a parameter's restored state with another's
// gradient. Gorgonia's solvers know their state only by its place in the list.
func checkOwners(operands ...tensor.Tensor) error {
	var restored, stepped *Watch
	for _, t := range operands {
		if t == nil {
			continue
		}
		switch e := t.Engine().(type) {
		case *engine:
			if e == &e.watch.restored {
				restored = e.watch
			}
		case *cloningEngine:
			stepped = e.watch
		}
	}
	if restored == nil || stepped == nil || restored.name == stepped.name {
		return nil
	}
	return fmt.Errorf("ddp: the solver is given %q where the checkpoint has the state of %q; list the parameters in the order of the run that saved it",
		stepped.name, restored.name)
}

// plainMemory returns the elements of a float tensor that lie in order, with no mask.
func plainMemory(t tensor.Tensor) []byte {
	dense, isDense := t.(*tensor.Dense)
	if !isDense || dense.Dtype() != tensor.Float32 && dense.Dtype() != tensor.Float64 {
		return nil
	}
	if dense.IsMasked() || dense.RequiresIterator() || !dense.IsNativelyAccessible() || len(dense.Raw) != prim.Count(dense.Shape())*int(dense.Dtype().Size()) {
		return nil
	}
	memory, _ := values.Memory(dense)
	return memory
}
