package training

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

var transports = []allreduce.Backend{allreduce.Auto, allreduce.TCP}

// smallBuckets cuts the default design after every matrix.
var smallBuckets = ddp.WithBucketCap(256)

// job is what one rank's checks need.
type job struct {
	*testing.T
	rank, world int
	group       *allreduce.Group
	solo        ddp.Option // a group of this process alone, to compute what is expected
	label       string
}

type checks map[string]func(j *job)

// onRanks runs all the checks in one set of processes, since starting those is
// most of the cost.
func onRanks(t *testing.T, world int, backend allreduce.Backend, all checks) {
	t.Helper()
	ddptest.Run(t, world, func(t *testing.T, group *allreduce.Group) {
		t.Setenv("RANK", "0")
		t.Setenv("WORLD_SIZE", "1")
		t.Setenv("LOCAL_RANK", "0")
		t.Setenv("LOCAL_WORLD_SIZE", "1")
		solo, err := allreduce.Join(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		defer solo.Close()
		for name, check := range inOrder(all) {
			t.Run(name, func(t *testing.T) {
				check(&job{T: t, rank: group.Rank(), world: world, group: group, solo: ddp.WithGroup(solo)})
			})
			// A rank that left a check early must not pair its next one with it.
			if err := group.Barrier(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
	}, ddptest.WithBackend(backend))
}

// everywhere runs the checks on 2, 3 and 4 ranks, over both transports.
func everywhere(t *testing.T, all checks) {
	for world := 2; world <= 4; world++ {
		for _, backend := range transports {
			t.Run(fmt.Sprint(world, "_", backend), func(t *testing.T) { onRanks(t, world, backend, all) })
		}
	}
}

// inOrder ranges over a map in an order that all ranks share.
func inOrder[K cmp.Ordered, V any](m map[K]V) iter.Seq2[K, V] {
	return func(yield func(K, V) bool) {
		for _, key := range slices.Sorted(maps.Keys(m)) {
			if !yield(key, m[key]) {
				return
			}
		}
	}
}

// about returns the job with a label for its failures.
func (j *job) about(label string) *job {
	labelled := *j
	labelled.label = j.label + label + ": "
	return &labelled
}

func (j *job) ok(err error) {
	j.Helper()
	if err != nil {
		j.Fatal(j.label, err)
	}
}

func (j *job) wantError(err error, mentions ...string) {
	j.Helper()
	for _, word := range mentions {
		if err == nil || !strings.Contains(err.Error(), word) {
			j.Errorf("%sgot error %v, want one that mentions %q", j.label, err, word)
		}
	}
}

// tensors holds copies of values by name.
type tensors map[string][]float64

// wantClose measures errors against each tensor's largest element, or 1.
func (j *job) wantClose(got, want tensors, tolerance float64) {
	j.Helper()
	if len(got) != len(want) || len(want) == 0 {
		j.Errorf("%sgot %d tensors, want %d", j.label, len(got), len(want))
	}
	for _, name := range slices.Sorted(maps.Keys(want)) {
		limit := tolerance * max(1, slices.Max(want[name]), -slices.Min(want[name]))
		if len(got[name]) != len(want[name]) {
			j.Errorf("%s%s has %d elements, want %d", j.label, name, len(got[name]), len(want[name]))
			return
		}
		for i, x := range want[name] {
			if !(math.Abs(got[name][i]-x) <= limit) {
				j.Errorf("%s%s is %v at element %d, want %v", j.label, name, got[name][i], i, x)
				return
			}
		}
	}
}

func (j *job) wantSame(got, want tensors) {
	j.Helper()
	j.wantClose(got, want, 0)
}

// wantOnAllRanks compares with rank 0 without the machine's help.
func (j *job) wantOnAllRanks(own tensors) {
	j.Helper()
	roots := tensors{}
	for name := range inOrder(own) {
		roots[name] = slices.Clone(own[name])
		j.ok(allreduce.Broadcast(j.Context(), j.group, roots[name], 0))
	}
	j.about("against rank 0").wantSame(own, roots)
}

func (ts tensors) scaled(by float64) tensors {
	for _, values := range ts {
		for i := range values {
			values[i] *= by
		}
	}
	return ts
}

func (ts tensors) equal(other tensors) bool { return maps.EqualFunc(ts, other, slices.Equal) }

// trainer is a model with its machine.
type trainer struct {
	*job
	*model
	vm     *ddp.Machine
	listed []G.ValueGrad
	solver G.Solver // stepped after each run, if set
}

func (j *job) start(d design, opts ...ddp.Option) *trainer {
	j.Helper()
	return j.startModel(d.build(), opts...)
}

func (j *job) startModel(m *model, opts ...ddp.Option) *trainer {
	j.Helper()
	vm, err := ddp.NewMachine(m.Graph, m.Params, append(opts, ddp.WithLoss(m.Loss))...)
	j.ok(err)
	j.Cleanup(func() { j.ok(vm.Close()) })
	return &trainer{job: j, model: m, vm: vm, listed: G.NodesToValueGrads(m.Params)}
}

func (tr *trainer) with(solver G.Solver) *trainer {
	tr.solver = solver
	return tr
}

func (j *job) adam() *optim.Optimizer {
	o, err := optim.AdamW(0.01, optim.WithEpsilon(1e-4), optim.WithCosineSchedule(5, 200, 0.1))
	j.ok(err)
	return o
}

func (j *job) momentum() *optim.Optimizer {
	o, err := optim.SGD(0.03, optim.WithMomentum(0.9), optim.WithWeightDecay(1e-3))
	j.ok(err)
	return o
}

// share returns this rank's part of a step's samples, so that any world with
// the same global batch sees the same data.
func (tr *trainer) share(step int) []int {
	return span((step*tr.vm.WorldSize()+tr.vm.Rank())*tr.batch, tr.batch)
}

// do feeds the samples, and calls RunAll, Accumulate or Evaluate.
func (tr *trainer) do(run func() error, samples []int) {
	tr.Helper()
	tr.ok(tr.feed(samples))
	tr.ok(run())
	tr.vm.Reset()
}

func (tr *trainer) update() error {
	if tr.solver == nil {
		return nil
	}
	return tr.solver.Step(tr.listed)
}

func (tr *trainer) step(samples []int) {
	tr.Helper()
	tr.do(tr.vm.RunAll, samples)
	tr.ok(tr.update())
}

// train makes the steps from first up to end, and returns the weights.
func (tr *trainer) train(first, end int) tensors {
	tr.Helper()
	for step := first; step < end; step++ {
		tr.step(tr.share(step))
	}
	return tr.weights()
}

// weights includes the frozen ones and the BatchNorm statistics.
func (tr *trainer) weights() tensors {
	tr.Helper()
	tr.ok(tr.vm.SyncWeights())
	values := tr.statistics()
	for _, n := range slices.Concat(tr.Params, tr.Frozen) {
		values[n.Name()] = zoo.Floats(n.Value())
	}
	return values
}

func (tr *trainer) statistics() tensors {
	values := tensors{}
	for i, op := range tr.Norms {
		mean, variance := op.Stats()
		values[fmt.Sprint("running mean ", i)], values[fmt.Sprint("running variance ", i)] = zoo.Floats(mean), zoo.Floats(variance)
	}
	return values
}

func (tr *trainer) grads() tensors {
	tr.Helper()
	values := tensors{}
	for _, p := range tr.Params {
		grad, err := p.Grad()
		tr.ok(err)
		values[p.Name()] = zoo.Floats(grad)
	}
	return values
}

func (tr *trainer) lastLoss() float64 { return zoo.Floats(tr.loss)[0] }

// gradsOf returns the gradients of one process on the samples.
func (j *job) gradsOf(d design, samples []int) tensors {
	j.Helper()
	d.batch = len(samples)
	whole := j.start(d, j.solo)
	whole.step(samples)
	return whole.grads()
}
