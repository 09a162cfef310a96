package optim_test

import (
	"maps"
	"path/filepath"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// grouping is one optimizer with groups, and one optimizer for each of first, {bias, gain} and second.
type grouping struct {
	whole func(n *net) *optim.Optimizer
	parts func() [3]*optim.Optimizer
	// rates are the parts' after the whole's was set to 0.005.
	rates [3]float64
}

var (
	cosine    = optim.WithCosineSchedule(2, 9, 0.1)
	groupings = map[string]grouping{
		"AdamW": {
			whole: func(n *net) *optim.Optimizer {
				return must(optim.AdamW(0.01,
					optim.WithGroup(G.Nodes{n.bias, n.gain}, optim.WithWeightDecay(0)),
					optim.WithGroup(G.Nodes{n.second}, optim.WithLearningRate(0.04), optim.WithBetas(0.5, 0.9)),
					optim.WithWeightDecay(0.3), cosine))
			},
			parts: func() [3]*optim.Optimizer {
				return [...]*optim.Optimizer{
					must(optim.AdamW(0.01, optim.WithWeightDecay(0.3), cosine)), must(optim.AdamW(0.01, optim.WithWeightDecay(0), cosine)),
					must(optim.AdamW(0.04, optim.WithWeightDecay(0.3), optim.WithBetas(0.5, 0.9), cosine)),
				}
			},
			rates: [3]float64{0.005, 0.005, 0.02},
		},
		"SGD with momentum in one group": {
			whole: func(n *net) *optim.Optimizer {
				return must(optim.SGD(0.01,
					optim.WithGroup(G.Nodes{n.bias, n.gain}, optim.WithLearningRate(0)),
					optim.WithGroup(G.Nodes{n.second}, optim.WithMomentum(0.9), optim.WithNesterov(), cosine)))
			},
			parts: func() [3]*optim.Optimizer {
				return [...]*optim.Optimizer{must(optim.SGD(0.01)), must(optim.SGD(0)), must(optim.SGD(0.01, optim.WithMomentum(0.9), optim.WithNesterov(), cosine))}
			},
			rates: [3]float64{0.005, 0, 0.005},
		},
	}
)

// Each run is stopped halfway, and resumed with the optimizer in another place.
func TestGroupsAreLikeSeparateOptimizers(t *testing.T) {
	path := filepath.Join(ddptest.TempDir(t), "run.safetensors")
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		for _, name := range slices.Sorted(maps.Keys(groupings)) {
			c := groupings[name]
			want, parts := newNet(t).start(), c.parts()
			for step := range 8 {
				want.run(step)
				for i, params := range []G.Nodes{{want.first}, {want.bias, want.gain}, {want.second}} {
					want.step(parts[i], params...)
					if step == 2 {
						ok(t, parts[i].SetLearningRate(c.rates[i]))
					}
				}
			}
			for place := range len(shardings) + 1 {
				var n *net
				for leg := range 2 {
					n = newNet(t)
					o := c.whole(n)
					var opts []ddp.Option
					if at := (place + leg) % (len(shardings) + 1); at < len(shardings) {
						opts = []ddp.Option{ddp.WithOptimizer(o), ddp.WithSharding(shardings[at])}
					}
					run := checkpoint.Run{Machine: n.start(opts...).vm, Optimizer: o}
					if leg == 1 {
						_, err := checkpoint.Load(path, run)
						ok(t, err)
					}
					for step := 4 * leg; step < 4*leg+4; step++ {
						n.run(step)
						n.step(o, n.params...)
						if step == 2 {
							ok(t, o.SetLearningRate(0.005))
						}
					}
					ok(t, checkpoint.Save(path, run, nil))
				}
				n.wantWeightsOf(want, name, 0)
			}
		}
	})
}

func TestRanksMustAgreeOnGroups(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		n := newNet(t)
		o := must(optim.AdamW(0.1, optim.WithGroup(G.Nodes{n.params[group.Rank()]}, optim.WithWeightDecay(0))))
		wantErrors(t, map[string]error{`group ["bias"]`: n.tryStart(ddp.WithOptimizer(o))})
	})
}

func TestRefusesBadGroups(t *testing.T) {
	n, stranger := newNet(t).start(), newNet(t).bias
	n.run(0)
	failure := func(opts ...optim.Option) error {
		_, err := optim.Adam(1, opts...)
		return err
	}
	bias := G.Nodes{n.bias}
	wantErrors(t, map[string]error{
		`"bias" is in groups 1 and 2`:     failure(optim.WithGroup(bias), optim.WithGroup(n.params)),
		"nil parameter":                   failure(optim.WithGroup(G.Nodes{nil})),
		"inside a group":                  failure(optim.WithGroup(bias, optim.WithGroup(bias))),
		"group 1: learning rate -1":       failure(optim.WithGroup(bias, optim.WithLearningRate(-1))),
		"group 1: WithMomentum is only":   failure(optim.WithGroup(bias, optim.WithMomentum(0.5))),
		"only for WithGroup":              failure(optim.WithLearningRate(1)),
		`optim: WithGroup names "bias"`:   must(optim.SGD(1, optim.WithGroup(G.Nodes{stranger}))).Step(G.NodesToValueGrads(n.params)),
		"Optimizer: WithGroup names \"bi": newNet(t).tryStart(ddp.WithOptimizer(must(optim.SGD(1, optim.WithGroup(bias))))),
	})
}

func TestPlannedOptimizerServesOneMachine(t *testing.T) {
	planned, used := must(optim.Adam(0.1)), must(optim.Adam(0.1))
	n, other := newNet(t).start(ddp.WithOptimizer(planned)), newNet(t).start()
	n.run(0)
	other.run(0)
	other.step(used, other.params...)
	wantErrors(t, map[string]error{
		"another machine":     newNet(t).tryStart(ddp.WithOptimizer(planned)),
		"already made steps":  newNet(t).tryStart(ddp.WithOptimizer(used)),
		`does not train "x"`:  planned.Step([]G.ValueGrad{other.x}),
		"make the Optimizer ": newNet(t).tryStart(ddp.WithOptimizer((*optim.Optimizer)(nil))),
	})
	n.step(planned, n.params...)
	ok(t, n.vm.Close())
	wantErrors(t, map[string]error{"is closed": planned.Step(G.NodesToValueGrads(n.params))})
}

// The weight is many tasks, which a solver outside the plan runs on the machine's threads.
func TestThreadsChangeNoBit(t *testing.T) {
	for _, newSolver := range []func() G.Solver{func() G.Solver { return must(optim.AdamW(0.1)) }, func() G.Solver { return G.NewAdamSolver() }} {
		var want []float64
		for threads := 1; threads <= 3; threads += 2 {
			g, solver := G.NewGraph(), newSolver()
			w := G.NodeFromAny(g, wave(1, 401, 333), G.WithName("w"))
			vm, err := ddp.NewMachine(g, G.Nodes{w}, ddp.WithLoss(G.Must(G.Sum(G.Must(G.Tanh(w))))), ddp.WithThreads(threads))
			ok(t, err)
			for range 3 {
				ok(t, vm.RunAll())
				ok(t, solver.Step([]G.ValueGrad{w}))
			}
			ok(t, vm.Close())
			if want == nil {
				want = zoo.Floats(w.Value())
			}
			if got := zoo.Floats(w.Value()); !slices.Equal(got, want) || got[len(got)-1] >= zoo.Floats(wave(1, 401, 333))[len(got)-1] {
				t.Errorf("%T gives other weights on %d threads, or leaves the last one as it was", solver, threads)
			}
		}
	}
}

// The solver is given the added graph's nodes, and the machine and the group the first graph's.
func TestSolverMayStepAnAddedGraph(t *testing.T) {
	path := filepath.Join(ddptest.TempDir(t), "run.safetensors")
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		train := func(n *net, solver G.Solver, throughAdded bool) *net {
			stepped := n
			if throughAdded {
				stepped = newNet(t)
				stepped.vm = n.vm
				ok(t, n.vm.AddGraph(stepped.x.Graph(), stepped.params, ddp.WithLoss(stepped.loss)))
				ok(t, n.vm.Use(stepped.x.Graph()))
			}
			for step := range 3 {
				stepped.run(step)
				stepped.step(solver, stepped.params...)
			}
			return n
		}
		got, want, grouped := newNet(t).start(), newNet(t).start(), groupings["AdamW"].whole
		train(got, grouped(got), true).wantWeightsOf(train(want, grouped(want), false), "groups", 0)
		ok(t, checkpoint.Save(path, checkpoint.Run{Machine: got.vm}, nil))
		_, err := checkpoint.Load(path, checkpoint.Run{Machine: newNet(t).start().vm})
		wantErrors(t, map[string]error{"optim.AdamW": err})

		want = train(newNet(t).start(), G.NewAdamSolver(), false)
		train(newNet(t).start(), G.NewAdamSolver(), true).wantWeightsOf(want, "Gorgonia's Adam", 0)
		for _, sharding := range shardings {
			solver := G.NewAdamSolver()
			train(newNet(t).start(ddp.WithOptimizer(solver), ddp.WithSharding(sharding)), solver, true).wantWeightsOf(want, string(sharding), 1e-12)
		}
	})
}
