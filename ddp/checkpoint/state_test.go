package checkpoint_test

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func TestEachRankKeepsItsIgnoredParameters(t *testing.T) {
	path := filepath.Join(ddptest.TempDir(t), "run.safetensors")
	ddptest.Run(t, 3, func(t *testing.T, _ *allreduce.Group) {
		for _, place := range []string{"plan", "optim.Adam", "gorgonia.AdamSolver"} {
			wantExactResume(t, path, 4, func(seed float64) (*net, []update) {
				n := newNet(t, seed)
				if place == "plan" {
					return n.start(ddp.WithIgnored(n.head), ddp.WithOptimizer(adam())), nil
				}
				return n.start(ddp.WithIgnored(n.head)), []update{{stateful[place](), n.params}}
			})
		}
		wantError(t, load(path, runOf(newNet(t, 0).start())), "head", "WithIgnored")

		n, again := newNet(t, 0), newNet(t, 1)
		n.start(ddp.WithIgnored(n.head)).train(0, 3, update{G.NewVanillaSolver(rate), n.params})
		ok(t, checkpoint.SaveWeights(filepath.Dir(path), n.vm))
		ok(t, checkpoint.LoadWeights(filepath.Join(filepath.Dir(path), "model.safetensors"), again.start(ddp.WithIgnored(again.head)).vm))
		wantClose(t, again.weights(), n.weights(), 0)
	})
	if !ddptest.InRank() {
		alone := newNet(t, 0)
		alone.start(ddp.WithIgnored(alone.head))
		wantError(t, load(path, runOf(alone)), "3 ranks", `"head"`, "LoadWeights")
		ok(t, checkpoint.LoadWeights(path, alone.vm))
	}
}

// The fixture was saved at step 3 of two ranks, and must always load.
func TestReadsFormat2(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		const path = "testdata/format2.safetensors"
		start := func(seed float64) (*net, []update) {
			n := newNet(t, seed)
			return n.start(ddp.WithIgnored(n.head)), []update{{adam(), G.Nodes{n.body}}, {G.NewMomentum(rate), G.Nodes{n.gain, n.head}}}
		}
		whole, updates := start(0)
		whole.train(0, 6, updates...)
		resumed, updates := start(2)
		ok(t, load(path, runOf(resumed, updates...)))
		wantClose(t, resumed.train(3, 6, updates...).weights(), whole.weights(), 1e-12)
	})
}

func TestDivergedRunKeepsTheGoodFile(t *testing.T) {
	for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
		path, n := tempPath(t), newNet(t, 0).start()
		u := update{adam(), n.params}
		want := n.train(0, 2, u).weights()
		ok(t, checkpoint.Save(path, runOf(n, u), nil))

		n.head.Value().Data().([]float64)[7] = bad
		wantError(t, checkpoint.Save(path, runOf(n, u), nil), `"head"`, "element 7", "diverged")
		wantError(t, checkpoint.SaveWeights(path, n.vm), `"head"`, "element 7")
		ok(t, load(path, runOf(n, u)))

		// A huge gradient leaves the weights finite, but Adam can never move them again.
		ok(t, n.step(2))
		must(n.body.Grad()).Data().([]float64)[0] = 1e200
		ok(t, u.solver.Step(G.NodesToValueGrads(n.params)))
		wantError(t, checkpoint.Save(path, runOf(n, u), nil), "body/exp_avg_sq", "+Inf")
		ok(t, load(path, runOf(n, u)))
		wantClose(t, n.weights(), want, 0)
		if left := filesIn(t, filepath.Dir(path)); len(left) != 1 {
			t.Errorf("the refused saves left %v", left)
		}
	}
	masked := newNet(t, 0)
	masked.params = masked.params[1:]
	masked.body.Value().Data().([]float64)[0] = math.Inf(-1)
	ok(t, checkpoint.Save(tempPath(t), runOf(masked.start(ddp.WithFrozen(masked.body))), nil))
}

func TestUnlistedWeightIsSavedAndLoaded(t *testing.T) {
	base, path := tempPath(t), tempPath(t)
	headOnly := func(seed float64) *net {
		n := newNet(t, seed)
		n.params = n.params[1:]
		return n.start()
	}
	wantBody := func(got *net, seed float64) {
		t.Helper()
		wantClose(t, zoo.Floats(got.body.Value()), zoo.Floats(wave(seed, 4, 4)), 0)
	}
	trained, resumed := headOnly(1), headOnly(2)
	ok(t, checkpoint.Save(path, runOf(trained.train(0, 3, update{G.NewVanillaSolver(), trained.params})), nil))
	ok(t, load(path, runOf(resumed)))
	wantBody(resumed, 1)

	// Only the file shows that it is a weight, and that holds for the next save.
	tuned := headOnly(3)
	ok(t, checkpoint.Save(base, runOf(newNet(t, 4).start()), nil))
	ok(t, checkpoint.LoadWeights(base, tuned.vm))
	wantBody(tuned, 4)
	ok(t, checkpoint.Save(path, runOf(tuned), nil))
	ok(t, load(path, runOf(resumed)))
	wantBody(resumed, 4)
}

// A fixed input that has the batch's shape must not tie a checkpoint to one batch size.
func TestFixedInputOfAnotherShapeIsLeftAlone(t *testing.T) {
	path := tempPath(t)
	start := func(batch int, name string) (*ddp.Machine, *tensor.Dense) {
		g, x := G.NewGraph(), wave(0, batch, 4)
		w, first := G.NodeFromAny(g, wave(1, 4, 4), G.WithName("w")), G.NodeFromAny(g, wave(2, batch, 4), G.WithName(name))
		loss := G.Must(G.Mean(G.Must(G.Square(G.Must(G.Add(G.Must(G.Mul(G.NodeFromAny(g, x, G.WithName("x")), w)), first))))))
		vm := must(ddp.NewMachine(g, G.Nodes{w}, ddp.WithLoss(loss), ddp.WithOptimizer(adam())))
		t.Cleanup(func() { ok(t, vm.Close()) })
		return vm, x
	}
	vm, x := start(5, "h0")
	for range 3 {
		x.Float64s()[0]++
		ok(t, vm.RunAll())
	}
	ok(t, checkpoint.Save(path, checkpoint.Run{Machine: vm}, nil))
	for _, name := range []string{"h0", "start"} {
		other, _ := start(2, name)
		ok(t, load(path, checkpoint.Run{Machine: other}))
		ok(t, checkpoint.LoadWeights(path, other))
	}
}

func TestSaveRefusesRanksThatDiffer(t *testing.T) {
	dir := ddptest.TempDir(t)
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		path, n := filepath.Join(dir, "run.safetensors"), newNet(t, 0).start()
		run := checkpoint.Run{Machine: n.vm, Sampler: must(ddp.NewSampler(10, group.Rank(), 2, uint64(group.Rank())))}
		wantError(t, checkpoint.Save(path, run, nil), "seed 1", "seed 0")
		n.head.Value().Data().([]float64)[3] += float64(group.Rank())
		wantError(t, checkpoint.Save(path, runOf(n), nil), `"head"`)
		wantError(t, checkpoint.SaveWeights(path, n.vm), `"head"`)
		if left := filesIn(t, dir); left != nil {
			t.Errorf("the refused saves left %v", left)
		}
	})
}

func TestSamplersWithDifferentSeedsStopTheJob(t *testing.T) {
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		rank := group.Rank()
		sampler := func(samples, rank, world, seed int, opts ...ddp.SamplerOption) *ddp.Sampler {
			return must(ddp.NewSampler(samples, rank, world, uint64(seed), opts...))
		}
		train := func(deal func(step int)) (err error) {
			n := newNet(t, 0).start(ddp.WithOptimizer(adam()))
			for step := 0; step < 110 && err == nil; step++ {
				deal(step)
				err = n.step(step)
			}
			return err
		}
		wrong, right := sampler(50, rank, 3, 7+rank/2), sampler(20, rank, 3, 1)
		wantError(t, train(func(int) { right.Next(); wrong.Next() }), "50 samples", "7 on rank 0", "8 on rank 2", "NewSampler")
		wantError(t, train(func(step int) {
			if step == 30 {
				wrong.Epoch(1)
			}
		}), "different seeds")

		own, inOrder := sampler(50, 0, 1, rank), sampler(50, rank, 3, rank, ddp.WithoutShuffle())
		ok(t, train(func(step int) {
			own.Next()
			inOrder.Next()
			// A sampler for each epoch, which the later ranks read ahead.
			for epoch := range 1 + step/4 + rank {
				sampler(50, rank, 3, epoch).Next()
			}
		}))
	})
}

func wantLatest(t *testing.T, dir, want string) {
	t.Helper()
	if path, err := checkpoint.Latest(dir); err != nil || filepath.Base(path) != want {
		t.Errorf("the latest is %q (%v), want %s", path, err, want)
	}
}

func TestLatestIsWhereTrainingGotToLast(t *testing.T) {
	dir, elsewhere := t.TempDir(), t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name+".safetensors") }
	spec{}.start(t).train(9).save(at("base"))

	tuned := spec{}.start(t)
	ok(t, checkpoint.LoadWeights(dir, tuned.Machine))
	tuned.train(2).save(filepath.Join(elsewhere, "a"))
	ok(t, os.Rename(filepath.Join(elsewhere, "a"), at("adapted")))
	ok(t, os.Chtimes(at("adapted"), time.Time{}, time.Unix(1000, 0))) // as a copy may
	wantLatest(t, dir, "adapted.safetensors")

	resumed := spec{}.start(t)
	ok(t, resumed.load(dir))
	resumed.train(3).save(at("5"))
	wantLatest(t, dir, "5.safetensors")

	ok(t, resumed.load(at("adapted"))) // back to before something went wrong
	resumed.train(1).save(at("3"))
	wantLatest(t, dir, "3.safetensors")

	afresh := spec{}.start(t)
	afresh.train(1).save(at("1"))
	wantLatest(t, dir, "1.safetensors")
	afresh.train(1).save(at("02"))
	wantLatest(t, dir, "02.safetensors")
}

func TestLatestGoesByContentNotSuffix(t *testing.T) {
	dir, r := t.TempDir(), spec{}.start(t)
	for name, content := range map[string]string{"train.log": "step 1, loss 2.3\n", "empty": "", "config.json": `{"lockstep.": 1}`} {
		ok(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	for _, name := range []string{"run.ckpt", "run.safetensors", "last", ".hidden", "run.safetensors.5", "z.ckpt"} {
		r.train(1).save(filepath.Join(dir, name))
		wantLatest(t, dir, name)
	}
	good := must(os.ReadFile(filepath.Join(dir, "z.ckpt")))
	for _, length := range []int{20, len(good) - 1} {
		ok(t, os.WriteFile(filepath.Join(dir, "z.ckpt"), slices.Clone(good[:length]), 0o600))
		err := r.load(dir)
		if wantError(t, err, "z.ckpt", "truncated"); errors.Is(err, fs.ErrNotExist) {
			t.Error("a damaged checkpoint passes for none")
		}
	}
	ok(t, os.Rename(filepath.Join(dir, "z.ckpt"), filepath.Join(dir, "z.safetensors.bad")))
	wantLatest(t, dir, "run.safetensors.5")
}
