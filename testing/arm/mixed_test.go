package arm

import (
	"flag"
	"fmt"
	"runtime"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/testing/conformance"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// An emulated process cannot start another, as ddptest would.
var launched = flag.Bool("launched", false, "this process is one rank of a job that ddprun started")

func onUnlikeRanks(t *testing.T, body func(*testing.T, *allreduce.Group)) {
	if !*launched {
		ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
			if group.Rank() == 1 {
				t.Setenv("DDP_ISA", isa.Portable.String())
			}
			body(t, group)
		})
		return
	}
	group, err := allreduce.Default()
	if err != nil {
		t.Fatal(err)
	}
	t.Logf("rank %d runs %v on %s, over %s", group.Rank(), isa.Active(), runtime.GOARCH, group.Transport())
	body(t, group)
}

func TestConformance(t *testing.T) {
	if !*launched {
		t.Skip("the package conformance runs these, unless they must be emulated")
	}
	onUnlikeRanks(t, func(t *testing.T, group *allreduce.Group) {
		newMachine := func(g *G.ExprGraph, params G.Nodes) (G.VM, error) {
			return ddp.NewMachine(g, params, ddp.WithBucketCap(256))
		}
		for _, c := range conformance.Models() {
			// This graph is large, and only its import is of interest, which one rank tests.
			if strings.HasSuffix(c.Name, ":collide") {
				continue
			}
			if err := c.Check(group.Rank(), group.WorldSize(), newMachine); err != nil {
				t.Errorf("%v: %v", c, err)
			}
		}
	})
}

const steps = 12

type recipe struct {
	name, model string
	solver      func() (G.Solver, error)
	options     []ddp.Option
	// outside leaves the solver out of the machine's plan.
	outside bool
}

func adamW() (G.Solver, error) { return optim.AdamW(0.01, optim.WithCosineSchedule(2, steps, 0.1)) }

func nesterov() (G.Solver, error) {
	return optim.SGD(0.05, optim.WithMomentum(0.9), optim.WithNesterov(), optim.WithWeightDecay(0.013))
}

func rmsProp() (G.Solver, error) { return G.NewRMSPropSolver(G.WithL2Reg(0.003)), nil }

var recipes = []recipe{
	{name: "clipped AdamW", model: "gpt", solver: adamW, options: []ddp.Option{ddp.WithClipNorm(0.05)}},
	{name: "a solver of its own", model: "lstm", solver: adamW, options: []ddp.Option{ddp.WithClipNorm(0.05)}, outside: true},
	{name: "running statistics", model: "resnet", solver: nesterov},
	{name: "Gorgonia's solver", model: "mlp", solver: rmsProp},
	{name: "float16", model: "mlp", solver: nesterov, options: []ddp.Option{ddp.WithCompression(ddp.Float16)}},
	{name: "bfloat16", model: "convnet", solver: adamW, options: []ddp.Option{ddp.WithCompression(ddp.BFloat16), ddp.WithClipNorm(0.05)}},
	{name: "PowerSGD", model: "mlp", solver: nesterov, options: []ddp.Option{ddp.WithPowerSGD(3, 2)}},
	{name: "sharded", model: "mlp", solver: adamW, options: []ddp.Option{ddp.WithSharding(ddp.ShardOptimizer), ddp.WithClipNorm(0.05)}},
}

func TestReplicasStayEqual(t *testing.T) {
	onUnlikeRanks(t, func(t *testing.T, group *allreduce.Group) {
		for _, r := range recipes {
			for _, dtype := range []tensor.Dtype{tensor.Float32, tensor.Float64} {
				if err := r.train(dtype, group.Rank()); err != nil {
					t.Errorf("%s in %v: %v", r.name, dtype, err)
				}
			}
		}
	})
}

func (r recipe) train(dtype tensor.Dtype, rank int) error {
	m := zoo.Builders[r.model](zoo.Config{
		Dtype: dtype, Seed: 1, DataSeed: int64(rank), Batch: 3, In: 8, Width: 36, Depth: 2, Out: 7, Seq: 5, Heads: 2,
	})
	solver, err := r.solver()
	if err != nil {
		return err
	}
	options := append([]ddp.Option{ddp.WithLoss(m.Loss)}, r.options...)
	if !r.outside {
		options = append(options, ddp.WithOptimizer(solver))
	}
	vm, err := ddp.NewMachine(m.Graph, m.Params, options...)
	if err != nil {
		return err
	}
	defer vm.Close()
	for step := range steps {
		if err := vm.RunAll(); err != nil {
			return fmt.Errorf("step %d: %w", step, err)
		}
		if err := solver.Step(G.NodesToValueGrads(m.Params)); err != nil {
			return fmt.Errorf("step %d: %w", step, err)
		}
		vm.Reset()
	}
	return vm.CheckReplicas()
}
