package checkpoint_test

import (
	"path/filepath"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/testing/ddptest"
)

var (
	rate     = G.WithLearnRate(0.05)
	stateful = map[string]func() G.Solver{
		"gorgonia.AdamSolver":    func() G.Solver { return G.NewAdamSolver(rate) },
		"gorgonia.Momentum":      func() G.Solver { return G.NewMomentum(rate) },
		"gorgonia.RMSPropSolver": func() G.Solver { return G.NewRMSPropSolver(rate) },
		"gorgonia.AdaGradSolver": func() G.Solver { return G.NewAdaGradSolver() },
		"optim.Adam":             adam,
		"optim.SGD":              func() G.Solver { return must(optim.SGD(0.1, optim.WithCosineSchedule(2, 8, 0))) },
	}
)

func runOf(n *net, updates ...update) checkpoint.Run {
	run := checkpoint.Run{Machine: n.vm}
	for _, u := range updates {
		run.Solvers = append(run.Solvers, u.solver)
	}
	return run
}

func load(path string, run checkpoint.Run) error {
	_, err := checkpoint.Load(path, run)
	return err
}

// wantExactResume stops a run after some steps, and goes on in a new model with new solvers.
func wantExactResume(t *testing.T, path string, stop int, start func(seed float64) (*net, []update)) {
	t.Helper()
	whole, updates := start(0)
	ok(t, checkpoint.Save(path, runOf(whole.train(0, stop, updates...), updates...), nil))
	whole.train(stop, 8, updates...)

	resumed, updates := start(3)
	ok(t, load(path, runOf(resumed, updates...)))
	// A save straight after a load must lose nothing either.
	ok(t, checkpoint.Save(path, runOf(resumed, updates...), nil))
	ok(t, load(path, runOf(resumed, updates...)))
	wantClose(t, resumed.train(stop, 8, updates...).weights(), whole.weights(), 0)
}

func TestEverySolverResumesExactly(t *testing.T) {
	path := tempPath(t)
	for name, newSolver := range stateful {
		t.Run(name, func(t *testing.T) {
			for _, stop := range []int{0, 4} {
				wantExactResume(t, path, stop, func(seed float64) (*net, []update) {
					n := newNet(t, seed).start()
					return n, []update{{newSolver(), G.Nodes{n.gain, n.head, n.body}}}
				})
			}
			wantExactResume(t, path, 4, func(seed float64) (*net, []update) {
				n := newNet(t, seed).start()
				return n, []update{{newSolver(), G.Nodes{n.head}}, {adam(), G.Nodes{n.gain}}, {newSolver(), G.Nodes{n.body}}}
			})
		})
	}
	wantExactResume(t, path, 4, func(seed float64) (*net, []update) {
		n := newNet(t, seed)
		n.params = n.params[:2] // this solver takes no scalars
		return n.start(ddp.WithFrozen(n.gain)), []update{{G.NewBarzilaiBorweinSolver(rate), n.params}}
	})
}

func TestGorgoniasSolversMoveInAndOutOfThePlan(t *testing.T) {
	path := filepath.Join(ddptest.TempDir(t), "run.safetensors")
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		for _, name := range []string{"gorgonia.AdamSolver", "gorgonia.Momentum", "gorgonia.RMSPropSolver"} {
			start := func(seed int, opts ...ddp.Option) *net {
				n := newNet(t, float64(seed))
				if name == "gorgonia.Momentum" { // whose own Step forgets a scalar's velocity
					n.params, opts = n.params[:2], append(opts, ddp.WithFrozen(n.gain))
				}
				return n.start(opts...)
			}
			whole := start(0)
			want := whole.train(0, 9, update{stateful[name](), whole.params}).weights()
			var n *net
			for leg := range 3 {
				solver := stateful[name]()
				if leg == 1 {
					n = start(leg, ddp.WithOptimizer(solver), ddp.WithSharding(ddp.ShardParams))
				} else {
					n = start(leg)
				}
				u := update{solver, n.params}
				if leg > 0 {
					ok(t, load(path, runOf(n, u)))
				}
				ok(t, checkpoint.Save(path, runOf(n.train(3*leg, 3*leg+3, u), u), nil))
			}
			wantClose(t, n.weights(), want, 1e-12)
		}
	})
}

func TestLoadRefusesToRestartAnOptimizer(t *testing.T) {
	path := tempPath(t)
	for name, newSolver := range stateful {
		saved := newNet(t, 0).start()
		named, forgotten := update{adam(), G.Nodes{saved.body}}, update{newSolver(), G.Nodes{saved.head, saved.gain}}
		want := saved.train(0, 3, named, forgotten).weights()
		ok(t, checkpoint.Save(path, runOf(saved, named), nil))

		n := newNet(t, 1).start()
		wantError(t, load(path, runOf(n, update{solver: adam()})), name, `"head"`, "Run.Solvers")
		wantError(t, load(path, runOf(n)), name, "LoadWeights")
		wantClose(t, n.weights(), newNet(t, 1).start().weights(), 0)
		ok(t, checkpoint.LoadWeights(path, n.vm))
		wantClose(t, n.weights(), want, 0)

		// The program that still has the optimizer may go back to its best weights.
		ok(t, load(path, runOf(saved.train(3, 5, named, forgotten), named)))
		wantClose(t, saved.weights(), want, 0)

		ok(t, checkpoint.Save(path, runOf(saved, named, forgotten), nil))
		wantError(t, load(path, runOf(n, update{solver: adam()})), "2 optimizers", "names 1")
		ok(t, load(path, runOf(n)))
	}
}

func TestOneOfTwoSolversOfAKindIsMissed(t *testing.T) {
	path, n := tempPath(t), newNet(t, 0).start()
	first, second := update{G.NewAdamSolver(), G.Nodes{n.body, n.gain}}, update{G.NewAdamSolver(), G.Nodes{n.head}}
	ok(t, checkpoint.Save(path, runOf(n.train(0, 2, first, second), first), nil))
	wantError(t, load(path, runOf(newNet(t, 1).start(), update{solver: G.NewAdamSolver()})), "AdamSolver", `"head"`)
}

func TestNothingIsMissedWithoutState(t *testing.T) {
	path := tempPath(t)
	for _, solver := range []G.Solver{G.NewVanillaSolver(), must(optim.SGD(0.1))} {
		n := newNet(t, 0).start()
		n.train(0, 2, update{G.NewAdamSolver(), n.params}) // an earlier phase
		n.train(2, 4, update{solver, n.params})
		must(G.CloneValue(must(n.head.Grad()))) // as a log would
		ok(t, checkpoint.Save(path, runOf(n), nil))
		ok(t, load(path, runOf(newNet(t, 1).start())))
	}
}

// Gorgonia's solvers know a parameter by its place in the list.
func TestResumedSolverRefusesAnotherOrder(t *testing.T) {
	path := tempPath(t)
	for _, name := range []string{"gorgonia.AdamSolver", "gorgonia.Momentum", "gorgonia.RMSPropSolver", "gorgonia.AdaGradSolver"} {
		saved, n := newNet(t, 0).start(), newNet(t, 1).start()
		before, after := update{stateful[name](), saved.params}, update{stateful[name](), G.Nodes{n.head, n.body, n.gain}}
		ok(t, checkpoint.Save(path, runOf(saved.train(0, 2, before), before), nil))
		ok(t, load(path, runOf(n, after)))
		wantError(t, n.step(2, after), `"head"`, `"body"`, "order")
	}
}

type ownSolver struct{}

func (ownSolver) Step([]G.ValueGrad) error { return nil }

func TestSolversThatCannotBeSaved(t *testing.T) {
	n, other, foreign, planned := newNet(t, 0).start(), spec{}.start(t), G.NewAdamSolver(), G.NewAdamSolver()
	ok(t, other.Machine.RunAll())
	ok(t, foreign.Step(G.NodesToValueGrads(other.params)))
	newNet(t, 0).start(ddp.WithOptimizer(planned))
	for want, solver := range map[string]G.Solver{
		"ownSolver cannot be saved": ownSolver{}, "<nil> cannot be saved": nil, "WithOptimizer": G.NewAdamW(),
		"not one that this machine trains": foreign, "another machine's plan": planned,
	} {
		wantError(t, checkpoint.Save(tempPath(t), runOf(n, update{solver: solver}), nil), want)
	}
}
