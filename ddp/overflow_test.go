package ddp_test

import (
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// pulled has the loss Σ x×w + Σ y∘own, so x and y set the two gradients.
type pulled struct {
	zoo.Model
	x, y, w, own *G.Node
}

func newPulled() *pulled {
	p := &pulled{}
	p.Graph = G.NewGraph()
	matrix := func(name string, rows, columns int) *G.Node {
		value := zoo.Fill(tensor.Float32, func(i int) float64 { return math.Sin(float64(i)) }, rows, columns)
		return G.NodeFromAny(p.Graph, value, G.WithName(name))
	}
	p.x, p.w, p.y, p.own = matrix("x", 2, 16), matrix("w", 16, 16), matrix("y", 16, 16), matrix("own", 16, 16)
	p.Params = G.Nodes{p.w, p.own}
	p.Loss = G.Must(G.Add(G.Must(G.Sum(G.Must(G.Mul(p.x, p.w)))), G.Must(G.Sum(G.Must(G.HadamardProd(p.y, p.own))))))
	return p
}

// feed gives ordinary inputs that depend on a number.
func (p *pulled) feed(number int) {
	for _, input := range []*G.Node{p.x, p.y} {
		for i := range input.Value().Data().([]float32) {
			input.Value().Data().([]float32)[i] = float32(math.Cos(float64(i*i + 31*number)))
		}
	}
}

func adam(t *testing.T) *optim.Optimizer {
	t.Helper()
	optimizer, err := optim.Adam(0.01)
	ok(t, err)
	return optimizer
}

// A step whose gradients are finite on each rank, but would not stay so, must
// fail on all ranks, and leave training as if it had never been tried.
func TestABadStepLeavesNoTrace(t *testing.T) {
	type options = []ddp.Option
	nan := float32(math.NaN())
	inW := func(p *pulled) *G.Node { return p.x }
	inOwn := func(p *pulled) *G.Node { return p.y }
	with := func(opts ...ddp.Option) func(*pulled) options { return func(*pulled) options { return opts } }
	divided := func(opts ...ddp.Option) func(*pulled) options {
		return func(p *pulled) options { return append(opts, ddp.WithTensorParallel(2, G.Nodes{p.w}, nil)) }
	}
	ignoring := func(opts ...ddp.Option) func(*pulled) options {
		return func(p *pulled) options { return append(opts, ddp.WithIgnored(p.own)) }
	}
	clip, powerSGD := ddp.WithClipNorm(1), ddp.WithPowerSGD(1, 1)
	cases := []struct {
		name    string
		value   float32
		input   func(*pulled) *G.Node
		options func(*pulled) options
		solver  func(*testing.T) *optim.Optimizer
		outside bool
		blamed  string
	}{
		{"the sum", 3e38, inW, with(), momentum, false, "w"},
		{"the sum, among its opposites", -3e38, inOwn, with(), momentum, true, "own"},
		{"the sum, outside", 3e38, inW, with(), momentum, true, "w"},
		{"the sum, sharded", 3e38, inW, with(ddp.WithSharding(ddp.ShardOptimizer)), momentum, false, "w"},
		{"the sum, all sharded", 3e38, inW, with(ddp.WithSharding(ddp.ShardParams)), momentum, false, "w"},
		{"the sum, in bf16", 3e38, inW, with(ddp.WithCompression(ddp.BFloat16)), momentum, true, "w"},
		{"the sum, divided", 3e38, inOwn, divided(), momentum, false, "own"},
		{"Adam's square", 1e25, inW, with(), adam, false, "w"},
		{"the norm", 1e20, inW, with(clip), momentum, false, ""},
		{"the norm, outside", 1e20, inW, with(clip), momentum, true, ""},
		{"the norm, sharded", 1e20, inW, with(clip, ddp.WithSharding(ddp.ShardParams)), adam, false, ""},
		{"the norm, divided", 1e20, inW, divided(clip), momentum, false, ""},
		{"an ignored NaN", nan, inOwn, ignoring(), momentum, false, "own"},
		{"an ignored NaN, outside", nan, inOwn, ignoring(clip), momentum, true, "own"},
		{"a NaN under PowerSGD", nan, inW, with(powerSGD), momentum, false, "w"},
		{"a NaN under PowerSGD, outside", nan, inOwn, ignoring(powerSGD), momentum, true, "own"},
		{"PowerSGD's squares", 1e20, inW, with(powerSGD, clip), momentum, false, "w"},
	}
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				var models [2]*pulled
				for disturbed := range models {
					p, solver := newPulled(), c.solver(t)
					opts := append(c.options(p), quickLink)
					if !c.outside {
						opts = append(opts, ddp.WithOptimizer(solver))
					}
					vm, replica := machine(t, &p.Model, opts...), group.Rank()
					if strings.Contains(c.name, "divided") {
						replica = 0
					}
					for step := range 6 {
						if disturbed == 1 && step == 3 {
							c.input(p).Value().Data().([]float32)[0] = c.value
							if c.value < 0 { // the check's own sum must not cancel them
								for i := range 255 {
									c.input(p).Value().Data().([]float32)[i+1] = c.value * float32(2*(i/64%2)-1)
								}
							}
							failure, isNonFinite := errors.AsType[*ddp.NonFiniteError](vm.RunAll())
							if !isNonFinite || failure.Param != c.blamed {
								t.Fatalf("got the error %v, want a NonFiniteError for %q", failure, c.blamed)
							}
						}
						p.feed(2*step + replica)
						ok(t, vm.RunAll())
						ok(t, solver.Step(G.NodesToValueGrads(p.Params)))
					}
					ok(t, vm.SyncWeights())
					models[disturbed] = p
				}
				wantClose(t, models[1].Params, models[0].Params, 0)
			})
		}
	})
}

func TestHugeGradientsThatFitAreNoAlarm(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, _ *allreduce.Group) {
		p := newPulled()
		p.y.Value().Data().([]float32)[0] = 1e37
		ok(t, machine(t, &p.Model, quickLink).RunAll())
		grad, err := p.own.Grad()
		ok(t, err)
		if grad.Data().([]float32)[0] != 1e37 {
			t.Errorf("the mean is %v", grad.Data().([]float32)[0])
		}
		// What never travels need not fit the wire's type.
		p = newPulled()
		p.y.Value().Data().([]float32)[0] = 1e10
		ok(t, machine(t, &p.Model, quickLink, ddp.WithIgnored(p.own), ddp.WithCompression(ddp.Float16)).RunAll())
	})
}

// An ignored parameter learns from its own rank's data alone: at the same rate
// whatever the others' weights, and not at all while its rank has joined.
func TestIgnoredParametersAreAloneUnderUnevenData(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		for _, outside := range []bool{false, true} {
			var own [2][]float64
			for uneven := range own {
				p, solver := newPulled(), momentum(t)
				opts := []ddp.Option{ddp.WithIgnored(p.own), ddp.WithUnevenData(), quickLink}
				if !outside {
					opts = append(opts, ddp.WithOptimizer(solver))
				}
				vm := machine(t, &p.Model, opts...)
				step := func() error { return solver.Step(G.NodesToValueGrads(p.Params)) }
				steps := 2 + 3*group.Rank()
				if uneven == 1 {
					ok(t, vm.SetWeight(float64(1+6*group.Rank())))
				}
				for i := range max(steps, 5*(1-uneven)) {
					p.feed(2*i + group.Rank())
					if i%2 == 1 {
						ok(t, vm.Accumulate())
					}
					ok(t, vm.RunAll())
					ok(t, step())
					if i == steps-1 {
						own[uneven] = zoo.Floats(p.own.Value())
					}
				}
				ok(t, vm.Join(step))
				if uneven == 1 {
					own[uneven] = zoo.Floats(p.own.Value())
				}
			}
			if !slices.EqualFunc(own[0], own[1], func(a, b float64) bool { return math.Abs(a-b) < 1e-5 }) {
				t.Errorf("outside %t: the weights begin with %v, want %v", outside, own[1][:3], own[0][:3])
			}
		}
	})
}
