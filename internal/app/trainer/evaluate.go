package trainer

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
)

// Score is how well a model predicts the held-out data. Beside its loss a
// regression has a Fit, a fine-tuned model a Surprise, and all else an Accuracy.
type Score struct {
	TestLoss float64 `json:"test_loss"`
	*Accuracy
	*Fit
	*Surprise
}

// Surprise is the exponential of a language model's loss.
type Surprise struct {
	TestPerplexity float64 `json:"test_perplexity"`
}

// Accuracy is the share of predictions that are right.
type Accuracy struct {
	TestAccuracy float64 `json:"test_accuracy"`
}

// Fit is the share of the labels' variance that a regression explains, and its
// root mean square error in their own units.
type Fit struct {
	TestR2   float64 `json:"test_r2"`
	TestRMSE float64 `json:"test_rmse"`
}

// totals are sums over predictions.
type totals struct{ loss, right, count float64 }

func (t *totals) addClass(scores []float32, class int) {
	best, logTotal := softmax(scores)
	t.loss += logTotal - float64(scores[class])
	t.count++
	if best == class {
		t.right++
	}
}

func classScore(sums totals) Score {
	return Score{TestLoss: sums.loss / sums.count, Accuracy: &Accuracy{sums.right / sums.count}}
}

// classBaseline scores a model that knows only how common each class is in
// training. It adds one to each count, so that no class is impossible.
func classBaseline(train, test []float64) Score {
	sums, all := totals{right: test[slices.Index(train, slices.Max(train))]}, 0.0
	for _, count := range train {
		all += count + 1
	}
	for class, count := range test {
		sums.loss -= count * math.Log((train[class]+1)/all)
		sums.count += count
	}
	return classScore(sums)
}

// evaluate is measure for a run that cannot go on without a score.
func (r *Run) evaluate() (Score, error) {
	score, err := r.measure()
	if err == nil && !isFinite(score.TestLoss) {
		err = &SharedError{fmt.Sprintf("the held-out loss is %v: look for extreme values in the data, or %s", score.TestLoss, divergenceAdvice)}
	}
	return score, err
}

// measure scores every held-out prediction once. All ranks make the same
// number of runs, as sharded weights require.
func (r *Run) measure() (Score, error) {
	test := r.task.test
	m, err := r.use(r.model.Batch)
	if err != nil {
		return Score{}, err
	}
	sampler, err := ddp.NewSampler(test.Len(), r.group.Rank(), r.group.WorldSize(), 0, ddp.WithBatchSize(m.Batch), ddp.WithoutShuffle())
	if err != nil {
		return Score{}, err
	}
	var own totals
	for range sampler.Steps() {
		samples := sampler.Next()
		fill(m, test, samples, 1)
		if err := r.machine.Evaluate(); err != nil {
			return Score{}, err
		}
		for slot, sample := range samples {
			test.score(m, slot, sample, &own)
		}
		if m.Pretrained {
			own.loss += m.LastLoss() * float64(m.Batch*m.Positions)
		}
		r.machine.Reset()
	}
	sums := []float64{own.loss, own.right, own.count}
	if err := allreduce.AllReduce(context.Background(), r.group, sums, allreduce.Sum); err != nil {
		return Score{}, err
	}
	return r.task.scoreOf(totals{sums[0], sums[1], sums[2]}), nil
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
