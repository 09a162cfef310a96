package ddp

import (
	"cmp"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/front/values"
	"gorgonia.org/gorgonia"
)

// NonFiniteError is what RunAll returns, on every rank, when a gradient holds a
// NaN or an infinity, or a number too large for Float16 compression. The step
// has changed no weight or running statistic, and the gradients are cleared, so
// training may go on.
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
	return fmt.Sprintf("the gradient of %q is not finite (NaN, infinite, or past fp16's range if so compressed) on rank %d; "+
		"check that rank's data, or lower the learning rate",
		e.Param, e.Rank)
}

// blameNonFinite finds the first bad gradient. All ranks have seen the verdict.
func (m *Machine) blameNonFinite() error {
	layout := m.planner.Layout
	m.visitStatistics(values.Write)
	flags := make([]byte, layout.Flags.Bytes())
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

// keepStatistics copies the running statistics, for blameNonFinite to put back.
func (m *Machine) keepStatistics() {
	m.visitStatistics(func(value gorgonia.Value, kept []byte) { values.Read(kept, value) })
}

func (m *Machine) visitStatistics(visit func(value gorgonia.Value, kept []byte)) {
	for i, leaf := range m.planner.Model.Statistics {
		if i == len(m.statistics) {
			m.statistics = append(m.statistics, make([]byte, leaf.Spec.Bytes()))
		}
		visit(leaf.Value(), m.statistics[i])
	}
}
