//go:build gpu

package gpu

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/app/models"
	"github.com/lockstep/lockstep/internal/testing/conformance"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func schedules() []string {
	if onStandIn() {
		return []string{"random", "slow-compute", "slow-comm"}
	}
	return []string{"hardware"}
}

// underEverySchedule runs body on two ranks, once for each of the stand-in's
// ways to delay streams. A real GPU has only its own.
func underEverySchedule(t *testing.T, body func(*testing.T, *allreduce.Group)) {
	needGPU(t)
	for _, schedule := range schedules() {
		t.Run(schedule, func(t *testing.T) {
			t.Parallel() // they mostly sleep
			ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
				must(t, os.Setenv("STANDIN_SCHEDULE", schedule))
				body(t, group)
			})
		})
	}
}

func onGPU(g *G.ExprGraph, params G.Nodes) (G.VM, error) {
	return ddp.NewMachine(g, params, ddp.WithDevice(ddp.CUDA), ddp.WithBucketCap(256))
}

func TestConformance(t *testing.T) {
	needGPU(t)
	for _, c := range append(conformance.Ops(), conformance.Models()...) {
		if err := c.Check(0, 1, onGPU); err != nil {
			t.Errorf("%v: %v", c, err)
		}
	}
}

func TestRanksConform(t *testing.T) {
	underEverySchedule(t, func(t *testing.T, group *allreduce.Group) {
		for _, c := range conformance.Models() {
			if err := c.Check(group.Rank(), 2, onGPU); err != nil {
				t.Fatalf("%v: %v", c, err)
			}
		}
		// An op case has one batch, so both ranks take it and the mean is the same.
		// There are hundreds, so they are dealt out among the schedules.
		all := schedules()
		for i, c := range conformance.Ops() {
			if testing.Short() {
				break // each machine starts NCCL anew, which takes a real one seconds
			}
			if all[i%len(all)] != os.Getenv("STANDIN_SCHEDULE") {
				continue
			}
			if err := c.Check(0, 1, onGPU); err != nil {
				t.Fatalf("%v: %v", c, err)
			}
		}
	})
}

// recipe is a way to train one of the zoo's models.
type recipe struct {
	name, model string
	options     []ddp.Option
	// stock steps Gorgonia's solver, and otherwise the machine has AdamW.
	stock      bool
	accumulate bool
	// tensorParallel divides the first two layers between pairs of ranks.
	tensorParallel bool
	// slack is allowed beyond float64's rounding.
	slack float64
}

var recipes = []recipe{
	{name: "optimizer", model: "mlp"},
	{name: "serial", model: "mlp", options: []ddp.Option{ddp.WithoutOverlap()}},
	{name: "solver", model: "convnet", stock: true},
	{name: "fallback", model: "custom"},
	{name: "accumulation", model: "gpt", accumulate: true, options: []ddp.Option{ddp.WithClipNorm(0.1)}},
	{name: "batch norm", model: "resnet", options: []ddp.Option{ddp.WithSyncBatchNorm()}},
	{name: "uneven data", model: "mlp", options: []ddp.Option{ddp.WithUnevenData()}},
	{name: "sharded optimizer", model: "mlp", options: []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer), ddp.WithClipNorm(0.1)}},
	{name: "sharded parameters", model: "mlp", options: []ddp.Option{ddp.WithSharding(ddp.ShardParams)}},
	{name: "tensor parallel", model: "mlp", tensorParallel: true},
	// Real NCCL halves before it sums, which rounds subnormal halves differently.
	{name: "fp16", model: "mlp", slack: 1e-5, options: []ddp.Option{ddp.WithCompression(ddp.Float16)}},
	{name: "bf16", model: "mlp", options: []ddp.Option{ddp.WithCompression(ddp.BFloat16)}},
	{name: "PowerSGD", model: "mlp", options: []ddp.Option{ddp.WithPowerSGD(1, 1)}},
}

type trainer struct {
	*ddp.Machine
	recipe
	graph *zoo.Model
}

func (r recipe) start(t *testing.T, group *allreduce.Group, on ddp.Device) *trainer {
	t.Helper()
	batch := int64(group.Rank())
	if r.tensorParallel {
		batch /= 2
	}
	m := zoo.Builders[r.model](zoo.Config{
		Dtype: tensor.Float64, Seed: 1, DataSeed: batch, Batch: 4, In: 8, Width: 6, Depth: 2, Out: 7, Seq: 5, Heads: 2,
	})
	options := append([]ddp.Option{ddp.WithGroup(group), ddp.WithDevice(on), ddp.WithLoss(m.Loss), ddp.WithBucketCap(256), ddp.WithSeed(1)}, r.options...)
	if r.tensorParallel {
		options = append(options, ddp.WithTensorParallel(min(2, group.WorldSize()), m.Params[:1], m.Params[2:3]))
	}
	if !r.stock {
		// A large epsilon keeps Adam from magnifying gradients that are only rounding.
		adam, err := optim.AdamW(0.05, optim.WithEpsilon(1e-2))
		must(t, err)
		options = append(options, ddp.WithOptimizer(adam))
	}
	machine, err := ddp.NewMachine(m.Graph, m.Params, options...)
	must(t, err)
	return &trainer{machine, r, m}
}

func (tr *trainer) train(t *testing.T, steps int) *trainer {
	t.Helper()
	for range steps {
		if tr.accumulate {
			must(t, tr.Accumulate())
			tr.Reset()
		}
		must(t, tr.RunAll())
		if tr.stock {
			must(t, G.NewVanillaSolver(G.WithLearnRate(0.1)).Step(G.NodesToValueGrads(tr.graph.Params)))
		}
		tr.Reset()
	}
	must(t, tr.Evaluate())
	return tr
}

// finish closes the machine and returns its weights.
func (tr *trainer) finish(t *testing.T) (weights []float64) {
	t.Helper()
	must(t, tr.SyncWeights())
	for _, p := range tr.graph.Params {
		weights = append(weights, zoo.Floats(p.Value())...)
	}
	if err := tr.CheckReplicas(); err != nil {
		t.Error(wrongNumbers, err)
	}
	must(t, tr.Close())
	return weights
}

const wrongNumbers = "wrong numbers:"

func (r recipe) sameWeights(t *testing.T, got, want []float64) {
	t.Helper()
	for i := range want {
		if !(math.Abs(got[i]-want[i]) < 1e-9+r.slack) {
			t.Errorf("%s %s: weight %d is %v, but %v on the CPU", wrongNumbers, r.name, i, got[i], want[i])
			return
		}
	}
}

func (r recipe) compare(t *testing.T, group *allreduce.Group) {
	t.Helper()
	const steps = 4
	r.sameWeights(t, r.start(t, group, ddp.CUDA).train(t, steps).finish(t), r.start(t, group, ddp.CPU).train(t, steps).finish(t))
}

func TestTrainingMatchesTheCPU(t *testing.T) {
	needGPU(t)
	group, err := allreduce.Default()
	must(t, err)
	for _, r := range recipes {
		r.compare(t, group)
	}
}

func TestRanksTrainAsOnTheCPU(t *testing.T) {
	underEverySchedule(t, func(t *testing.T, group *allreduce.Group) {
		for _, r := range recipes {
			if t.Failed() {
				return
			}
			r.compare(t, group)
		}
	})
}

// The stand-in ignores one stream's waits, which is the same as removing them
// from the product.
func TestRanksNeedBothWaits(t *testing.T) {
	needStandIn(t)
	for stream, schedule := range map[string]string{"comm": "slow-compute", "compute": "slow-comm"} {
		output, err := rerun(t, "TestRanksTrainAsOnTheCPU/"+schedule, "STANDIN_DROP_WAIT="+stream)
		if err == nil || !strings.Contains(output, wrongNumbers) && !strings.Contains(output, "the replicas differ") {
			t.Errorf("no wrong number was found when the %s stream did not wait: %v\n%s", stream, err, output)
		}
	}
}

func TestRanksMoveACheckpointBetweenDevices(t *testing.T) {
	needGPU(t)
	ddptest.TempDir(t)
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		path := filepath.Join(ddptest.TempDir(t), "run.safetensors")
		plain := recipe{name: "CPU, GPU, CPU", model: "resnet"}
		sharded := recipe{model: "resnet", options: []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer)}}
		tr := plain.start(t, group, ddp.CPU).train(t, 2)
		for _, next := range []*trainer{sharded.start(t, group, ddp.CUDA), plain.start(t, group, ddp.CPU)} {
			must(t, checkpoint.Save(path, checkpoint.Run{Machine: tr.Machine}, nil))
			must(t, tr.Close())
			_, err := checkpoint.Load(path, checkpoint.Run{Machine: next.Machine})
			must(t, err)
			tr = next.train(t, 2)
		}
		plain.sameWeights(t, tr.finish(t), plain.start(t, group, ddp.CPU).train(t, 6).finish(t))
	})
}

func TestThePlanCountsCopies(t *testing.T) {
	needGPU(t)
	group, err := allreduce.Default()
	must(t, err)
	planOf := func(r recipe) *ddp.Plan {
		tr := r.start(t, group, ddp.CUDA).train(t, 1)
		defer tr.Close()
		if plan, stats := tr.Plan(), tr.Stats(); plan.Device != "cuda" || plan.Compute <= 0 || stats.Compute <= 0 {
			t.Errorf("the plan is for %s and predicts %v; the step took %v", plan.Device, plan.Compute, stats.Compute)
		}
		return tr.Plan()
	}
	if resident, copied := planOf(recipe{model: "mlp"}), planOf(recipe{model: "mlp", stock: true}); copied.Copies <= resident.Copies {
		t.Errorf("copies cost %v with Gorgonia's solver and %v without", copied.Copies, resident.Copies)
	}
}

func TestRanksSkipAStepThatIsNotFinite(t *testing.T) {
	needGPU(t)
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		for _, r := range []recipe{
			{name: "after a NaN", model: "mlp"},
			{name: "PowerSGD after a NaN", model: "mlp", options: []ddp.Option{ddp.WithPowerSGD(1, 1)}},
			{name: "sharded after a NaN", model: "mlp", options: []ddp.Option{ddp.WithSharding(ddp.ShardParams), ddp.WithClipNorm(0.1)}},
		} {
			weightsOn := func(on ddp.Device) []float64 {
				tr := r.start(t, group, on).train(t, 2)
				input := tr.graph.Inputs[0].Value().Data().([]float64)
				sound := input[0]
				if group.Rank() == 1 {
					input[0] = math.NaN()
				}
				if bad, ok := errors.AsType[*ddp.NonFiniteError](tr.RunAll()); !ok || bad.Rank != 1 {
					t.Errorf("got %v, want an error that names rank 1", bad)
				}
				input[0] = sound
				tr.Reset()
				return tr.train(t, 2).finish(t)
			}
			r.sameWeights(t, weightsOn(ddp.CUDA), weightsOn(ddp.CPU))
		}
	})
}

// Each rank has three communicators: for the world, its partner and its replica.
func TestRanksShardAndDivideAsOnTheCPU(t *testing.T) {
	needGPU(t)
	t.Setenv("STANDIN_SCHEDULE", "random")
	ddptest.Run(t, 4, func(t *testing.T, group *allreduce.Group) {
		for _, sharding := range []ddp.Sharding{ddp.ShardOptimizer, ddp.ShardParams} {
			recipe{name: string(sharding), model: "mlp", tensorParallel: true, options: []ddp.Option{ddp.WithSharding(sharding), ddp.WithClipNorm(0.1)}}.compare(t, group)
		}
	})
}

func TestRanksShardWithinHostsAsOnTheCPU(t *testing.T) {
	needGPU(t)
	ddptest.Run(t, 3, func(t *testing.T, group *allreduce.Group) {
		must(t, os.Setenv("NCCL_HOSTID", fmt.Sprint("host-of-rank-", group.Rank()))) // the two hosts share this one's GPUs
		recipe{name: "hybrid", model: "mlp", options: []ddp.Option{ddp.WithSharding(ddp.ShardParams), ddp.WithHybridSharding()}}.compare(t, group)
	}, ddptest.WithHosts(2, 1))
}

func TestRanksStopTrainingWhenOneDies(t *testing.T) {
	unsupervised(t, func(group *allreduce.Group) {
		tr := recipe{model: "mlp"}.start(t, group, ddp.CUDA).train(t, 2)
		if group.Rank() == 1 {
			die()
		}
		err := tr.RunAll()
		wantError(t, err, "rank 1")
		if !errors.Is(err, allreduce.ErrPeerLost) {
			t.Errorf("%v is not %v", err, allreduce.ErrPeerLost)
		}
		_ = tr.Close() // it may repeat the failure, but must return
		if onStandIn() && count(liveObjects) != 0 {
			t.Errorf("%d objects are left in the driver", count(liveObjects))
		}
	})
}

func benchmarkMachine(t *testing.T, config models.Config, on ddp.Device) (*models.Model, *ddp.Machine) {
	t.Helper()
	m, err := models.New(config)
	must(t, err)
	adam, err := optim.Adam(1e-3)
	must(t, err)
	machine, err := ddp.NewMachine(m.Graph, m.Params, ddp.WithLoss(m.Loss), ddp.WithOptimizer(adam), ddp.WithDevice(on), ddp.WithSeed(1))
	must(t, err)
	m.Randomize(rand.New(rand.NewPCG(1, uint64(machine.Rank()))))
	return m, machine
}

func TestRanksKeepWeightsAndGradientsOnTheGPU(t *testing.T) {
	needStandIn(t)
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		const batch, features, width = 2, 8, 256
		_, machine := benchmarkMachine(t, models.Config{Name: "mlp", Width: width, Depth: 2, Batch: batch, Sample: []int{features}}, ddp.CUDA)
		defer machine.Close()
		must(t, machine.RunAll())
		up, down := count(bytesUp), count(bytesDown)
		machine.Reset()
		must(t, machine.RunAll())
		// The batch, its labels and the loss take less than one hidden layer's bias.
		up, down = count(bytesUp)-up, count(bytesDown)-down
		if up < 4*batch*features || up+down >= 4*width {
			t.Errorf("a step copied %d bytes up and %d down", up, down)
		}
	})
}

func TestBenchmarkModelsMatchTheCPU(t *testing.T) {
	needGPU(t)
	for _, config := range []models.Config{
		{Name: "mlp"}, {Name: "cnn"}, {Name: "gpt"},
		{Name: "resnet", Width: 8, Batch: 4}, {Name: "lstm", Width: 16, Batch: 4, Sample: []int{6}},
		{Name: "llama", Width: 128, Sample: []int{16}, Classes: 500}, {Name: "encoder", Width: 64, Batch: 3, Sample: []int{16}},
		{Name: "mobilenet", Width: 8, Depth: 3, Batch: 4, Sample: []int{3, 16, 16}}, {Name: "recsys", Width: 2, Batch: 64},
	} {
		t.Run(config.Name, func(t *testing.T) {
			losses := func(on ddp.Device) (losses [2]float64) {
				m, machine := benchmarkMachine(t, config, on)
				for step := range losses {
					must(t, machine.RunAll())
					losses[step] = m.LastLoss()
					machine.Reset()
				}
				must(t, machine.Close())
				return losses
			}
			got, want := losses(ddp.CUDA), losses(ddp.CPU)
			if !(math.Abs(got[0]-want[0]) < 1e-5*want[0] && math.Abs(got[1]-want[1]) < 1e-3*math.Abs(want[1]-want[0])) {
				t.Errorf("the losses are %v, but %v on the CPU", got, want)
			}
		})
	}
}
