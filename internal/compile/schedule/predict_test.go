package schedule

import (
	"math"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/cost"
)

func TestPredictionSplitsHiddenFromExposed(t *testing.T) {
	p := parse("heavy A, start A, heavy B, wait A, heavy C A")
	model := &cost.Model{Measured: map[string]float64{}}
	for _, in := range p {
		model.Measured[cost.Signature(in)] = 1
	}
	for link, exposed := range map[cost.Link]float64{{Latency: 0.5}: 0, {Latency: 3}: 2, {Latency: 0.5, Busy: 1}: 0.5} {
		model.Links[0] = link
		got := Predict(p, TimesOf(p, model))
		if got.Compute != 3 || math.Abs(got.Step-3-exposed) > 1e-12 || math.Abs(got.Exposed[p[1].Collective]-exposed) > 1e-12 {
			t.Errorf("%+v: got %+v, want %v exposed", link, got, exposed)
		}
	}
}

func TestPredictionFollowsTheSlowestRank(t *testing.T) {
	p := parse("heavy A, start A, heavy B, wait A, heavy C A")
	model := &cost.Model{Measured: map[string]float64{}, Straggle: 0.5}
	for _, in := range p {
		model.Measured[cost.Signature(in)] = 1
	}
	model.Links[0].Latency = 2
	if got := Predict(p, TimesOf(p, model)); got.Compute != 4.5 || got.Step != 5 {
		t.Errorf("got %+v, want 4.5 of compute in a step of 5", got)
	}
}
