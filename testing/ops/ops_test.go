package ops

import (
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
)

func newMachine(t testing.TB, params G.Nodes, opts ...ddp.Option) *ddp.Machine {
	t.Helper()
	vm, err := ddp.NewMachine(params[0].Graph(), params, opts...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := vm.Close(); err != nil {
			t.Error(err)
		}
	})
	return vm
}

var quiet = ddp.WithLogger(zerolog.Nop())

// Each case runs in float64 with WithLoss, and in float32 after Gorgonia's Grad.
func TestOps(t *testing.T) {
	for _, c := range allCases() {
		t.Run(c.name, func(t *testing.T) {
			p := c.problem()
			in := p.instance(tensor.Float64)
			in.check(t, newMachine(t, in.params, quiet, ddp.WithLoss(in.loss)))
			if t.Failed() {
				return
			}
			in, opts := p.instance(tensor.Float32), []ddp.Option{quiet}
			if strings.Contains(c.name, "!") {
				opts = append(opts, ddp.WithLoss(in.loss))
			} else if err := in.differentiate(); err != nil {
				t.Fatal(err)
			}
			in.check(t, newMachine(t, in.params, opts...))
		})
	}
}

// A penalty on the first parameter's gradient, weighted by a direction, has as
// its own gradient the change of all gradients along that direction. TestOps
// has shown those to be right, so their finite difference is the reference.
func TestGradientsOfGradients(t *testing.T) {
	mayRefuse := regexp.MustCompile("MaxPool|user op|CTC|256-wide")
	for _, c := range allCases() {
		if strings.Contains(c.name, "!") {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			random := rand.New(rand.NewPCG(3, 4))
			// Tanh gives the linear ops a second derivative to carry.
			p := problem{twin: c.twin.then(tanh), args: c.arguments(random)}
			p.weights = draw(random, []int{len(p.want(p.args...).data)}, false)
			direction, at := draw(random, c.shapes[0], false), p.args[0]

			const h = 1e-6
			var sides [2]*instance
			for i, shift := range []float64{h, -h} {
				p.args[0] = zip(at, direction, func(x, d float64) float64 { return x + shift*d })
				sides[i] = p.instance(tensor.Float64)
				run(t, newMachine(t, sides[i].params, quiet, ddp.WithLoss(sides[i].loss)))
			}
			p.args[0] = at
			in := p.instance(tensor.Float64)
			noError(t, in.differentiate())
			slope := in.params[0].Deriv()
			if size(slope.Shape()) != len(direction.data) {
				t.Skipf("Gorgonia gives the gradient the shape %v", slope.Shape())
			}
			penalty := dot(slope, direction.reshaped(slope.Shape()...).leaf(slope.Graph(), tensor.Float64, "direction"))
			vm, err := ddp.NewMachine(slope.Graph(), in.params, quiet, ddp.WithLoss(penalty))
			if err != nil && mayRefuse.MatchString(c.name) {
				return
			}
			noError(t, err)
			defer vm.Close()
			run(t, vm)
			for i, param := range in.params {
				want, below := gradOf(t, sides[0].params[i]), gradOf(t, sides[1].params[i])
				for j := range want {
					want[j] = (want[j] - below[j]) / (2 * h)
				}
				wantClose(t, "the penalty's gradient of "+param.Name(), gradOf(t, param), want, 1e-6)
			}
		})
	}
}
