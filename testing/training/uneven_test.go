package training

import (
	"math"
	"path/filepath"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func TestUnevenData(t *testing.T) {
	dir := ddptest.TempDir(t)
	all := checks{
		"a weighted window":   weightedWindow,
		"equal weights":       equalWeights,
		"bad weights":         badWeights,
		"join with the norm":  joinWithBatchNorm,
		"resume after a join": func(j *job) { resumeAfterJoin(j, filepath.Join(dir, "joined")) },
	}
	for name, v := range map[string]variant{
		"own optimizer":   {},
		"in the plan":     {inPlan: true},
		"sharded state":   {true, []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer)}},
		"sharded weights": {true, []ddp.Option{ddp.WithSharding(ddp.ShardParams)}},
	} {
		all["short last batch, "+name] = func(j *job) { shortLastBatch(j, v) }
		all["join, "+name] = func(j *job) { join(j, v) }
		all["join windows, "+name] = func(j *job) { joinWindows(j, v) }
	}
	onRanks(t, 3, allreduce.Auto, all)
}

// Of 26 samples in steps of 12, the last step gives the ranks 1, 1 and 0.
func shortLastBatch(j *job, v variant) {
	train := func(tr *trainer) tensors {
		sampler, err := ddp.NewSampler(26, tr.vm.Rank(), tr.vm.WorldSize(), 1, ddp.WithBatchSize(tr.batch))
		j.ok(err)
		for sampler.Position().Epoch < 3 {
			batch := sampler.Next()
			j.ok(tr.vm.SetWeight(float64(len(batch))))
			tr.step(batch)
		}
		return tr.weights()
	}
	got := train(j.startVariant(design{batch: 4}.build(), j.momentum(), v, smallBuckets, ddp.WithUnevenData()))
	j.wantClose(got, train(j.start(design{batch: 12}, j.solo, ddp.WithUnevenData()).with(j.momentum())), 1e-9)
	j.wantOnAllRanks(got)
}

// Ranks have different numbers of batches in each epoch, and some have none.
func join(j *job, v variant) {
	tr := j.startVariant(design{batch: 2}.build(), j.adam(), v, smallBuckets, ddp.WithUnevenData())
	whole := j.start(design{batch: 6}, j.solo).with(j.adam())
	for epoch, batches := range [][]int{{1, 4, 2}, {3, 0, 0}, {2, 2, 2}} {
		samples := func(rank, step int) []int { return span(100*epoch+10*step+2*rank, 2) }
		for step := range batches[j.rank] {
			tr.step(samples(j.rank, step))
		}
		joined := 0
		j.ok(tr.vm.Join(func() error { joined++; return tr.update() }))
		if want := slices.Max(batches) - batches[j.rank]; joined != want {
			j.Errorf("epoch %d: joined %d steps, want %d", epoch, joined, want)
		}
		for step := range slices.Max(batches) {
			var active []int
			for rank, count := range batches {
				if step < count {
					active = append(active, samples(rank, step)...)
				}
			}
			whole.step(active)
		}
		j.wantClose(tr.weights(), whole.weights(), 1e-9)
		j.wantOnAllRanks(tr.weights())
	}
}

// Rank 2 makes windows of three runs while the others have no data at all.
func joinWindows(j *job, v variant) {
	train := func(tr *trainer) {
		for first := 0; first < 12; first += 6 {
			tr.do(tr.vm.Accumulate, span(first, 2))
			tr.do(tr.vm.Accumulate, span(first+2, 2))
			tr.step(span(first+4, 2))
		}
	}
	tr := j.startVariant(design{batch: 2}.build(), j.momentum(), v, smallBuckets, ddp.WithUnevenData())
	if j.rank == 2 {
		train(tr)
	}
	j.ok(tr.vm.Join(tr.update))
	alone := j.start(design{batch: 2}, j.solo).with(j.momentum())
	train(alone)
	j.wantClose(tr.weights(), alone.weights(), 1e-9)
}

// The ranks have drawn different numbers of dropout masks, and the file has one count.
func resumeAfterJoin(j *job, path string) {
	start := func() *trainer {
		return j.start(design{batch: 2, dropout: true}, ddp.WithUnevenData(), ddp.WithSeed(1)).with(j.adam())
	}
	steady, resumed := start(), start()
	for step := range 2 * j.rank {
		steady.do(steady.vm.Accumulate, steady.share(step))
		steady.step(steady.share(step))
	}
	j.ok(steady.vm.Join(steady.update))
	j.ok(checkpoint.Save(path, steady.run(nil), nil))
	_, err := checkpoint.Load(path, resumed.run(nil))
	j.ok(err)
	j.wantSame(resumed.train(5, 8), steady.train(5, 8))
}

// A rank that has run out must add nothing to the statistics either.
func joinWithBatchNorm(j *job) {
	for name, opts := range inOrder(map[string][]ddp.Option{"local": nil, "synced": {ddp.WithSyncBatchNorm()}}) {
		d := design{batch: 4, norm: true}
		tr := j.start(d, append(opts, ddp.WithUnevenData())...).with(j.momentum())
		for step := 0; j.rank == 1 && step < 3; step++ {
			tr.step(span(4*step, 4))
		}
		j.ok(tr.vm.Join(tr.update))
		j.about(name).wantClose(tr.weights(), j.start(d, j.solo).with(j.momentum()).train(0, 3), 1e-9)
	}
}

func weightedWindow(j *job) {
	tr := j.start(design{batch: 4}, smallBuckets, ddp.WithUnevenData())
	counts := [][]int{{4, 1}, {2, 0}, {3, 4}}
	var all []int
	for rank := range counts {
		all = slices.Concat(all, span(10*rank, counts[rank][0]), span(10*rank+5, counts[rank][1]))
	}
	for i, run := range []func() error{tr.vm.Accumulate, tr.vm.RunAll} {
		j.ok(tr.vm.SetWeight(float64(counts[j.rank][i])))
		tr.do(run, span(10*j.rank+5*i, counts[j.rank][i]))
	}
	j.wantClose(tr.grads(), j.gradsOf(design{}, all).scaled(2), 1e-12)
}

func equalWeights(j *job) {
	tr := j.start(design{batch: 2}, ddp.WithUnevenData()).with(j.momentum())
	j.ok(tr.vm.SetWeight(7))
	j.wantClose(tr.windows(3), j.start(design{batch: 2}).with(j.momentum()).windows(3), 1e-12)
}

func badWeights(j *job) {
	even := j.start(design{batch: 1})
	j.wantError(even.vm.SetWeight(2), "WithUnevenData")
	j.wantError(even.vm.Join(nil), "WithUnevenData")
	tr := j.start(design{batch: 1}, ddp.WithUnevenData())
	j.wantError(tr.vm.SetWeight(-1), "-1")
	j.wantError(tr.vm.SetWeight(math.NaN()), "NaN")
}
