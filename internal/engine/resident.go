package engine

import (
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/values"
)

// SyncWeights gives every parameter its whole, current value.
func (m *Machine) SyncWeights() error {
	return m.do(func() error {
		if m.resident == nil {
			return nil
		}
		if err := m.resident.take(false); err != nil {
			return err
		}
		return midstream(m.resident.handBack())
	})
}

// resident moves weights between the user's nodes and the machine's own memory.
type resident struct {
	planning *Planning
	store    *store
	// hollow is each parameter's value while the machine's copy is the only one.
	hollow []gorgonia.Value
	freed  bool
}

func newResident(p *Planning, weights *store) *resident {
	r := &resident{planning: p, store: weights}
	for _, leaf := range p.Model.Params {
		r.hollow = append(r.hollow, values.Like(leaf.Value()).Hollow())
	}
	return r
}

// start frees the user's copy at once if no rank is meant to hold all weights.
func (r *resident) start() error {
	if r.planning.Layout.Sharding != distribute.ShardParams {
		return nil
	}
	return r.take(true)
}

// isWhole reports whether this rank holds all of every weight.
func (r *resident) isWhole() bool {
	p := r.planning
	return p.Sharding != distribute.ShardParams && len(p.Divided) == 0
}

// take copies in each weight that has a real value, and with release leaves its node hollow.
func (r *resident) take(release bool) error {
	if release && !r.freed {
		r.freed = true
		defer returnGarbage(r.planning.Bytes()) // the first weights, before the first step needs memory of its own
	}
	for i, leaf := range r.planning.Model.Params {
		value := leaf.Value()
		if value == r.hollow[i] {
			continue
		}
		if err := leaf.Spec.Check(value); err != nil {
			return fmt.Errorf("the parameter %q %w", leaf.Name, err)
		}
		if err := r.store.executor.Settle(); err != nil {
			return midstream(err)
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
	if err := r.store.executor.Settle(); err != nil {
		return err
	}
	for i, leaf := range r.planning.Model.Params {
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
