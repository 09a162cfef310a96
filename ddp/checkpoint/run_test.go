package checkpoint_test

import (
	"cmp"
	"errors"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// spec describes a network of 3 inputs, a hidden layer and 2 outputs.
type spec struct {
	seed   float64
	width  int    // 5 by default
	last   string // the name of the last bias; "l1.b" by default
	double bool
	noisy  bool // with BatchNorm and dropout
	inPlan bool
	sgd    bool
	// samples is the size of the sampler's data set; 10 by default.
	samples int
}

type run struct {
	checkpoint.Run
	t      *testing.T
	params G.Nodes
	norm   *G.BatchNormOp
	output G.Value
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, mentions ...string) {
	t.Helper()
	for _, word := range mentions {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("got error %v, want one that mentions %q", err, word)
		}
	}
}

func (s spec) start(t *testing.T) *run {
	t.Helper()
	r, g, dtype, width := &run{t: t}, G.NewGraph(), tensor.Float32, cmp.Or(s.width, 5)
	if s.double {
		dtype = tensor.Float64
	}
	param := func(name string, shape ...int) *G.Node {
		phase := s.seed + float64(len(r.params))
		value := zoo.Fill(dtype, func(i int) float64 { return math.Sin(phase + 1.7*float64(i)) }, shape...)
		r.params = append(r.params, G.NodeFromAny(g, value, G.WithName(name)))
		return r.params[len(r.params)-1]
	}
	x := G.NodeFromAny(g, zoo.Fill(dtype, func(i int) float64 { return []float64{1, -2, 3, 0.5, 0, -1}[i] }, 2, 3), G.WithName("x"))
	h := G.Must(G.Tanh(G.Must(G.BroadcastAdd(G.Must(G.Mul(x, param("l0.w", 3, width))), param("l0.b", 1, width), nil, []byte{0}))))
	var err error
	if s.noisy {
		h, _, _, r.norm, err = G.BatchNorm(h, param("norm.gain", 1, width), param("norm.bias", 1, width), 0.1, 0.1)
		ok(t, err)
		h = G.Must(G.Dropout(h, 0.3))
	}
	output := G.Must(G.BroadcastAdd(G.Must(G.Mul(h, param("l1.w", width, 2))), param(cmp.Or(s.last, "l1.b"), 1, 2), nil, []byte{0}))
	G.Read(output, &r.output)

	if r.Optimizer, err = optim.Adam(0.1, optim.WithEpsilon(0.01)); s.sgd {
		r.Optimizer, err = optim.SGD(0.1)
	}
	ok(t, err)
	opts := []ddp.Option{ddp.WithLoss(G.Must(G.Mean(G.Must(G.Square(output))))), ddp.WithSeed(uint64(s.seed))}
	if s.inPlan {
		opts = append(opts, ddp.WithOptimizer(r.Optimizer))
	}
	vm, err := ddp.NewMachine(g, r.params, opts...)
	ok(t, err)
	t.Cleanup(func() { ok(t, vm.Close()) })
	r.Machine = vm
	r.Sampler, err = ddp.NewSampler(cmp.Or(s.samples, 10), vm.Rank(), vm.WorldSize(), uint64(s.seed))
	ok(t, err)
	return r
}

func (r *run) train(steps int) *run {
	r.t.Helper()
	for range steps {
		r.Sampler.Next()
		ok(r.t, r.Machine.RunAll())
		r.Machine.Reset()
		ok(r.t, r.Optimizer.Step(G.NodesToValueGrads(r.params)))
	}
	return r
}

func (r *run) weights() (all []float64) {
	ok(r.t, r.Machine.SyncWeights())
	for _, p := range r.params {
		all = append(all, zoo.Floats(p.Value())...)
	}
	if r.norm != nil {
		mean, variance := r.norm.Stats()
		all = slices.Concat(all, zoo.Floats(mean), zoo.Floats(variance))
	}
	return all
}

func (r *run) save(path string) {
	r.t.Helper()
	ok(r.t, checkpoint.Save(path, r.Run, nil))
}

func (r *run) load(path string) error {
	_, err := checkpoint.Load(path, r.Run)
	return err
}

// wantSameRun makes more steps on both, which shows any difference in hidden state.
func wantSameRun(t *testing.T, got, want *run, tolerance float64) {
	t.Helper()
	wantClose(t, got.train(2).weights(), want.train(2).weights(), tolerance)
	if got.Sampler.Position() != want.Sampler.Position() || got.Optimizer.Steps() != want.Optimizer.Steps() {
		t.Errorf("at %+v after %d steps, want %+v after %d", got.Sampler.Position(), got.Optimizer.Steps(), want.Sampler.Position(), want.Optimizer.Steps())
	}
}

func wantClose(t *testing.T, got, want []float64, tolerance float64) {
	t.Helper()
	if !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) <= tolerance }) {
		t.Errorf("got %v,\nwant %v", got[:min(len(got), 60)], want[:min(len(want), 60)])
	}
}

func filesIn(t *testing.T, dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	if !errors.Is(err, os.ErrNotExist) {
		ok(t, err)
	}
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}
