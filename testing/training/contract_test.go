package training

import (
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

func TestContract(t *testing.T) {
	onRanks(t, 3, allreduce.Auto, checks{
		"accumulation":                  accumulation,
		"accumulation in the plan":      accumulationInThePlan,
		"unused, ignored and frozen":    unusedIgnoredAndFrozen,
		"running statistics":            runningStatistics,
		"evaluation":                    evaluation,
		"evaluation inside a window":    evaluationInsideAWindow,
		"dropout differs between ranks": dropoutDiffersBetweenRanks,
		"clipping":                      clipping,
		"average":                       average,
		"replica check":                 replicaCheck,
		"two machines":                  twoMachines,
	})
}

func accumulation(j *job) {
	tr := j.start(design{batch: 2}, smallBuckets)
	// Ranks take turns, so any traffic would meet the others' barrier.
	for turn := range j.world {
		if turn == j.rank {
			tr.do(tr.vm.Accumulate, tr.share(0))
			j.about("local").wantClose(tr.grads(), j.gradsOf(design{}, tr.share(0)), 1e-12)
			tr.do(tr.vm.Accumulate, tr.share(1))
		}
		j.ok(j.group.Barrier(j.Context()))
	}
	tr.step(tr.share(2))
	j.wantClose(tr.grads(), j.gradsOf(design{}, span(0, 6*j.world)).scaled(3), 1e-12)
	j.wantOnAllRanks(tr.grads())
}

// windows makes steps of three runs each, with an evaluation now and then.
func (tr *trainer) windows(count int) tensors {
	tr.Helper()
	losses := make([]float64, count)
	for step := range count {
		tr.do(tr.vm.Accumulate, tr.share(3*step))
		tr.do(tr.vm.Accumulate, tr.share(3*step+1))
		tr.step(tr.share(3*step + 2))
		if step%7 == 3 {
			tr.do(tr.vm.Evaluate, tr.share(1000))
		}
		losses[step] = tr.lastLoss()
	}
	result := tr.weights()
	result["losses"] = losses
	return result
}

func accumulationInThePlan(j *job) {
	d := design{batch: 2}
	j.wantSame(j.start(d, ddp.WithOptimizer(j.adam())).windows(5), j.start(d).with(j.adam()).windows(5))
}

func unusedIgnoredAndFrozen(j *job) {
	d := design{batch: 2, hidden: func(m *model, h *G.Node) *G.Node {
		return must(G.Mul(frozenLayer(m, unusedParam(m, h)), m.param("local", 13, 13)))
	}}
	own := d
	own.seed = uint64(j.rank)
	m := own.build()
	local := zoo.Floats(m.named("local").Value())
	tr := j.startModel(m, smallBuckets, ddp.WithFrozen(m.Frozen...), ddp.WithIgnored(m.named("local")))

	// One process with rank 0's weights, but this rank's ignored one.
	alone := j.start(d, j.solo)
	copy(alone.named("local").Value().Data().([]float64), local)
	j.about("start").wantSame(tr.weights(), alone.weights())
	tr.step(tr.share(0))
	alone.step(tr.share(0))
	want := alone.grads()
	for name, grad := range inOrder(want) {
		if name != "local" {
			j.ok(allreduce.AllReduce(j.Context(), j.group, grad, allreduce.Mean))
		}
	}
	want["unused"] = make([]float64, 6)
	j.wantClose(tr.grads(), want, 1e-12)
	j.ok(tr.vm.CheckReplicas())
}

func runningStatistics(j *job) {
	tr := j.start(design{batch: 4, norm: true}, smallBuckets).with(j.momentum())
	before := tr.statistics()
	after := tr.train(0, 5)
	j.wantOnAllRanks(after)
	if before.equal(tr.statistics()) {
		j.Error("training left the running statistics alone")
	}

	// On one process they are those that Gorgonia's tape keeps.
	alone, taped := j.start(design{batch: 4, norm: true}, j.solo), design{batch: 4, norm: true}.build()
	tape := G.NewTapeMachine(taped.Graph)
	defer tape.Close()
	for step := range 3 {
		alone.step(alone.share(step))
		j.ok(taped.feed(alone.share(step)))
		j.ok(tape.RunAll())
		tape.Reset()
	}
	j.wantClose(alone.statistics(), (&trainer{model: taped}).statistics(), 1e-12)
	j.ok(taped.Norms[0].SetTraining(false))
	j.ok(tape.RunAll())
	alone.do(alone.vm.Evaluate, alone.share(2))
	j.about("evaluation").wantClose(tensors{"output": zoo.Floats(alone.output)}, tensors{"output": zoo.Floats(taped.output)}, 1e-12)
}

// evaluation scores 23 samples in batches of 2, so the ranks' counts differ.
func evaluation(j *job) {
	const samples = 23
	d := design{batch: 2, norm: true, dropout: true}
	tr := j.start(d, smallBuckets).with(j.momentum())
	weights := tr.train(0, 3)
	grads := tr.grads()

	sampler, err := ddp.NewSampler(samples, j.rank, j.world, 0)
	j.ok(err)
	mine, sum := sampler.Epoch(0), 0.0
	for batch := range slices.Chunk(mine, d.batch) {
		tr.do(tr.vm.Evaluate, batch)
		sum += tr.lastLoss() * float64(len(batch))
	}
	got, err := tr.vm.Average(float64(len(mine)), sum/float64(len(mine)))
	j.ok(err)
	j.about("weights").wantSame(tr.weights(), weights)
	j.about("gradients").wantSame(tr.grads(), grads)

	whole := design{batch: samples, norm: true}.build()
	for i, p := range whole.Params {
		j.ok(G.Let(p, tr.Params[i].Value()))
	}
	j.ok(whole.Norms[0].SetStats(tr.Norms[0].Stats()))
	alone := j.startModel(whole, j.solo)
	alone.do(alone.vm.Evaluate, span(0, samples))
	j.wantClose(tensors{"loss": got}, tensors{"loss": {alone.lastLoss()}}, 1e-12)
}

func evaluationInsideAWindow(j *job) {
	train := func(evaluations int) tensors {
		tr := j.start(design{batch: 3, norm: true, dropout: true}, ddp.WithSeed(1), smallBuckets).with(j.momentum())
		tr.do(tr.vm.Accumulate, tr.share(9))
		for range evaluations {
			tr.do(tr.vm.Evaluate, tr.share(10))
		}
		return tr.train(0, 2)
	}
	j.wantSame(train(j.rank+1), train(0))
}

func dropoutDiffersBetweenRanks(j *job) {
	loss := func(seed uint64) float64 {
		tr := j.start(design{batch: 8, dropout: true}, ddp.WithSeed(seed))
		tr.step(span(0, 8))
		return tr.lastLoss()
	}
	own, all := []float64{loss(1), loss(2)}, make([]float64, 2*j.world)
	j.ok(allreduce.AllGather(j.Context(), j.group, all, own))
	if distinct := slices.Compact(slices.Sorted(slices.Values(all))); len(distinct) != len(all) {
		j.Errorf("some ranks or seeds drew the same mask: the losses are %v", all)
	}
	if again := loss(1); again != own[0] {
		j.Errorf("one seed gave the losses %v and %v", own[0], again)
	}
}

func clipping(j *job) {
	unclipped := func() tensors { return j.gradsOf(design{}, span(0, 2*j.world)) }
	norm := 0.0
	for _, grad := range inOrder(unclipped()) {
		for _, g := range grad {
			norm = math.Hypot(norm, g)
		}
	}
	for _, limit := range []float64{0.01, 1000} {
		tr := j.start(design{batch: 2}, smallBuckets, ddp.WithClipNorm(limit))
		tr.step(tr.share(0))
		j.wantClose(tensors{"norm": {tr.vm.GradNorm()}}, tensors{"norm": {norm}}, 1e-12)
		j.wantClose(tr.grads(), unclipped().scaled(min(1, limit/(norm+1e-6))), 1e-12)
		j.wantOnAllRanks(tr.grads())
	}
	j.about("in the plan").wantClose(
		j.start(design{batch: 2}, smallBuckets, ddp.WithClipNorm(0.2), ddp.WithOptimizer(j.momentum())).train(0, 10),
		j.start(design{batch: 2 * j.world}, j.solo, ddp.WithClipNorm(0.2)).with(j.momentum()).train(0, 10), 1e-9)
}

func average(j *job) {
	tr := j.start(design{batch: 1})
	// A rank with no samples has no mean to give, and must not spoil the others'.
	got, err := tr.vm.Average(float64(j.rank), []float64{math.NaN(), 3, 6}[j.rank], 1)
	j.ok(err)
	j.wantClose(tensors{"means": got}, tensors{"means": {5, 1}}, 1e-15)
	_, err = tr.vm.Average(0, 1)
	j.wantError(err, "weight")
}

func replicaCheck(j *job) {
	tr := j.start(design{batch: 1})
	j.ok(tr.vm.CheckReplicas())
	if j.rank == 2 {
		element := &tr.named("middle.b").Value().Data().([]float64)[7]
		*element = math.Nextafter(*element, 9)
	}
	j.wantError(tr.vm.CheckReplicas(), "middle.b", "rank 2")
}

// twoMachines share one group, and their steps alternate.
func twoMachines(j *job) {
	start := func(seed uint64) *trainer {
		return j.start(design{batch: 2, seed: seed}, smallBuckets, ddp.WithOptimizer(j.adam()), ddp.WithSharding(ddp.ShardOptimizer))
	}
	a, b := start(1), start(2)
	for step := range 5 {
		a.step(a.share(step))
		b.step(b.share(step))
		j.ok(j.group.Barrier(j.Context()))
	}
	j.wantSame(a.weights(), start(1).train(0, 5))
	j.wantSame(b.weights(), start(2).train(0, 5))
}
