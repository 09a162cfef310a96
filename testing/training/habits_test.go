package training

import (
	"errors"
	"runtime"
	"testing"
	"time"
	"weak"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// These are things that programs written for the tape do.
func TestHabits(t *testing.T) {
	onRanks(t, 2, allreduce.Auto, checks{
		"an update by hand":            updateByHand,
		"an update of one row by hand": updateOfOneRow,
		"a solver for some weights":    solverForSomeWeights,
		"predicting between steps":     predictingBetweenSteps,
		"two losses":                   twoLosses,
		"a second machine":             secondMachine,
		"a retry":                      retry,
		"a shared tensor":              sharedTensor,
		"a dropped machine":            droppedMachine,
	})
}

func (j *job) sgd() *optim.Optimizer {
	o, err := optim.SGD(0.05)
	j.ok(err)
	return o
}

func updateByHand(j *job) {
	var log journal
	tr := j.start(design{batch: 2, hidden: frozenLayer}, log.option())
	for step := range 5 {
		tr.step(tr.share(step))
		for _, p := range tr.Params {
			grad, err := p.Grad()
			j.ok(err)
			if p.IsScalar() {
				j.ok(G.Let(p, p.Value().Data().(float64)-0.05*grad.Data().(float64)))
				continue
			}
			for i, slope := range grad.Data().([]float64) {
				p.Value().Data().([]float64)[i] -= 0.05 * slope
			}
		}
	}
	j.wantClose(tr.weights(), j.start(design{batch: 2, hidden: frozenLayer}).with(j.sgd()).train(0, 5), 1e-12)
	j.wantWarnings(&log, 0, "")
}

// A sample of so large a table would miss the change.
func updateOfOneRow(j *job) {
	g := G.NewGraph()
	table := G.NewMatrix(g, tensor.Float64, G.WithShape(4096, 16), G.WithName("table"), G.WithInit(G.Ones()))
	loss := must(G.Sum(must(G.Square(must(G.Slice(table, G.S(77)))))))
	vm, err := ddp.NewMachine(g, G.Nodes{table}, ddp.WithLoss(loss))
	j.ok(err)
	defer vm.Close()
	for range 4 {
		j.ok(vm.RunAll())
		grad, err := table.Grad()
		j.ok(err)
		for i, slope := range grad.Data().([]float64) {
			table.Value().Data().([]float64)[i] -= 0.25 * slope
		}
	}
	j.wantSame(tensors{"row": zoo.Floats(table.Value())[77*16:][:1]}, tensors{"row": {0.0625}})
}

// The head is trained alone at first, while the body's gradients pile up unused.
func solverForSomeWeights(j *job) {
	train := func(zero bool) tensors {
		tr, solver := j.start(design{batch: 2}), j.sgd()
		for step := range 4 {
			tr.step(tr.share(step))
			j.ok(solver.Step(G.NodesToValueGrads(G.Nodes{tr.named("head.w")})))
			for i := 0; i < len(tr.Params) && zero; i++ {
				grad, err := tr.Params[i].Grad()
				j.ok(err)
				G.ZeroValue(grad)
			}
		}
		return tr.with(j.sgd()).train(4, 6)
	}
	j.wantSame(train(false), train(true))
}

func predictingBetweenSteps(j *job) {
	for name, want := range map[string]int{"RunAll": 1, "Evaluate": 0, "Accumulate": 0} {
		var log journal
		tr := j.start(design{batch: 2}, j.solo, log.option()).with(j.sgd())
		for step := range 4 {
			tr.do(map[string]func() error{"RunAll": tr.vm.RunAll, "Evaluate": tr.vm.Evaluate, "Accumulate": tr.vm.Accumulate}[name], span(99, 2))
			tr.step(tr.share(step))
		}
		j.about(name).wantWarnings(&log, want, "sum of the gradients of 2 RunAlls")
	}
}

// Each loss has a weight of its own beside those that they share.
func twoLosses(j *job) {
	type run struct {
		*model
		penalty, own *G.Node
	}
	build := func() run {
		m := design{batch: 2}.build()
		own := m.leaf("own", 1, 13, 13)
		return run{m, must(G.Mean(must(G.Square(must(G.Mul(m.named("shared"), own)))))), own}
	}
	sum := build()
	sum.Loss, sum.Params = must(G.Add(sum.Loss, sum.penalty)), append(sum.Params, sum.own)
	want := j.startModel(sum.model).with(j.sgd()).train(0, 4)

	for _, ending := range []string{"solver", "plan"} {
		r := build()
		second, err := ddp.NewMachine(r.Graph, G.Nodes{r.named("shared"), r.own}, ddp.WithLoss(r.penalty))
		j.ok(err)
		defer second.Close()
		r.Params = append(r.Params, r.own)
		var tr *trainer
		if ending == "plan" {
			tr = j.startModel(r.model, ddp.WithOptimizer(j.sgd()))
		} else {
			tr = j.startModel(r.model).with(j.sgd())
		}
		for step := range 4 {
			j.ok(tr.feed(tr.share(step)))
			j.ok(second.RunAll())
			tr.step(tr.share(step))
		}
		j.about(ending).wantClose(tr.weights(), want, 1e-12)
	}
}

// A new machine for the same loss does not inherit the old one's gradients.
func secondMachine(j *job) {
	first := j.start(design{batch: 2})
	first.step(first.share(0))
	want := first.grads()
	second := j.startModel(first.model)
	second.step(second.share(0))
	j.wantSame(second.grads(), want)
}

// The op fails in the backward pass, when the later layers' gradients have been written.
func retry(j *job) {
	failing, g := false, gate{identity("gate"), identity("gate's gradient")}
	g.backward.Before = func() error { return map[bool]error{true: errors.New("out of order")}[failing] }
	d := design{batch: 4, norm: true, hidden: func(_ *model, h *G.Node) *G.Node { return must(G.ApplyOp(g, h)) }}
	m := d.build()
	vm, err := ddp.NewMachine(m.Graph, m.Params, ddp.WithLoss(m.Loss), j.solo)
	j.ok(err)
	defer vm.Close()
	tr := (&trainer{job: j, model: m, vm: vm, listed: G.NodesToValueGrads(m.Params)}).with(j.momentum())
	tr.train(0, 2)
	failing = true
	j.wantError(vm.RunAll(), "out of order")
	failing = false
	j.wantSame(tr.train(2, 4), j.start(d, j.solo).with(j.momentum()).train(0, 4))

	j.ok(vm.Accumulate())
	failing = true
	j.wantError(vm.RunAll(), "out of order")
	failing = false
	j.about("in a window").wantError(vm.RunAll(), "cannot go on")
}

func sharedTensor(j *job) {
	for _, sharding := range []ddp.Sharding{ddp.ShardOptimizer, ddp.ShardParams} {
		m, other := design{batch: 2}.build(), design{batch: 3}.build()
		for i, p := range m.Params {
			j.ok(G.Let(other.Params[i], p.Value()))
		}
		reader := j.startModel(other, j.solo)
		tr := j.startModel(m, ddp.WithOptimizer(j.adam()), ddp.WithSharding(sharding))
		for round := range 2 {
			tr.step(tr.share(round))
			j.wantError(reader.vm.Evaluate(), "SyncWeights")
			want := tr.weights()
			j.wantSame(reader.weights(), want)
			j.ok(reader.vm.Evaluate())
		}
	}
}

func droppedMachine(j *job) {
	before := runtime.NumGoroutine()
	m := design{batch: 2}.build()
	run := func() weak.Pointer[float64] {
		vm, err := ddp.NewMachine(m.Graph, m.Params, ddp.WithLoss(m.Loss), ddp.WithThreads(3))
		j.ok(err)
		j.ok(vm.RunAll())
		grad, err := m.Params[0].Grad()
		j.ok(err)
		return weak.Make(&grad.Data().([]float64)[0])
	}
	gradient := run()
	for range 5 {
		run()
	}
	const kept = 2 // workers of the last machine, whose gradients a solver may yet use
	for deadline := time.Now().Add(30 * time.Second); runtime.NumGoroutine() > before+kept || gradient.Value() != nil; time.Sleep(10 * time.Millisecond) {
		if runtime.GC(); time.Now().After(deadline) {
			j.Fatalf("%d goroutines have become %d, and the first machine's gradients are at %p", before, runtime.NumGoroutine(), gradient.Value())
		}
	}
	runtime.KeepAlive(m)
}
