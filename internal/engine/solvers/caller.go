package solvers

import (
	"runtime"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/internal/front/inspect"
)

// GorgoniaName returns the Stepper's name for a kind of Gorgonia's solvers.
func GorgoniaName(kind string) string { return gorgoniaPrefix + kind }

const (
	gorgoniaPrefix  = "gorgonia."
	vanilla         = gorgoniaPrefix + inspect.SolverVanilla
	momentum        = gorgoniaPrefix + inspect.SolverMomentum
	adam            = gorgoniaPrefix + inspect.SolverAdam
	adamW           = gorgoniaPrefix + inspect.SolverAdamW
	rmsProp         = gorgoniaPrefix + inspect.SolverRMSProp
	adaGrad         = gorgoniaPrefix + inspect.SolverAdaGrad
	barzilaiBorwein = gorgoniaPrefix + inspect.SolverBarzilaiBorwein
)

// stack is enough frames to reach from an engine's method, through the tensor
// package and a solver's helpers, to the solver's Step.
type stack [8]uintptr

// caller is what called an engine.
type caller struct {
	solver *Stepper // nil if the program did
	clones bool     // the solver's Step itself called Clone
}

var callers = struct {
	sync.RWMutex
	known map[stack]caller
	kinds map[string]*Stepper
}{known: map[stack]caller{}, kinds: map[string]*Stepper{}}

// callingSolver finds the solver of Gorgonia's that is at work. Only the stack
// can tell a solver's clone of a gradient from one that a program makes for its log.
func callingSolver() caller {
	var pcs stack
	depth := runtime.Callers(3, pcs[:])
	callers.RLock()
	c, known := callers.known[pcs]
	callers.RUnlock()
	if known {
		return c
	}
	callers.Lock()
	defer callers.Unlock()
	if kind, callee := solverIn(pcs, depth); kind != "" {
		if callers.kinds[kind] == nil {
			callers.kinds[kind] = &Stepper{Name: GorgoniaName(kind), Stateful: kind != inspect.SolverVanilla}
		}
		c = caller{solver: callers.kinds[kind], clones: callee == "gorgonia.org/tensor.(*Dense).Clone"}
	}
	callers.known[pcs] = c
	return c
}

// solverIn returns the kind of the solver whose Step is on the stack, and the function that it called.
func solverIn(pcs stack, depth int) (kind, callee string) {
	frames := runtime.CallersFrames(pcs[:depth])
	for more := depth > 0; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		method, isGorgonias := strings.CutPrefix(frame.Function, "gorgonia.org/gorgonia.(*")
		kind, isStep := strings.CutSuffix(method, ").Step")
		if isGorgonias && isStep {
			return kind, callee
		}
		callee = frame.Function
	}
	return "", ""
}
