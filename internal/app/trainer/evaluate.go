package trainer

import (
	"context"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
)

// evaluate scores every held-out prediction once. All ranks make the same
// number of runs, as sharded weights require.
func (r *Run) evaluate() (Score, error) {
	m, test := r.model, r.task.test
	sampler, err := ddp.NewSampler(test.Len(), r.group.Rank(), r.group.WorldSize(), 0, ddp.WithBatchSize(m.Batch), ddp.WithoutShuffle())
	if err != nil {
		return Score{}, err
	}
	var loss, right, count float64
	for range sampler.Steps() {
		samples := sampler.Next()
		fill(m, test, samples, 1)
		if err := r.machine.Evaluate(); err != nil {
			return Score{}, err
		}
		for slot, sample := range samples {
			for position := range m.Positions {
				class, found := test.answer(sample, position)
				if !found {
					break
				}
				scores := m.Scores(slot, position)
				best, logTotal := softmax(scores)
				loss += logTotal - float64(scores[class])
				if count++; best == class {
					right++
				}
			}
		}
		r.machine.Reset()
	}
	totals := []float64{loss, right, count}
	if err := allreduce.AllReduce(context.Background(), r.group, totals, allreduce.Sum); err != nil {
		return Score{}, err
	}
	if !isFinite(totals[0]) {
		return Score{}, &SharedError{fmt.Sprintf("the held-out loss is %v: look for extreme values in the data, or %s", totals[0], divergenceAdvice)}
	}
	return Score{totals[0] / totals[2], totals[1] / totals[2]}, nil
}

// softmax returns the first best class, and what to subtract from a score to
// get its log-probability.
func softmax(scores []float32) (best int, logTotal float64) {
	for class, score := range scores {
		if score > scores[best] {
			best = class
		}
	}
	total := 0.0
	for _, score := range scores {
		total += math.Exp(float64(score - scores[best]))
	}
	return best, float64(scores[best]) + math.Log(total)
}
