package engine

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

// Average returns the weighted mean of each value over the ranks.
func (m *Machine) Average(weight float64, values []float64) ([]float64, error) {
	sums := make([]float64, len(values)+1)
	for i := 0; i < len(values) && weight != 0; i++ {
		sums[i] = weight * values[i]
	}
	if sums[len(values)] = weight; weight < 0 {
		sums[len(values)] = math.NaN() // so that every rank refuses
	}
	request := &comm.Request{Kind: comm.AllReduce, Elem: comm.Float64, Data: prim.Bytes(sums), Label: "Average"}
	if err := m.ranks.world.Do(context.Background(), request); err != nil {
		return nil, m.named(err)
	}
	means, total := sums[:len(values)], sums[len(values)]
	if !(total > 0) || math.IsInf(total, 0) {
		return nil, m.named(fmt.Errorf("the weights of Average must be finite, not negative and not all 0; this rank's is %v", weight))
	}
	for i := range means {
		means[i] /= total
	}
	return means, nil
}

// CheckReplicas compares, bit for bit, the weights and running statistics that
// all ranks should share, and names the first that differs. It is collective.
func (m *Machine) CheckReplicas() error {
	return m.do(func() error {
		facts, failure := m.digests()
		difference, err := agree.Compare(m.ranks.world, "CheckReplicas", facts, failure)
		if difference != nil {
			return fmt.Errorf("the replicas differ: %v; every rank must apply the same updates", difference)
		}
		return err
	})
}

func (m *Machine) digests() ([]string, error) {
	tensors, err := m.weightsAndStatistics()
	if err != nil {
		return nil, err
	}
	if err := m.executor.Settle(); err != nil {
		return nil, midstream(err)
	}
	var facts []string
	chunk := make([]byte, state.PieceBytes)
	for i, t := range tensors {
		if params := m.planning.Params; i < len(params) && params[i].Ignored {
			continue
		}
		digest := sha256.New()
		err := t.InPieces(chunk, func(offset int, piece []byte) error {
			err := t.Read(offset, piece)
			digest.Write(piece)
			return err
		})
		if err != nil {
			return nil, midstream(err)
		}
		facts = append(facts, fmt.Sprintf("%q with the digest %x", t.Name, digest.Sum(nil)[:8]))
	}
	return facts, nil
}
