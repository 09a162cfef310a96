package training

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/testing/ddptest"
)

var shardings = map[string]variant{
	"own optimizer":      {},
	"replicated":         {inPlan: true},
	"optimizer":          {true, []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer)}},
	"optimizer, buckets": {true, []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer), smallBuckets}},
	"params":             {true, []ddp.Option{ddp.WithSharding(ddp.ShardParams)}},
	"params, limit 1":    {true, []ddp.Option{ddp.WithSharding(ddp.ShardParams), smallBuckets, ddp.WithGatherLimit(1)}},
	"params, no limit":   {true, []ddp.Option{ddp.WithSharding(ddp.ShardParams), smallBuckets, ddp.WithGatherLimit(0), ddp.WithMemoryBudget(1)}},
}

func TestShardingChangesNoBit(t *testing.T) {
	sameBits := func(accumulates bool, d design, newOptimizer func(*job) *optim.Optimizer, train func(*trainer) tensors, opts ...ddp.Option) func(*job) {
		return func(j *job) {
			var want tensors
			for name, v := range inOrder(shardings) {
				got := train(j.about(name).startVariant(d.build(), newOptimizer(j), v, append([]ddp.Option{ddp.WithSeed(1)}, opts...)...))
				if want == nil {
					want = got
				}
				// With sharded weights each run's gradients are summed over ranks
				// before they accumulate, which is another order of addition.
				if accumulates && strings.HasPrefix(name, "params") {
					j.about(name).wantClose(got, want, 1e-12)
				} else {
					j.about(name).wantSame(got, want)
				}
			}
		}
	}
	all := checks{
		"plain":       sameBits(false, design{batch: 3, single: true}, (*job).adam, func(tr *trainer) tensors { return tr.train(0, steps) }),
		"accumulated": sameBits(true, design{batch: 3, norm: true, dropout: true}, (*job).momentum, func(tr *trainer) tensors { return tr.windows(18) }),
		"clipped": sameBits(false, design{batch: 3}, (*job).momentum, func(tr *trainer) tensors {
			result := tr.train(0, steps)
			result["norm"] = []float64{tr.vm.GradNorm()}
			return result
		}, ddp.WithClipNorm(0.5)),
		"an unused parameter": sameBits(false, design{batch: 2, hidden: unusedParam}, (*job).adam, func(tr *trainer) tensors { return tr.train(0, steps) }),
		"an unused parameter and a join": sameBits(false, design{batch: 2, hidden: unusedParam}, (*job).adam, func(tr *trainer) tensors {
			for step := range 2 * tr.rank {
				tr.step(tr.share(step))
			}
			tr.ok(tr.vm.Join(tr.update))
			return tr.weights()
		}, ddp.WithUnevenData()),
		"weights read and set on the way": sameBits(false, design{batch: 2}, (*job).adam, func(tr *trainer) tensors {
			tr.train(0, 3)
			tr.ok(tr.vm.CheckReplicas())
			tr.ok(G.Let(tr.named("shared"), design{batch: 2, seed: 9}.build().named("shared").Value()))
			return tr.train(3, 6)
		}),
		"Gorgonia's solver": func(j *job) {
			train := func(sharding ddp.Sharding) tensors {
				solver := G.NewAdamSolver(G.WithLearnRate(0.01))
				return j.start(design{batch: 2}, ddp.WithOptimizer(solver), ddp.WithSharding(sharding)).with(solver).train(0, 4)
			}
			plain := train(ddp.ShardNone)
			j.wantClose(plain, j.start(design{batch: 2}).with(G.NewAdamSolver(G.WithLearnRate(0.01))).train(0, 4), 1e-9)
			j.wantSame(train(ddp.ShardOptimizer), plain)
			j.wantSame(train(ddp.ShardParams), plain)
		},
	}
	for world := 2; world <= 4; world++ {
		t.Run(fmt.Sprint(world), func(t *testing.T) { onRanks(t, world, transports[world%2], all) })
	}
}

func (tr *trainer) run(sampler *ddp.Sampler) checkpoint.Run {
	return checkpoint.Run{Machine: tr.vm, Optimizer: tr.solver.(*optim.Optimizer), Sampler: sampler}
}

// epochs trains until the optimizer has made so many steps.
func (tr *trainer) epochs(sampler *ddp.Sampler, end int64) tensors {
	tr.Helper()
	o := tr.solver.(*optim.Optimizer)
	for o.Steps() < end {
		if tr.step(sampler.Next()); o.Steps() == 4 {
			tr.ok(o.SetLearningRate(0.02))
		}
	}
	return tr.weights()
}

func (tr *trainer) sampler(seed uint64) *ddp.Sampler {
	sampler, err := ddp.NewSampler(60, tr.vm.Rank(), tr.vm.WorldSize(), seed, ddp.WithBatchSize(tr.batch))
	tr.ok(err)
	return sampler
}

// The resumed run has other seeds and weights, so all must come from the file.
func TestResumedRunEndsWithTheSameBits(t *testing.T) {
	dir := ddptest.TempDir(t)
	modes := map[string]variant{"PowerSGD": {false, []ddp.Option{ddp.WithPowerSGD(1, 3)}}, "fp16": {true, []ddp.Option{ddp.WithCompression(ddp.Float16)}}}
	for _, name := range []string{"own optimizer", "replicated", "optimizer, buckets", "params, limit 1"} {
		modes[name] = shardings[name]
	}
	all := checks{}
	for name, v := range modes {
		all[name] = func(j *job) {
			start := func(seed uint64) (*trainer, *ddp.Sampler) {
				m := design{batch: 4, seed: seed, single: true, norm: true, dropout: true, hidden: frozenLayer}.build()
				tr := j.startVariant(m, j.adam(), v, ddp.WithSeed(seed), ddp.WithFrozen(m.Frozen...))
				return tr, tr.sampler(seed)
			}
			steady, sampler := start(1)
			want := steady.epochs(sampler, 15)

			stopped, sampler := start(1)
			for _, stop := range []int64{0, 2, 7} {
				stopped.epochs(sampler, stop)
				path := filepath.Join(dir, name, fmt.Sprint(stop, ".safetensors"))
				j.ok(checkpoint.Save(path, stopped.run(sampler), nil))
				resumed, resumedSampler := start(2)
				resumed.epochs(resumedSampler, 7-stop) // a machine that has run must forget it
				_, err := checkpoint.Load(filepath.Dir(path), resumed.run(resumedSampler))
				j.ok(err)
				j.about(fmt.Sprint("resumed at ", stop)).wantSame(resumed.epochs(resumedSampler, 15), want)
			}
			j.about("after saving").wantSame(stopped.epochs(sampler, 15), want)
		}
	}
	onRanks(t, 2, allreduce.Auto, all)
}

// The state is 48 MB: two matrices of a million float64, each with two moments.
func TestShardedCheckpointNeedsLittleMemory(t *testing.T) {
	path := filepath.Join(ddptest.TempDir(t), "large.safetensors")
	onRanks(t, 2, allreduce.Auto, checks{"save and load": func(j *job) {
		tr := j.startVariant(design{batch: 1, width: 1000}.build(), j.adam(), shardings["params"])
		tr.step(tr.share(0))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		j.ok(checkpoint.Save(path, tr.run(nil), nil))
		_, err := checkpoint.Load(path, tr.run(nil))
		j.ok(err)
		runtime.ReadMemStats(&after)
		if taken := after.TotalAlloc - before.TotalAlloc; taken > 6e6 {
			j.Errorf("saving and loading allocated %d bytes, nearly a whole matrix or more", taken)
		}
	}})
}

// Each world loads what the one before wrote, in every mode. Saving at once must
// give the same bytes, and training on must follow one process that never stopped.
func TestCheckpointsMoveBetweenWorldsAndModes(t *testing.T) {
	dir := ddptest.TempDir(t)
	// Each file has a folder to itself, since a save records that it comes after its neighbours.
	path := func(name string, stage int) string {
		folder := filepath.Join(dir, fmt.Sprint(name, stage))
		if err := os.MkdirAll(folder, 0o755); err != nil {
			t.Fatal(err)
		}
		return filepath.Join(folder, "run.safetensors")
	}
	savers := []string{"params, limit 1", "optimizer", "own optimizer", "replicated"}
	for stage, world := range []int{3, 2, 4, 1} {
		onRanks(t, world, allreduce.Auto, checks{"load": func(j *job) {
			whole := j.start(design{batch: 12, norm: true}, j.solo).with(j.adam())
			want := whole.epochs(whole.sampler(0), int64(3*stage+3))
			for name, v := range inOrder(shardings) {
				j := j.about(name)
				tr := j.startVariant(design{batch: 12 / world, norm: true, seed: uint64(stage)}.build(), j.adam(), v, ddp.WithSyncBatchNorm())
				sampler := tr.sampler(uint64(stage))
				if stage > 0 {
					_, err := checkpoint.Load(path("saved", stage-1), tr.run(sampler))
					j.ok(err)
					j.ok(checkpoint.Save(path(name, stage), tr.run(sampler), nil))
					loaded, err := os.ReadFile(path("saved", stage-1))
					j.ok(err)
					if again, err := os.ReadFile(path(name, stage)); err != nil || !bytes.Equal(again, loaded) {
						j.Errorf("%s: saving what was loaded gave another file (%v)", name, err)
					}
				}
				j.wantClose(tr.epochs(sampler, int64(3*stage+3)), want, 1e-9)
				if name == savers[stage] {
					j.ok(checkpoint.Save(path("saved", stage), tr.run(sampler), nil))
				}
			}
		}})
	}
}
