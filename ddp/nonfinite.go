package ddp

import "fmt"

// NonFiniteError is what RunAll returns, on every rank, when a gradient holds a
// NaN or an infinity, or a number so large that the sum over the ranks, the
// optimizer's moments, the clipping norm or Float16 compression would overflow.
// The step has changed no weight or running statistic, and the gradients are
// cleared, so training may go on.
type NonFiniteError struct {
	// Rank is the lowest rank whose own gradient of Param was at fault. If only
	// the clipping norm was not finite, Rank is -1 and Param is empty.
	Rank  int
	Param string
}

func (e *NonFiniteError) Error() string {
	if e.Rank < 0 {
		return "the norm of the averaged gradients is not finite; lower the learning rate"
	}
	return fmt.Sprintf("the gradient of %q is not finite (NaN, infinite, or so large that the step would overflow) on rank %d; "+
		"check that rank's data, or lower the learning rate",
		e.Param, e.Rank)
}
