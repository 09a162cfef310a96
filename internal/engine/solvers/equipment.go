package solvers

import (
	"sync"
	"weak"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/kernels/workers"
)

// Equipment is what one machine lends the solvers that step its parameters: the
// engines, spare memory, and its threads, which are idle between its runs.
type Equipment struct {
	params   gorgonia.Nodes
	watches  []*Watch
	weak     *weak.Pointer[Equipment] // to itself, so that a graph does not keep it alive
	recycler recycler

	busy sync.Mutex
	pool *workers.Pool
}

// NewEquipment changes nothing yet. The pool may be nil.
func NewEquipment(params gorgonia.Nodes, pool *workers.Pool) *Equipment {
	e := &Equipment{params: params, pool: pool}
	e.weak, e.recycler.free = new(weak.Make(e)), map[int][]block{}
	for _, param := range params {
		e.watches = append(e.watches, WatchOf(param))
	}
	return e
}

// Equip gives the weights and gradients their engines. It allocates nothing if they have them.
func (e *Equipment) Equip() {
	for i, w := range e.watches {
		gradient, _ := e.params[i].Grad() // one that has none is not stepped
		w.equipment.Store(e.weak)
		equip(e.params[i].Value(), &w.weight)
		equip(gradient, &w.gradient)
		if dense, isDense := gradient.(*tensor.Dense); isDense {
			w.gradientAt.Store(block(dense.Raw).Uintptr())
		}
	}
}

// Close takes the threads back.
func (e *Equipment) Close() {
	e.busy.Lock()
	defer e.busy.Unlock()
	e.pool = nil
}

// alone has no threads, so any goroutine may use it.
var alone = workers.New(1)

// Run does a job's tasks with denormal numbers flushed, as a machine does. It
// uses the machine's threads if they are free, and e may be nil.
func (e *Equipment) Run(tasks int, job workers.Job) {
	pool := alone
	if e != nil && tasks > 1 && e.busy.TryLock() {
		defer e.busy.Unlock()
		if e.pool != nil {
			pool = e.pool
		}
	}
	pool.Run(tasks, job)
}

// Equipment returns that of the machine which ran last, if it is still there. The watch may be nil.
func (w *Watch) Equipment() *Equipment {
	if w == nil || w.equipment.Load() == nil {
		return nil
	}
	return w.equipment.Load().Value()
}

// recyclerFor returns nil unless a solver writes all of any tensor that it makes.
// The program, or Barzilai and Borwein's products, may count on zeros.
func (w *Watch) recyclerFor(solver *Stepper) *recycler {
	e := w.Equipment()
	if solver == nil || solver.Name == barzilaiBorwein || e == nil {
		return nil
	}
	return &e.recycler
}
