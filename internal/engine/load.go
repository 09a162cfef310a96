package engine

import (
	"cmp"
	"errors"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// load allocates the state and prepares the first program.
func (m *Machine) load() error {
	p, layout := m.planning, m.planning.Layout
	var shared []*program.Buffer
	if layout.Sharding != distribute.ShardParams {
		shared = append(shared, cmp.Or(layout.Packed, layout.Gradients))
	}
	if layout.Sharding == distribute.ShardOptimizer {
		shared = append(shared, layout.Weights)
	}
	for _, buffer := range shared {
		if err := m.executor.Share(buffer, program.World); err != nil {
			return midstream(err)
		}
	}
	m.bindings, m.statistics = newBindings(m.executor, p.Model), newStatistics(p.Model.Statistics)
	if layout.Resident {
		m.resident = newResident(p, newStore(m.executor, m.ranks, p, layout.Weights))
	}
	if layout.Uneven {
		m.uneven = newUneven(m.executor, m.ranks.world, p)
	}
	var err error
	if m.gradients, err = newGradients(m.executor, p); err != nil {
		return err
	}
	m.programs, err = newPrograms(p, m.bindings, m.config)
	return errors.Join(err, startLowRanks(m.executor, layout))
}

// startLowRanks gives PowerSGD the same random bases on every rank, and no residuals.
func startLowRanks(executor *exec.Executor, layout *distribute.Layout) error {
	for i, low := range layout.LowRanks {
		basis, residual := low.Basis.Buffer, low.Residual.Buffer
		memory := make([]byte, basis.Bytes())
		for j := range basis.Len {
			basis.DType.Set(memory, j, prim.Normal.Draw(uint64(i), uint64(j)))
		}
		if err := cmp.Or(executor.Write(basis, 0, memory), executor.Clear(residual)); err != nil {
			return err
		}
	}
	return nil
}
