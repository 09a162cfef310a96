package ddp_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, mention string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), mention) {
		t.Errorf("got the error %v, want one that mentions %q", err, mention)
	}
}

// sized returns sizes that 2, 3 and 4 ranks all divide.
func sized(dataSeed int) zoo.Config {
	return zoo.Config{Dtype: tensor.Float64, Seed: 1, DataSeed: int64(dataSeed), Batch: 12, In: 5, Width: 24, Depth: 2, Out: 7, Seq: 2, Heads: 12}
}

// withSuffix returns the parameters whose names end in one of the suffixes.
func withSuffix(m *zoo.Model, suffixes ...string) G.Nodes {
	return slices.DeleteFunc(slices.Clone(m.Params), func(p *G.Node) bool {
		return !slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(p.Name(), suffix) })
	})
}

func momentum(t *testing.T) *optim.Optimizer {
	t.Helper()
	optimizer, err := optim.SGD(0.02, optim.WithMomentum(0.8))
	ok(t, err)
	return optimizer
}

func machine(t *testing.T, m *zoo.Model, opts ...ddp.Option) *ddp.Machine {
	t.Helper()
	vm, err := ddp.NewMachine(m.Graph, m.Params, append(opts, ddp.WithLoss(m.Loss))...)
	ok(t, err)
	t.Cleanup(func() { ok(t, vm.Close()) })
	return vm
}

func train(t *testing.T, vm *ddp.Machine, steps int) {
	t.Helper()
	for range steps {
		ok(t, vm.RunAll())
	}
	ok(t, vm.SyncWeights())
}

func wantClose(t *testing.T, got, want G.Nodes, tolerance float64) {
	t.Helper()
	for i := range want {
		near := func(a, b float64) bool { return math.Abs(a-b) <= tolerance }
		if !slices.EqualFunc(zoo.Floats(got[i].Value()), zoo.Floats(want[i].Value()), near) {
			t.Errorf("%s is %.12v, want %.12v", want[i].Name(), zoo.Floats(got[i].Value())[0], zoo.Floats(want[i].Value())[0])
		}
	}
}
