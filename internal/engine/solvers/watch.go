// Package solvers meets the solvers that a program steps itself, outside the plan.
//
// Gorgonia's solvers compute through the engine of their operands, and a clone
// inherits its engine. A machine therefore gives its weights and gradients an
// engine from this package, which does the arithmetic with vector instructions
// and notes which solver is at work, so that a checkpoint can tell whose state
// it would leave out.
package solvers

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"weak"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Stepper is an optimizer that has updated a parameter.
type Stepper struct {
	// Name is the one that programs know it by, such as "gorgonia.AdamSolver".
	Name string
	// ID tells one of package optim's from the others. Gorgonia's have none.
	ID uint64
	// Stateful says that a step depends on the steps before it.
	Stateful bool
}

// Watch follows one parameter. It never points to the node, so that it does
// not keep a graph alive.
type Watch struct {
	name             string
	gradient         cloningEngine
	weight, restored engine
	equipment        atomic.Pointer[weak.Pointer[Equipment]]
	// gradientAt tells the gradient from its clones.
	gradientAt atomic.Uintptr

	latest atomic.Pointer[Stepper]
	mu     sync.Mutex
	// The first current steppers are in use, and the others were replaced.
	steppers []Stepper
	current  int
}

// watches maps a weak pointer to a node to its *Watch. Scalars have no engine
// that could lead an optimizer there.
var watches sync.Map

// WatchOf returns the watch of a parameter.
func WatchOf(node *gorgonia.Node) *Watch {
	key := weak.Make(node)
	known, found := watches.Load(key)
	if found {
		return known.(*Watch)
	}
	w := &Watch{name: node.Name()}
	for _, e := range []*engine{&w.gradient.engine, &w.weight, &w.restored} {
		e.watch, e.runner, e.pending.watch = w, e, w
	}
	known, found = watches.LoadOrStore(key, w)
	if !found {
		runtime.AddCleanup(node, func(key weak.Pointer[gorgonia.Node]) { watches.Delete(key) }, key)
	}
	return known.(*Watch)
}

// WatchBehind is WatchOf for a node that may stand for the parameter in a graph
// of another shape, and so has the parameter's gradient.
func WatchBehind(node *gorgonia.Node) *Watch {
	gradient, _ := node.Grad()
	if dense, isDense := gradient.(*tensor.Dense); isDense {
		if e, ours := dense.Engine().(*cloningEngine); ours {
			return e.watch
		}
	}
	return WatchOf(node)
}

// Note records an update. An optimizer that is new to the parameter replaces
// the others, until they step again: after A, A, B only B is in use, as in
// training by phases, and after A, B, A both are, as with two losses.
func (w *Watch) Note(s *Stepper) {
	if w.latest.Swap(s) == s {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch at := slices.Index(w.steppers, *s); {
	case at < 0:
		const remembered = 8
		w.steppers, w.current = slices.Insert(w.steppers[:min(len(w.steppers), remembered)], 0, *s), 1
	case at >= w.current:
		w.steppers[at], w.steppers[w.current] = w.steppers[w.current], w.steppers[at]
		w.current++
	}
}

// Steppers lists the optimizers that are in use.
func (w *Watch) Steppers() []Stepper {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.steppers[:w.current])
}

// Forget drops what was noted.
func (w *Watch) Forget() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.latest.Store(nil)
	w.steppers, w.current = nil, 0
}

// EquipRestored marks a solver's state as this parameter's, so that stepping
// another parameter with it is an error.
func (w *Watch) EquipRestored(moment gorgonia.Value) { equip(moment, &w.restored) }

// Owns reports whether a value was cloned from the parameter's gradient, or restored for it.
func (w *Watch) Owns(value gorgonia.Value) bool {
	dense, isDense := value.(*tensor.Dense)
	return isDense && (dense.Engine() == &w.gradient || dense.Engine() == &w.restored)
}

// equip leaves alone a tensor to which the program gave an engine of its own.
func equip(value gorgonia.Value, with tensor.Engine) {
	dense, isDense := value.(*tensor.Dense)
	if !isDense || dense.Engine() == with {
		return
	}
	switch dense.Engine().(type) {
	case nil, tensor.StdEng, gorgonia.StandardEngine, *engine, *cloningEngine, *idleEngine:
		tensor.WithEngine(with)(dense)
	}
}
