package solvers

import (
	"errors"
	"fmt"
	"math"

	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/prim"
)

// engine is the standard engine, with the operations that solvers use done by
// vector instructions. Every result has the standard engine's bits, except that
// a solver's denormal numbers count as zero, and x/0 is not always +Inf.
type engine struct {
	arithmetic
	watch *Watch
	// pending is for solvers' calls, which come from one goroutine at a time.
	pending batch
}

var errAdamW = errors.New("ddp: the Step of Gorgonia's AdamW never changes the weights; give the solver to ddp.WithOptimizer, or use optim.AdamW")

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
	options, solver := tensor.ParseFuncOpts(c.opts...), callingSolver().solver
	j, fits := newJob(c, options)
	jobs := new(batch)
	if solver != nil {
		jobs = &e.pending
		err = e.admit(solver, c, options)
	}
	if err != nil || !fits {
		jobs.run()
		return nil, err != nil, err
	}
	recycler := e.watch.recyclerFor(solver)
	switch {
	case j.adds:
		result = options.Incr()
	case options.Safe():
		if recycler != nil {
			j.dst = recycler.take(len(j.a))
		} else {
			j.dst = make([]byte, len(j.a))
		}
		result = values.Like(c.a).Over(j.dst).(*tensor.Dense)
		tensor.WithEngine(c.a.Engine())(result)
	default:
		result = c.a
	}
	jobs.add(j)
	if solver == nil || !e.mayWait(solver, c, j) {
		jobs.run()
	}
	if recycler != nil {
		if spent, isSpent := e.watch.spentBy(solver, c, j.adds).(*tensor.Dense); isSpent {
			recycler.reclaim(spent)
		}
	}
	return result, true, nil
}

// admit notes a solver's call, or refuses it.
func (e *engine) admit(solver *Stepper, c call, options *tensor.OpOpt) error {
	if solver.Name == adamW {
		return errAdamW
	}
	if solver.Name != barzilaiBorwein && e.isDisarmed(c) {
		return fmt.Errorf("ddp: the solver is in the plan of a machine that does not train %q; make a solver for each machine", e.watch.name)
	}
	if e == &e.watch.gradient.engine {
		e.watch.Note(solver)
	}
	return checkOwners(c.a, c.b, options.Incr())
}

// isDisarmed recognises the infinite epsilon or batch size of a solver that is in
// some machine's plan. A rate of zero is not mistaken for it, since solvers negate the rate.
func (e *engine) isDisarmed(c call) bool {
	scalar, isDouble := c.scalars[0].(float64)
	if single, isSingle := c.scalars[0].(float32); isSingle {
		scalar = float64(single)
	} else if !isDouble {
		return false
	}
	byZero := c.fn == prim.Mul && math.Float64bits(scalar) == 0 && c.a.Uintptr() == e.watch.gradientAt.Load()
	return byZero || c.fn == prim.Add && math.IsInf(scalar, 1)
}

// mayWait reports whether the solver's next call is sure to come to this engine
// too, so that the two can share one pass over memory. Adam makes these calls
// for a gradient g, and only those in braces may go to another engine:
//
//	t = clone g;  t *= 1-β1;  g *= g;  g *= 1-β2
//	{t += m·β1}
//	{g += v·β2}
//	v = clone g;  m̂ = clone t;  v̂ = clone g;  m̂ *= c1;  v̂ *= c2;  v̂ = √v̂;  v̂ += ε;  m̂ *= -η;  m̂ /= v̂
//	{w += m̂}
//
// So each line is one pass, and fifteen become five.
func (e *engine) mayWait(solver *Stepper, c call, j job) bool {
	if solver.Name != adam || e != &e.watch.gradient.engine || j.adds {
		return false
	}
	if c.a.Uintptr() == e.watch.gradientAt.Load() {
		return c.a == c.b
	}
	return e.pending.isWaiting() && (c.form == tensorScalar || c.form == oneTensor)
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
