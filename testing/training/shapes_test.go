package training

import (
	"runtime"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

func TestSeveralShapes(t *testing.T) {
	all := checks{
		"statistics":          shapesShareStatistics,
		"Let on either graph": letOnEitherGraph,
		"memory":              shapesShareMemory,
		"mistakes":            mistakesWithGraphs,
	}
	for name, v := range holdings {
		all["ranks differ, "+name] = func(j *job) { ranksTakeDifferentGraphs(j, v) }
	}
	onRanks(t, 2, allreduce.Auto, all)
}

// addGraph returns a trainer for the model at another batch size, drawn from another seed.
func (tr *trainer) addGraph(batch int) *trainer {
	tr.Helper()
	d := tr.design
	d.batch, d.seed = batch, d.seed+100
	m := d.build()
	for i, frozen := range m.Frozen {
		tr.ok(G.Let(frozen, tr.Frozen[i].Value()))
	}
	tr.ok(tr.vm.AddGraph(m.Graph, m.Params, ddp.WithLoss(m.Loss)))
	return &trainer{job: tr.job, model: m, vm: tr.vm, listed: G.NodesToValueGrads(m.Params), solver: tr.solver}
}

// stepOnce makes a step on this graph, and goes back to the other.
func (tr *trainer) stepOnce(back *trainer, samples []int) {
	tr.Helper()
	tr.ok(tr.vm.Use(tr.Graph))
	tr.step(samples)
	tr.ok(tr.vm.Use(back.Graph))
}

func ranksTakeDifferentGraphs(j *job, v variant) {
	d := design{batch: 5, hidden: frozenLayer}
	m := d.build()
	first := j.startVariant(m, j.adam(), v, ddp.WithUnevenData(), ddp.WithFrozen(m.Frozen...))
	graphs := []*trainer{first, first.addGraph(2), first.addGraph(9)}
	d.batch = 18
	whole := j.start(d, j.solo).with(j.adam())
	for step := range 30 {
		picked := []*trainer{graphs[step%3], graphs[step/3%3]}
		parts := [][]int{span(100*step, picked[0].batch), span(100*step+50, picked[1].batch)}
		j.ok(first.vm.SetWeight(float64(len(parts[j.rank]))))
		picked[j.rank].stepOnce(first, parts[j.rank])
		whole.step(slices.Concat(parts...))
	}
	for _, tr := range graphs {
		j.wantClose(tr.weights(), whole.weights(), 1e-9)
	}
}

// A short batch on its own graph has no padding to count.
func shapesShareStatistics(j *job) {
	long := j.start(design{batch: 8, norm: true}, j.solo).with(j.momentum())
	long.addGraph(3).stepOnce(long, span(0, 3))
	short := j.start(design{batch: 3, norm: true}, j.solo).with(j.momentum())
	short.step(span(0, 3))
	j.wantSame(long.weights(), short.weights())
}

func letOnEitherGraph(j *job) {
	first := j.start(design{batch: 2}, j.solo)
	second := first.addGraph(3)
	for i, tr := range []*trainer{first, second} {
		j.ok(G.Let(tr.named("first.w"), zoo.Fill(tr.dtype, func(int) float64 { return float64(i) }, features, 13)))
		j.ok(first.vm.Evaluate())
		j.wantSame(first.weights(), second.weights())
		if got := zoo.Floats(first.named("first.w").Value())[0]; got != float64(i) {
			j.Errorf("the weight is %v after Let gave it %d", got, i)
		}
	}
}

func shapesShareMemory(j *job) {
	before := measure().heap
	longest := j.start(design{batch: 4096, width: 256, single: true}, j.solo, ddp.WithOptimizer(j.adam()))
	longest.step(span(0, 4096))
	alone := measure().heap - before
	shorter := []*trainer{longest.addGraph(2048), longest.addGraph(1024)}
	for _, tr := range shorter {
		tr.stepOnce(longest, span(0, tr.batch))
	}
	if all := measure().heap - before; float64(all) > 1.1*float64(alone) {
		j.Errorf("three graphs take %d bytes, and the longest alone %d", all, alone)
	}
	runtime.KeepAlive(shorter)
}

func mistakesWithGraphs(j *job) {
	tr := j.start(design{batch: 2, hidden: frozenLayer}, j.solo).with(j.momentum())
	other := design{batch: 3, width: 5, hidden: frozenLayer}.build()
	j.wantError(tr.vm.Use(other.Graph), "AddGraph")
	j.wantError(tr.vm.AddGraph(other.Graph, other.Params, ddp.WithLoss(other.Loss)), "first.w")
	j.wantError(tr.vm.AddGraph(tr.Graph, tr.Params, ddp.WithLoss(tr.Loss)), "already")

	other = design{batch: 3, hidden: frozenLayer, seed: 9}.build()
	j.wantError(tr.vm.AddGraph(other.Graph, other.Params, ddp.WithLoss(other.Loss), ddp.WithClipNorm(1)), "only WithLoss")
	j.ok(tr.vm.AddGraph(other.Graph, other.Params, ddp.WithLoss(other.Loss)))
	j.ok(tr.vm.Use(other.Graph))
	redrawn := &trainer{job: j, model: other, vm: tr.vm, listed: tr.listed, solver: tr.solver}
	j.wantError(redrawn.firstError(10, redrawn.share), `"frozen"`, "each graph")
}
