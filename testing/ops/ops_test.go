package ops

import (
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
