package ddp

import (
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/values"
)

// SyncWeights makes every parameter's Value whole and current, until the next
// training run, which takes in any changes to it. It is collective.
//
// It is needed where the machine holds the weights: with WithSharding, with
// WithTensorParallel, and with WithOptimizer on a GPU. There a parameter's Value
// is otherwise an empty tensor (NaN for a scalar), and it has no Grad. Elsewhere
// SyncWeights does nothing.
func (m *Machine) SyncWeights() error {
	return m.onDevice(func() error {
		if m.resident == nil {
			return nil
		}
		if err := m.resident.take(false); err != nil {
			return err
		}
		return m.fail(m.resident.handBack())
	})
}

// resident moves weights between the user's nodes and the machine's own memory.
type resident struct {
	machine *Machine
	store   *store
	// hollow is each parameter's value while the machine's copy is the only one.
	hollow []gorgonia.Value
	freed  bool
}

func newResident(m *Machine) *resident {
	r := &resident{machine: m, store: m.newStore(m.planner.Layout.Weights)}
	for _, leaf := range m.planner.Model.Params {
		r.hollow = append(r.hollow, values.Like(leaf.Value()).Hollow())
	}
	return r
}

// isWhole reports whether this rank holds all of every weight.
func (r *resident) isWhole() bool {
	p := r.machine.planner
	return p.Sharding != distribute.ShardParams && len(p.Divided) == 0
}

// take copies in each weight that has a real value, and with release leaves its node hollow.
func (r *resident) take(release bool) error {
	if release && !r.freed {
		r.freed = true
		defer r.machine.returnGarbage() // the first weights, before the first step needs memory of its own
	}
	for i, leaf := range r.machine.planner.Model.Params {
		value := leaf.Value()
		if value == r.hollow[i] {
			continue
		}
		if err := leaf.Spec.Check(value); err != nil {
			return fmt.Errorf("the parameter %q %w", leaf.Name, err)
		}
		if err := r.machine.executor.Settle(); err != nil {
			return r.machine.fail(err)
		}
		if err := r.store.write(i, 0, values.Flat(value)); err != nil {
			return err
		}
		if release {
			if err := gorgonia.Let(leaf.Node, r.hollow[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// handBack gives each hollow node its value. Ranks may differ in which are
// hollow, so all take part in reading every weight that is spread over them.
func (r *resident) handBack() error {
	if err := r.machine.executor.Settle(); err != nil {
		return err
	}
	for i, leaf := range r.machine.planner.Model.Params {
		isHollow := leaf.Value() == r.hollow[i]
		if !isHollow && r.isWhole() {
			continue
		}
		value, memory := values.Like(r.hollow[i]).New()
		if err := r.store.read(i, 0, memory); err != nil {
			return err
		}
		if isHollow {
			if err := gorgonia.Let(leaf.Node, value); err != nil {
				return err
			}
		}
	}
	return nil
}
