package schedule

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/cost"
)

// layers has a weight of 4 MB and a bias become ready every 5 ms.
func layers(link cost.Link) Backward {
	b := Backward{End: 0.020, AfterPerByte: 0.4e-9}
	b.Links[0] = link
	for layer := range 4 {
		ready := 0.005 * float64(layer+1)
		b.Gradients = append(b.Gradients, Gradient{Bytes: 4e3, Ready: ready - 0.004}, Gradient{Bytes: 4e6, Ready: ready})
	}
	return b
}

func TestMergesOnlyWhereNoOverlapIsLost(t *testing.T) {
	for name, c := range map[string]struct {
		link cost.Link
		want []int
	}{
		"fast: a bias rides with its weight":            {cost.Network(2, 100e9, 20e-6), []int{2, 2, 2, 2}},
		"slow: all that queues behind the first merges": {cost.Network(2, 1e9, 20e-6), []int{2, 6}},
		"far: one latency outweighs all overlap":        {cost.Network(2, 100e9, 0.05), []int{8}},
	} {
		if got := layers(c.link).Merge(); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

// atPace returns b with compute that takes so many times longer.
func atPace(b Backward, pace float64) Backward {
	b.End, b.Gradients = pace*b.End, slices.Clone(b.Gradients)
	for i := range b.Gradients {
		b.Gradients[i].Ready *= pace
	}
	return b
}

// Thousands of small gradients, each ready just after the last, must not add up
// to one late bucket; nor may a slower step find the link idle.
func TestMergingCostsLittleAtAnyDepthAndPace(t *testing.T) {
	random := rand.New(rand.NewPCG(11, 12))
	for trial := range 300 {
		b, bytes := Backward{End: 0.1}, 0
		for range 1 + int(math.Pow(5000, random.Float64())) {
			g := Gradient{Bytes: int(math.Pow(1e6, random.Float64())), Ready: b.End * (1 + 2*random.Float64()) / 3}
			b.Gradients, bytes = append(b.Gradients, g), bytes+g.Bytes
		}
		slices.SortFunc(b.Gradients, func(a, b Gradient) int { return cmp.Compare(a.Ready, b.Ready) })
		wire := b.End * math.Pow(10, 2*random.Float64()-1)
		b.Links[0] = cost.Link{Latency: 1e-5 * random.Float64(), PerByte: wire / float64(bytes)}
		merged, apart := b.Merge(), slices.Repeat([]int{1}, len(b.Gradients))
		for _, pace := range []float64{1, 1.5, Slowest} {
			slow := atPace(b, pace)
			if got, unmerged := slow.finish(merged, 0), slow.finish(apart, 0); got > 1.011*unmerged {
				t.Fatalf("trial %d, pace %v: %d gradients land at %v, and as %d buckets at %v", trial, pace, len(apart), unmerged, len(merged), got)
			}
		}
		if len(merged) > 400 {
			t.Fatalf("trial %d: %d gradients make %d buckets", trial, len(apart), len(merged))
		}
	}
}

func TestCutsPiecesOnlyWhereThatGains(t *testing.T) {
	slow := layers(cost.Network(2, 1e9, 20e-6))
	counts := slow.Merge()
	if piece := slow.Piece(counts); piece == 0 || slow.finish(counts, piece) > slow.finish(counts, 0)-0.003 {
		t.Errorf("pieces of %d bytes hide too little of the update", piece)
	}
	if slow.AfterPerByte = 0; slow.Piece(counts) != 0 {
		t.Errorf("pieces of %d bytes with no update to hide", slow.Piece(counts))
	}
}

func TestPredictionSplitsHiddenFromExposed(t *testing.T) {
	p := parse("heavy A, start A, heavy B, wait A, heavy C A")
	model := &cost.Model{Measured: map[string]float64{}}
	for _, in := range p {
		model.Measured[cost.Signature(in)] = 1
	}
	for link, exposed := range map[cost.Link]float64{{Latency: 0.5}: 0, {Latency: 3}: 2, {Latency: 0.5, Busy: 1}: 0.5} {
		model.Links[0] = link
		got := Predict(p, model)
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
	if got := Predict(p, model); got.Compute != 4.5 || got.Step != 5 {
		t.Errorf("got %+v, want 4.5 of compute in a step of 5", got)
	}
}
