package solvers

import (
	"runtime"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/internal/front/inspect"
)

// GorgoniaName returns the Stepper's name for a kind of Gorgonia's solvers.
func GorgoniaName(kind string) string { return "gorgonia." + kind }

// stack is enough frames to reach from an engine's method, through the tensor
// package and a solver's helpers, to the solver's Step.
type stack [8]uintptr

var callers = struct {
	sync.RWMutex
	known map[stack]*Stepper
	kinds map[string]*Stepper
}{known: map[stack]*Stepper{}, kinds: map[string]*Stepper{}}

// callingSolver returns the solver of Gorgonia's that called the engine, or nil
// if the program did. Only the stack can tell a solver's clone of a gradient
// from one that a program makes for its log.
func callingSolver() *Stepper {
	var pcs stack
	depth := runtime.Callers(3, pcs[:])
	callers.RLock()
	s, known := callers.known[pcs]
	callers.RUnlock()
	if known {
		return s
	}
	callers.Lock()
	defer callers.Unlock()
	if kind := solverIn(pcs, depth); kind != "" {
		if callers.kinds[kind] == nil {
			callers.kinds[kind] = &Stepper{Name: GorgoniaName(kind), Stateful: kind != inspect.SolverVanilla}
		}
		s = callers.kinds[kind]
	}
	callers.known[pcs] = s
	return s
}

func solverIn(pcs stack, depth int) (kind string) {
	frames := runtime.CallersFrames(pcs[:depth])
	for more := depth > 0; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		method, isGorgonias := strings.CutPrefix(frame.Function, "gorgonia.org/gorgonia.(*")
		kind, isStep := strings.CutSuffix(method, ").Step")
		if isGorgonias && isStep {
			return kind
		}
	}
	return ""
}
