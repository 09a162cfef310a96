package engine

import (
	"math"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// blameNonFinite finds the first bad gradient, and its rank. All ranks have seen the verdict.
func blameNonFinite(executor *exec.Executor, world *comm.Comm, layout *distribute.Layout) (rank int, param string, err error) {
	flags := make([]byte, layout.Flags.Bytes())
	if err := executor.Read(flags, layout.Flags, 0); err != nil {
		return 0, "", err
	}
	first := 0
	for first < len(layout.Flagged) && !math.IsNaN(layout.DType.Get(flags, first)) {
		first++
	}
	table := agree.NewTable(world, "the search for a NaN", 1)
	if err := table.Exchange(float64(first)); err != nil {
		return 0, "", err
	}
	rank, earliest := -1, len(layout.Flagged)
	for other := range world.WorldSize() {
		theirs := int(table.Row(other)[0])
		if theirs < earliest {
			earliest, rank, param = theirs, other, layout.Flagged[theirs].Name
		}
	}
	return rank, param, nil
}

// statistics keeps the running statistics as they were before a step, in case it must be undone.
type statistics struct {
	leaves []*importer.Leaf
	kept   [][]byte
}

func newStatistics(leaves []*importer.Leaf) *statistics {
	s := &statistics{leaves: leaves}
	for _, leaf := range leaves {
		s.kept = append(s.kept, make([]byte, leaf.Spec.Bytes()))
	}
	return s
}

func (s *statistics) keep() {
	for i, leaf := range s.leaves {
		values.Read(s.kept[i], leaf.Value())
	}
}

func (s *statistics) restore() {
	for i, leaf := range s.leaves {
		values.Write(leaf.Value(), s.kept[i])
	}
}
