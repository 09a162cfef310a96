package engine

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/program"
)

// replicas checks that the ranks hold the same weights, and update them alike.
type replicas struct {
	world *comm.Comm
	// weights begins with the parameters. statistics holds the rest as a step found them.
	weights    []*importer.Leaf
	params     int
	statistics *statistics
	resident   *resident
	solver     *SolverConfig

	digester digester
	digests  []uint32 // of weights, then of statistics
	// rules is a running digest of the optimizer's settings. Under sharding, a
	// difference that lasted one step would leave no other trace.
	rules uint32
	rule  []byte // scratch
}

func newReplicas(world *comm.Comm, model *importer.Model, s *statistics, r *resident, solver *SolverConfig) *replicas {
	weights := slices.Concat(model.Params, model.Frozen)
	return &replicas{world: world, weights: weights, params: len(model.Params), statistics: s, resident: r, solver: solver}
}

// noteRule adds a step's settings to the running digest.
func (r *replicas) noteRule(args *program.Step) {
	r.rule = r.solver.appendRule(r.rule[:0], args)
	r.rules = extend(r.rules, r.rule)
}

// digest reads all weights, and returns one number for them and the settings so far.
func (r *replicas) digest() (uint32, error) {
	r.digests = r.digests[:0]
	for i := range r.weights {
		digest, err := r.digestOf(i)
		if err != nil {
			return 0, err
		}
		r.digests = append(r.digests, digest)
	}
	for _, kept := range r.statistics.kept {
		r.digests = append(r.digests, extend(0, kept))
	}
	sum := r.rules
	for _, digest := range r.digests {
		sum = r.digester.fold(sum, uint64(digest))
	}
	return sum, nil
}

func (r *replicas) digestOf(i int) (uint32, error) {
	leaf := r.weights[i]
	if leaf.Ignored {
		return 0, nil
	}
	if r.resident != nil && i < r.params {
		if err := r.resident.store.executor.Settle(); err != nil {
			return 0, err
		}
		return r.resident.digest(i)
	}
	if err := leaf.Spec.Check(leaf.Value()); err != nil {
		return 0, fmt.Errorf("the weight %q %w", leaf.Name, err)
	}
	return r.digester.of(leaf.Value()), nil
}

// compare names the first thing in which the ranks differ, going by the latest digest.
// A rank that could not take one gives the reason.
func (r *replicas) compare(failure error) error {
	var facts []string
	if failure == nil {
		facts = append(r.solver.facts(), fmt.Sprintf("earlier optimizer settings with the digest %08x", r.rules))
		for i, leaf := range slices.Concat(r.weights, r.statistics.leaves) {
			facts = append(facts, fmt.Sprintf("%q with the digest %08x", leaf.Name, r.digests[i]))
		}
	}
	difference, err := agree.Compare(r.world, "the replica check", facts, failure)
	if difference != nil {
		return fmt.Errorf("the replicas differ: %v; every rank must load the same weights, and update them with the same settings", difference)
	}
	return err
}
