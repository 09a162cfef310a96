package engine

import (
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/front/importer"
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

// resident moves weights between the user's tensors and the machine's own
// memory. It empties and refills those very tensors, so that another graph
// that shares one never sees a stale value.
type resident struct {
	layout *distribute.Layout
	params []*importer.Leaf
	store  *store
	// hollow is each parameter's value while the machine's copy is the only one, or else nil.
	hollow   []gorgonia.Value
	edits    []edits
	digester digester
	freed    bool
}

// edits tracks what the program has done to a weight. Under sharding, a change
// that one rank makes alone ends up as a mixture on all, which no comparison of
// the weights themselves would show.
type edits struct {
	// given is the digest of the value that the machine last handed back, and now that of the one last taken.
	given, now uint32
	// past is a running digest of the changed values that were trained on.
	past uint32
}

func (e edits) digest(d *digester) uint32 {
	if e.now == e.given {
		return e.past
	}
	return d.fold(e.past, uint64(e.now))
}

func newResident(p *Planning, weights *store) *resident {
	params := p.Model.Params
	return &resident{layout: p.Layout, params: params, store: weights, hollow: make([]gorgonia.Value, len(params)), edits: make([]edits, len(params))}
}

// start frees the user's copy at once if no rank is meant to hold all weights.
func (r *resident) start() error {
	if r.layout.Sharding != distribute.ShardParams {
		return nil
	}
	return r.take(true)
}

// holdsWhole reports whether this rank holds all of a parameter.
func (r *resident) holdsWhole(i int) bool { return r.store.among[i] == nil }

// isWhole reports whether this rank holds all of every parameter.
func (r *resident) isWhole() bool {
	for i := range r.params {
		if !r.holdsWhole(i) {
			return false
		}
	}
	return true
}

func (r *resident) isHollow(i int) bool {
	return r.hollow[i] != nil && r.params[i].Value() == r.hollow[i]
}

// take copies in each weight that has a real value, and with release empties its tensor.
func (r *resident) take(release bool) error {
	var owners map[gorgonia.Value]string
	for i, leaf := range r.params {
		if r.isHollow(i) {
			continue
		}
		value := leaf.Value()
		if err := leaf.Spec.Check(value); err != nil {
			return fmt.Errorf("the parameter %q %w", leaf.Name, err)
		}
		if twin, tied := owners[value]; tied {
			return fmt.Errorf("the parameters %q and %q share one tensor, which a machine that holds the weights would train as two; use one node in both places", twin, leaf.Name)
		}
		if owners == nil {
			owners = map[gorgonia.Value]string{}
		}
		owners[value] = leaf.Name
		if err := r.store.executor.Settle(); err != nil {
			return midstream(err)
		}
		if err := r.store.write(i, 0, r.digester.flat(value)); err != nil {
			return err
		}
		r.edits[i].now = r.digester.of(value)
	}
	if release && owners != nil {
		r.release()
	}
	return nil
}

func (r *resident) release() {
	bytes := 0
	for i, leaf := range r.params {
		r.hollow[i] = leaf.Value()
		values.Empty(r.hollow[i])
		r.edits[i] = edits{past: r.edits[i].digest(&r.digester)}
		bytes += leaf.Spec.Bytes()
	}
	if !r.freed { // the first weights, before the first step needs memory of its own
		r.freed = true
		returnGarbage(bytes)
	}
}

// handBack refills each empty tensor. Ranks may differ in which are empty, so
// all take part in reading every weight that is spread over them.
func (r *resident) handBack() error {
	if err := r.store.executor.Settle(); err != nil {
		return err
	}
	for i, leaf := range r.params {
		if !r.isHollow(i) && r.holdsWhole(i) {
			continue
		}
		memory := make([]byte, leaf.Spec.Bytes())
		if err := r.store.read(i, 0, memory); err != nil {
			return err
		}
		if r.isHollow(i) {
			values.Refill(r.hollow[i], memory)
			r.hollow[i] = nil
			r.edits[i].given = extend(0, memory)
			r.edits[i].now = r.edits[i].given
		}
	}
	return nil
}

// forgetEdits follows a load, which gave all ranks the same weights.
func (r *resident) forgetEdits() {
	for i, leaf := range r.params {
		r.edits[i] = edits{}
		if !r.isHollow(i) {
			r.edits[i].given = r.digester.of(leaf.Value())
			r.edits[i].now = r.edits[i].given
		}
	}
}

// digest returns what all ranks must agree on for a parameter.
func (r *resident) digest(i int) (uint32, error) {
	sum := r.edits[i].digest(&r.digester)
	if !r.holdsWhole(i) {
		return sum, nil
	}
	for _, run := range r.store.runs[i] {
		part, err := r.store.executor.Checksum(r.store.buffer, run.At, run.Len)
		if err != nil {
			return 0, err
		}
		sum = r.digester.fold(sum, uint64(part))
	}
	return sum, nil
}
