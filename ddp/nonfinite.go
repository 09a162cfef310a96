package ddp

import (
	"cmp"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/agree"
	"github.com/lockstep/lockstep/internal/prim"
)

// NonFiniteError is what RunAll returns, on every rank, when a gradient holds a
// NaN or an infinity. No such value has reached a weight, and the gradients are
// cleared, so training may go on. With WithOptimizer, buckets that were sent
// before the bad one have been updated, alike on all ranks.
type NonFiniteError struct {
	// Rank is the lowest rank whose own gradient of Param was not finite. If
	// all were, and only their sum or compression overflowed, it is -1 and Param is empty.
	Rank  int
	Param string
}

func (e *NonFiniteError) Error() string {
	if e.Rank < 0 {
		return "the gradients overflowed while being compressed or summed; lower the learning rate, or use bf16 in place of fp16"
	}
	return fmt.Sprintf("the gradient of %q is not finite (NaN or infinite) on rank %d; check that rank's data, or lower the learning rate",
		e.Param, e.Rank)
}

// blameNonFinite finds the first bad gradient. All ranks have seen the verdict.
func (m *Machine) blameNonFinite() error {
	layout := m.planner.Layout
	flags := prim.Bytes(make([]float64, layout.Flags.Len))[:layout.Flags.Bytes()]
	if err := m.executor.Read(flags, layout.Flags, 0); err != nil {
		return m.fail(err)
	}
	first := 0
	for first < len(layout.Flagged) && !math.IsNaN(layout.DType.Get(flags, first)) {
		first++
	}
	table := agree.NewTable(m.world, "the search for a NaN", 1)
	if err := cmp.Or(table.Exchange(float64(first)), m.gradients.clear(), m.startLowRanks()); err != nil {
		return m.fail(err)
	}
	blame, earliest := &NonFiniteError{Rank: -1}, len(layout.Flagged)
	for rank := range m.WorldSize() {
		if theirs := int(table.Row(rank)[0]); theirs < earliest {
			earliest, blame.Rank, blame.Param = theirs, rank, layout.Flagged[theirs].Name
		}
	}
	return blame
}
