package engine

import (
	"context"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
)

// Average returns the weighted mean of each value over the ranks.
func (m *Machine) Average(weight float64, values []float64) ([]float64, error) {
	sums := make([]float64, len(values)+1)
	for i := 0; i < len(values) && weight != 0; i++ {
		sums[i] = weight * values[i]
	}
	sums[len(values)] = weight
	if weight < 0 {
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
