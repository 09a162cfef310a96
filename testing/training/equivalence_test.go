package training

import (
	"fmt"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

const steps = 50

func TestRanksFollowOneProcess(t *testing.T) {
	follow := func(norm bool, newSolver func(*job) G.Solver, opts ...ddp.Option) func(*job) {
		return func(j *job) {
			whole := j.start(design{batch: 3 * j.world, norm: norm}, j.solo).with(newSolver(j))
			// Each rank starts from weights of its own, which rank 0's must replace.
			part := j.start(design{batch: 3, norm: norm, seed: uint64(j.rank)}, opts...).with(newSolver(j))
			start := whole.weights()
			for step := range steps {
				got := part.train(step, step+1)
				j.about(fmt.Sprint("step ", step)).wantClose(got, whole.train(step, step+1), 1e-9)
				loss, err := part.vm.Average(1, part.lastLoss())
				j.ok(err)
				j.wantClose(tensors{"loss": loss}, tensors{"loss": {whole.lastLoss()}}, 1e-9)
				j.wantOnAllRanks(got)
			}
			if start.equal(whole.weights()) {
				j.Error("training changed nothing")
			}
		}
	}
	everywhere(t, checks{
		"Gorgonia's solver": follow(false, func(*job) G.Solver { return G.NewMomentum(G.WithLearnRate(0.03)) }, smallBuckets),
		"our optimizer":     follow(false, func(j *job) G.Solver { return j.adam() }),
		"synced BatchNorm":  follow(true, func(j *job) G.Solver { return j.momentum() }, smallBuckets, ddp.WithSyncBatchNorm()),
	})
}

// variant is a way to train that must change no bit.
type variant struct {
	inPlan bool
	opts   []ddp.Option
}

func variants(j *job, prefixes ...string) map[string]variant {
	tcp, err := joinAgain(j, allreduce.TCP)
	j.ok(err)
	j.Cleanup(func() { j.ok(tcp.Close()) })
	var groups [][]string
	for _, prefix := range prefixes {
		groups = append(groups, []string{prefix})
	}
	of := func(opts ...ddp.Option) []ddp.Option { return opts }
	return map[string]variant{
		"automatic":           {false, nil},
		"small buckets":       {false, of(smallBuckets)},
		"one bucket":          {false, of(ddp.WithBucketCap(1<<30), ddp.WithFirstBucketCap(1<<30))},
		"manual buckets":      {false, of(ddp.WithBuckets(groups...))},
		"a memory budget":     {false, of(ddp.WithMemoryBudget(1))},
		"three threads":       {false, of(ddp.WithThreads(3))},
		"no finite check":     {false, of(ddp.WithoutFiniteCheck())},
		"TCP":                 {false, of(ddp.WithGroup(tcp))},
		"in the plan":         {true, nil},
		"in the plan, serial": {true, of(ddp.WithoutOverlap())},
		"in the plan, all":    {true, of(smallBuckets, ddp.WithThreads(2), ddp.WithGroup(tcp), ddp.WithoutFiniteCheck())},
		"sharded state":       {true, of(ddp.WithSharding(ddp.ShardOptimizer))},
		"sharded weights":     {true, of(smallBuckets, ddp.WithSharding(ddp.ShardParams))},
	}
}

// joinAgain makes a second group of all the ranks.
func joinAgain(j *job, backend allreduce.Backend) (*allreduce.Group, error) {
	j.Setenv("RANK", fmt.Sprint(j.rank))
	j.Setenv("WORLD_SIZE", fmt.Sprint(j.world))
	j.Setenv("LOCAL_RANK", fmt.Sprint(j.rank))
	j.Setenv("LOCAL_WORLD_SIZE", fmt.Sprint(j.world))
	return allreduce.Join(j.Context(), allreduce.WithBackend(backend))
}

func (j *job) startVariant(m *model, o *optim.Optimizer, v variant, opts ...ddp.Option) *trainer {
	j.Helper()
	if opts = append(opts, v.opts...); v.inPlan {
		opts = append(opts, ddp.WithOptimizer(o))
	}
	return j.startModel(m, opts...).with(o) // whose Step must do nothing if it is in the plan
}

func TestOptionsChangeNoBit(t *testing.T) {
	sameBits := func(build func(*job) *model, newOptimizer func(*job) *optim.Optimizer, prefixes []string, common ...ddp.Option) func(*job) {
		return func(j *job) {
			train := func(j *job, v variant) tensors {
				tr := j.startVariant(build(j), newOptimizer(j), v, append([]ddp.Option{ddp.WithSeed(5)}, common...)...)
				if tr.x != nil {
					return tr.train(0, 8)
				}
				for range 3 { // the zoo's data is bound already
					tr.ok(tr.vm.RunAll())
					tr.vm.Reset()
					tr.ok(tr.update())
				}
				return tr.weights()
			}
			want := train(j, variant{opts: []ddp.Option{ddp.WithoutOverlap(), ddp.WithThreads(1)}})
			j.wantOnAllRanks(want)
			for name, v := range inOrder(variants(j, prefixes...)) {
				j.about(name).wantSame(train(j.about(name), v), want)
			}
		}
	}
	ours := func(d design) func(*job) *model { return func(*job) *model { return d.build() } }
	fromZoo := func(name string, width int) func(*job) *model {
		return func(j *job) *model {
			c := zoo.Config{Dtype: tensor.Float32, DataSeed: int64(j.rank), Batch: 4, In: 8, Width: width, Depth: 2, Out: 11, Seq: 9, Heads: 2, Variant: "byindices"}
			return &model{Model: *zoo.Builders[name](c)}
		}
	}
	layers := []string{"first", "shared", "middle", "gain", "head"}
	onRanks(t, 3, allreduce.Auto, checks{
		"wide":    sameBits(ours(design{batch: 33, width: 301, single: true}), (*job).adam, layers),
		"noisy":   sameBits(ours(design{batch: 5, norm: true, dropout: true}), (*job).momentum, append([]string{"norm"}, layers...)),
		"clipped": sameBits(ours(design{batch: 5, single: true}), (*job).adam, layers, ddp.WithClipNorm(0.3)),
		"gpt":     sameBits(fromZoo("gpt", 16), (*job).adam, []string{"emb", "pos", "b0.", "b1.", "lnf"}),
		"convnet": sameBits(fromZoo("convnet", 5), (*job).momentum, []string{"c0", "c1", "head"}),
	})
}

func TestCompressionConverges(t *testing.T) {
	onRanks(t, 2, allreduce.Auto, checks{"all": func(j *job) {
		const warmup = 10
		train := func(opts ...ddp.Option) (early, late tensors, loss float64) {
			d := design{batch: 32, width: 31, single: true}
			tr := j.start(d, append(opts, smallBuckets)...).with(j.adam())
			early, late = tr.train(0, warmup), tr.train(warmup, 200)
			j.wantOnAllRanks(late)
			for step := 1000; step < 1020; step++ {
				tr.do(tr.vm.Evaluate, tr.share(step))
				loss += tr.lastLoss() / 20
			}
			return early, late, loss
		}
		plainEarly, plain, plainLoss := train()
		if plainLoss > 0.3 { // guessing gives 1.6
			j.Errorf("without compression the held-out loss is %v", plainLoss)
		}
		for name, option := range inOrder(map[string]ddp.Option{
			"fp16": ddp.WithCompression(ddp.Float16), "bf16": ddp.WithCompression(ddp.BFloat16), "PowerSGD": ddp.WithPowerSGD(2, warmup),
		}) {
			early, late, loss := train(option)
			if name == "PowerSGD" {
				j.about("PowerSGD's warm-up").wantSame(early, plainEarly)
			}
			if late.equal(plain) || !(loss < plainLoss+0.05) {
				j.Errorf("%s: held-out loss %v against %v; same weights: %v", name, loss, plainLoss, late.equal(plain))
			}
		}
		want := j.gradsOf(design{single: true}, span(0, 8))
		for compression, tolerance := range inOrder(map[ddp.Compression]float64{ddp.Float16: 0x1p-9, ddp.BFloat16: 0x1p-6}) {
			tr := j.start(design{batch: 4, single: true}, ddp.WithCompression(compression))
			tr.step(tr.share(0))
			j.about(string(compression)).wantClose(tr.grads(), want, tolerance)
		}
	}})
}
