package ddp_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/ddp"
)

func newSamplers(t *testing.T, samples, world int, seed uint64, opts ...ddp.SamplerOption) []*ddp.Sampler {
	t.Helper()
	samplers := make([]*ddp.Sampler, world)
	for rank := range samplers {
		var err error
		if samplers[rank], err = ddp.NewSampler(samples, rank, world, seed, opts...); err != nil {
			t.Fatal(err)
		}
	}
	return samplers
}

// dealStep takes a batch on every rank and interleaves them, which gives the shared order.
func dealStep(t *testing.T, samplers []*ddp.Sampler) (dealt []int) {
	t.Helper()
	batches := make([][]int, len(samplers))
	for rank, s := range samplers {
		batches[rank] = s.Next()
		if s.Position() != samplers[0].Position() {
			t.Fatalf("rank %d is at %+v, rank 0 at %+v", rank, s.Position(), samplers[0].Position())
		}
	}
	for i := range batches[0] {
		for _, batch := range batches {
			if i < len(batch) {
				dealt = append(dealt, batch[i])
			}
		}
	}
	return dealt
}

// Checkpoints hold only the seed, so these orders may never change.
func TestSamplerOrderIsFixed(t *testing.T) {
	s := newSamplers(t, 10, 1, 42)[0]
	for epoch, want := range [][]int{{5, 8, 1, 4, 0, 7, 2, 9, 6, 3}, {9, 2, 5, 7, 3, 6, 8, 0, 4, 1}} {
		if got := s.Epoch(epoch); !slices.Equal(got, want) {
			t.Errorf("epoch %d is %v, want %v", epoch, got, want)
		}
	}
}

// The answers are those of DistributedSampler(shuffle=False).
func TestSamplerTailsAsInPyTorch(t *testing.T) {
	for _, c := range []struct {
		samples int
		tail    ddp.SamplerOption
		want    [][]int
	}{
		{7, ddp.WithPaddedTail(), [][]int{{0, 3, 6}, {1, 4, 0}, {2, 5, 1}}},
		{7, ddp.WithDroppedTail(), [][]int{{0, 3}, {1, 4}, {2, 5}}},
		{2, ddp.WithPaddedTail(), [][]int{{0}, {1}, {0}, {1}, {0}}},
	} {
		for rank, s := range newSamplers(t, c.samples, len(c.want), 0, c.tail, ddp.WithoutShuffle()) {
			if got := s.Epoch(3); !slices.Equal(got, c.want[rank]) {
				t.Errorf("rank %d of %d has %v, want %v", rank, len(c.want), got, c.want[rank])
			}
		}
	}
}

func TestSamplerDealsEachSampleOnceAcrossAChangeOfWorld(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		samples, seed := 1+random.IntN(60), random.Uint64()
		whole := newSamplers(t, samples, 1, seed)[0]
		want := slices.Concat(whole.Epoch(0), whole.Epoch(1))
		for i, index := range slices.Sorted(slices.Values(want)) {
			if index != i/2 {
				t.Fatalf("%v is not two permutations", want)
			}
		}

		var got []int
		samplers := newSamplers(t, samples, 1+random.IntN(5), seed, ddp.WithBatchSize(1+random.IntN(7)))
		for range random.IntN(samplers[0].Steps() + 1) {
			got = append(got, dealStep(t, samplers)...)
		}
		at := samplers[0].Position()
		samplers = newSamplers(t, samples, 1+random.IntN(5), seed+1, ddp.WithBatchSize(1+random.IntN(7)))
		for _, s := range samplers {
			s.Epoch(at.Epoch) // an order from the old seed must not linger
			if err := s.Seek(at); err != nil {
				t.Fatal(err)
			}
		}
		for samplers[0].Position().Epoch < 2 {
			got = append(got, dealStep(t, samplers)...)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("resumed at %+v: dealt %v, want %v", at, got, want)
		}
	}
}

func TestSamplerBatchesMakeUpTheEpoch(t *testing.T) {
	for name, c := range map[string]struct {
		tail  []ddp.SamplerOption
		sizes []int // of rank 2's batches
	}{
		"exact": {nil, []int{4, 4, 0}},
		"pad":   {[]ddp.SamplerOption{ddp.WithPaddedTail()}, []int{4, 4, 4}},
		"drop":  {[]ddp.SamplerOption{ddp.WithDroppedTail()}, []int{4, 4}},
	} {
		s := newSamplers(t, 26, 3, 7, append(c.tail, ddp.WithBatchSize(4))...)[2]
		var dealt, sizes []int
		for s.Position().Epoch == 0 {
			batch := s.Next()
			dealt, sizes = append(dealt, batch...), append(sizes, len(batch))
		}
		if !slices.Equal(sizes, c.sizes) || s.Steps() != len(sizes) || !slices.Equal(dealt, s.Epoch(0)) {
			t.Errorf("%s: %d steps of sizes %v dealt %v; want sizes %v and %v", name, s.Steps(), sizes, dealt, c.sizes, s.Epoch(0))
		}
		if allocations := testing.AllocsPerRun(20, func() { s.Next() }); allocations != 0 {
			t.Errorf("%s: Next allocates %v times", name, allocations)
		}
	}
}

func TestSamplerShufflesEvenly(t *testing.T) {
	const epochs, permutations = 24000, 24
	counts := map[[4]int]int{}
	s := newSamplers(t, 4, 1, 0)[0]
	for epoch := range epochs {
		counts[[4]int(s.Epoch(epoch))]++
	}
	for order, count := range counts {
		if len(counts) != permutations || count < 850 || count > 1150 { // about five deviations
			t.Fatalf("of %d orders, %v came %d times, want about %d", len(counts), order, count, epochs/permutations)
		}
	}
}

func TestSamplerRefusesBadInput(t *testing.T) {
	failure := func(_ *ddp.Sampler, err error) error { return err }
	s := newSamplers(t, 10, 1, 0)[0]
	for want, err := range map[string]error{
		"0 samples":      failure(ddp.NewSampler(0, 0, 1, 0)),
		"world size 0":   failure(ddp.NewSampler(5, 0, 0, 0)),
		"rank 2":         failure(ddp.NewSampler(5, 2, 2, 0)),
		"rank -1":        failure(ddp.NewSampler(5, -1, 2, 0)),
		"batch size 0":   failure(ddp.NewSampler(5, 0, 1, 0, ddp.WithBatchSize(0))),
		"contradict":     failure(ddp.NewSampler(5, 0, 1, 0, ddp.WithPaddedTail(), ddp.WithDroppedTail())),
		"drop all 5":     failure(ddp.NewSampler(5, 0, 2, 0, ddp.WithBatchSize(3), ddp.WithDroppedTail())),
		"epoch of 11":    s.Seek(ddp.SamplerPosition{Samples: 11, Offset: 1}),
		"no offset 10":   s.Seek(ddp.SamplerPosition{Samples: 10, Offset: 10}),
		"in epoch -1 of": s.Seek(ddp.SamplerPosition{Epoch: -1}),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want one with %q", err, want)
		}
	}
	if at := s.Position(); at != (ddp.SamplerPosition{Samples: 10}) {
		t.Errorf("refused seeks moved the sampler to %+v", at)
	}
	if err := s.Seek(ddp.SamplerPosition{Samples: 99, Epoch: 3}); err != nil || s.Position().Samples != 10 {
		t.Errorf("between epochs the data set may change, but got %v at %+v", err, s.Position())
	}
}
