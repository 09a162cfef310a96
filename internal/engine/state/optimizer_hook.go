package state

import "gorgonia.org/gorgonia"

// OfOptimizer opens an *optim.Optimizer, and reports false for any other
// solver. Package optim sets it, so it is nil in a program without that package.
var OfOptimizer func(gorgonia.Solver) (SavableOptimizer, bool)

// Progress is an optimizer's state apart from its moments.
type Progress struct {
	Steps int64
	// Rate is the latest learning rate that the program set by hand, if any.
	Rate *float64
}

// SavableOptimizer adds what a checkpoint needs.
type SavableOptimizer interface {
	Optimizer
	// Attached reports whether a machine holds the moments.
	Attached() bool
	Progress() Progress
	// Moments lists the moments that the optimizer holds itself.
	Moments() []Tensor
	// Restore sets the progress. It replaces the optimizer's own moments with
	// zeros for the given weights, to be filled through Moments.
	Restore(progress Progress, weights []Tensor)
}
