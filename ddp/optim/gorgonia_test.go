package optim_test

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

func gorgoniaSolvers() []G.Solver {
	rate, l1, l2, batch, clip := G.WithLearnRate(0.01), G.WithL1Reg(0.02), G.WithL2Reg(0.03), G.WithBatchSize(3), G.WithClip(0.05)
	return []G.Solver{
		G.NewVanillaSolver(rate), G.NewVanillaSolver(rate, l1, l2, batch, clip),
		G.NewMomentum(rate), G.NewMomentum(rate, G.WithMomentum(0.5), batch, clip),
		G.NewAdamSolver(), G.NewAdamSolver(rate, G.WithBeta1(0.7), G.WithBeta2(0.9), G.WithEps(1e-3), l1, l2, batch, clip),
		G.NewRMSPropSolver(), G.NewRMSPropSolver(rate, G.WithRho(0.9), G.WithEps(1e-3), l2, clip),
	}
}

// The loop is the same with and without the plan: it calls Step, and changes settings on the way.
func TestGorgoniasSolversKeepTheirNumbersInThePlan(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		for i, own := range gorgoniaSolvers() {
			train := func(solver G.Solver, opts ...ddp.Option) *net {
				n := newNet(t)
				if i/2%2 == 1 { // Momentum forgets a scalar's velocity, and RMSProp does not clip its gradient
					n.params, opts = n.params[:3], append(opts, ddp.WithFrozen(n.gain))
				}
				n.start(opts...)
				for step := range 7 {
					n.run(step)
					n.step(solver, n.params...)
					if step == 3 {
						G.WithLearnRate(0.002)(solver)
						G.WithBatchSize(2)(solver)
					}
				}
				return n
			}
			want := train(own)
			for _, sharding := range shardings {
				solver := gorgoniaSolvers()[i]
				train(solver, ddp.WithOptimizer(solver), ddp.WithSharding(sharding)).wantWeightsOf(want, fmt.Sprintf("%T (%d), %v", solver, i, sharding), 1e-12)
			}
		}
	})
}

func TestGorgoniasFaultsStayOutOfThePlan(t *testing.T) {
	rate := G.WithLearnRate(0.01)
	for _, c := range []struct {
		theirs G.Solver
		ours   *optim.Optimizer
	}{
		{G.NewAdamW(rate, G.WithRho(0.2), G.WithEps(1e-3)), must(optim.AdamW(0.01, optim.WithWeightDecay(0.2), optim.WithEpsilon(1e-3)))},
		{G.NewMomentum(rate, G.WithL2Reg(0.2)), must(optim.SGD(0.01, optim.WithMomentum(0.9), optim.WithWeightDecay(0.2)))},
	} {
		got, want := newNet(t).start(ddp.WithOptimizer(c.theirs)), newNet(t).start(ddp.WithOptimizer(c.ours))
		for step := range 5 {
			got.run(step)
			got.step(c.theirs, got.params[:3]...) // AdamW's Step panics on a scalar
			want.run(step)
		}
		got.wantWeightsOf(want, fmt.Sprintf("%T", c.theirs), 1e-12)
	}
}

func TestPlannedSolversStepChangesNoWeight(t *testing.T) {
	for _, solver := range gorgoniaSolvers() {
		n := newNet(t).start(ddp.WithOptimizer(solver))
		n.run(0)
		gradient, err := n.first.Grad()
		if ok(t, err); slices.Max(zoo.Floats(gradient)) == 0 {
			t.Errorf("%T: the gradient does not show", solver)
		}
		// A tensor that the machine has not seen has the standard engine.
		ok(t, G.Let(n.second, wave(7, 40, 20)))
		var before [][]float64
		for _, param := range n.params {
			before = append(before, zoo.Floats(param.Value()))
		}
		n.step(solver, n.params...)
		for i, param := range n.params {
			wantValues(t, fmt.Sprintf("%T: %s", solver, param.Name()), param.Value(), before[i], 0)
		}
	}
}

func TestPlannedSolversStepCopiesNoTensor(t *testing.T) {
	g, solver := G.NewGraph(), G.NewAdamSolver(G.WithL2Reg(0.1))
	w := G.NodeFromAny(g, tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(1000, 1000)), G.WithName("w"))
	vm, err := ddp.NewMachine(g, G.Nodes{w}, ddp.WithLoss(G.Must(G.Sum(G.Must(G.Square(w))))), ddp.WithOptimizer(solver))
	ok(t, err)
	defer vm.Close()
	var before, after runtime.MemStats
	for range 2 {
		ok(t, vm.RunAll())
		runtime.ReadMemStats(&before)
		ok(t, solver.Step([]G.ValueGrad{w}))
		runtime.ReadMemStats(&after)
	}
	if bytes := after.TotalAlloc - before.TotalAlloc; bytes > 1<<20 {
		t.Errorf("Step allocates %d bytes", bytes)
	}
}

func TestClosedMachineGivesTheSolverBack(t *testing.T) {
	solver := G.NewVanillaSolver(G.WithLearnRate(0.01), G.WithBatchSize(2))
	got, want := newNet(t).start(ddp.WithOptimizer(solver)), newNet(t).start()
	got.run(0)
	ok(t, got.vm.Close())
	got.start().run(1)
	got.step(solver, got.params...)
	for step := range 2 {
		want.run(step)
		want.step(must(optim.SGD(0.005)), want.params...)
	}
	got.wantWeightsOf(want, "after the plan", 1e-14)
}

type ownSolver struct{}

func (ownSolver) Step([]G.ValueGrad) error { return nil }

func TestSolversThatThePlanRefuses(t *testing.T) {
	planned, stepped, spent := G.NewAdamSolver(), G.NewMomentum(), G.NewAdamSolver()
	n, outside, closed := newNet(t).start(ddp.WithOptimizer(planned)), newNet(t).start(), newNet(t).start(ddp.WithOptimizer(spent))
	outside.run(0)
	outside.step(stepped, outside.params...)
	closed.run(0)
	ok(t, closed.vm.Close())
	plan := func(solver G.Solver) error { return newNet(t).tryStart(ddp.WithOptimizer(solver)) }
	G.WithLearnRate(math.NaN())(planned)
	wantErrors(t, map[string]error{
		"drops the rate":        plan(G.NewAdaGradSolver()),
		"all gradients at once": plan(G.NewBarzilaiBorweinSolver()),
		"ownSolver cannot":      plan(ownSolver{}),
		"another machine":       plan(planned),
		"already made steps":    plan(stepped),
		"carry its state over":  plan(spent),
		"epsilon 0":             plan(G.NewAdamSolver(G.WithEps(0))),
		"decay rates 1 and":     plan(G.NewAdamSolver(G.WithBeta1(1))),
		"is not finite":         n.vm.RunAll(),
	})
}

func TestPlannedSolverRefusesAnotherMachinesParameters(t *testing.T) {
	for _, solver := range gorgoniaSolvers() {
		newNet(t).start(ddp.WithOptimizer(solver))
		other := newNet(t).start()
		other.run(0)
		wantErrors(t, map[string]error{`does not train "first"`: solver.Step(G.NodesToValueGrads(other.params))})
	}
	still := G.WithLearnRate(0)
	for _, solver := range []G.Solver{G.NewVanillaSolver(still), G.NewMomentum(still, G.WithMomentum(0)), G.NewAdamSolver(still, G.WithBeta1(0)), G.NewRMSPropSolver(still)} {
		n := newNet(t).start()
		n.run(0)
		n.step(solver, n.params...)
	}
}
