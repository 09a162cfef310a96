package optim_test

import (
	"encoding/json"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// pair is a parameter that belongs to no graph.
type pair struct{ value, grad G.Value }

func (p pair) Value() G.Value         { return p.value }
func (p pair) Grad() (G.Value, error) { return p.grad, nil }

func must(o *optim.Optimizer, err error) *optim.Optimizer {
	if err != nil {
		panic(err)
	}
	return o
}

func dense(dtype tensor.Dtype, values []float64, shape ...int) *tensor.Dense {
	return zoo.Fill(dtype, func(i int) float64 { return values[i] }, shape...)
}

func ones(n int) pair {
	values := slices.Repeat([]float64{1}, n)
	return pair{dense(tensor.Float64, values, n), dense(tensor.Float64, values, n)}
}

func step(t *testing.T, o *optim.Optimizer, params ...G.ValueGrad) {
	t.Helper()
	if err := o.Step(params); err != nil {
		t.Fatal(err)
	}
}

func wantValues(t *testing.T, what string, value G.Value, want []float64, tolerance float64) {
	t.Helper()
	got := zoo.Floats(value)
	if !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) <= tolerance*max(1, math.Abs(b)) }) {
		t.Errorf("%s is\n%v, want\n%v", what, got, want)
	}
}

func TestMatchesPyTorch(t *testing.T) {
	var torch struct {
		Start   []float64
		Grads   [][]float64
		Weights map[string][]float64
	}
	text, err := os.ReadFile("testdata/pytorch.json")
	if err == nil {
		err = json.Unmarshal(text, &torch)
	}
	if err != nil {
		t.Fatal(err)
	}
	const rate = 0.05
	decay := optim.WithWeightDecay
	for dtype, tolerance := range map[tensor.Dtype]float64{tensor.Float64: 1e-13, tensor.Float32: 2e-6} {
		for name, o := range map[string]*optim.Optimizer{
			"sgd":           must(optim.SGD(rate)),
			"sgd decay":     must(optim.SGD(rate, decay(0.1))),
			"momentum":      must(optim.SGD(rate, optim.WithMomentum(0.9), decay(0.01))),
			"nesterov":      must(optim.SGD(rate, optim.WithNesterov(), optim.WithMomentum(0.8), decay(0.01))),
			"adam":          must(optim.Adam(rate)),
			"adam tuned":    must(optim.Adam(rate, optim.WithBetas(0.7, 0.95), optim.WithEpsilon(1e-3), decay(0.1))),
			"adamw":         must(optim.AdamW(rate)),
			"adamw cosine":  must(optim.AdamW(rate, decay(0.3), optim.WithCosineSchedule(4, 11, 0.1))),
			"adam set rate": must(optim.Adam(rate)),
		} {
			what, n := name+" in "+dtype.String(), len(torch.Start)
			vector, scalar := dense(dtype, torch.Start, n), zoo.Constant(dtype, torch.Start[20]).Value()
			for i, g := range torch.Grads {
				if name == "adam set rate" && i == 6 {
					if err := o.SetLearningRate(0.002); err != nil {
						t.Fatal(err)
					}
				}
				vectorGrad, scalarGrad := dense(dtype, g, n), zoo.Constant(dtype, g[20]).Value()
				step(t, o, pair{vector, vectorGrad}, pair{scalar, scalarGrad})
				wantValues(t, what+": the used gradient", vectorGrad, make([]float64, n), 0)
				wantValues(t, what+": the used scalar gradient", scalarGrad, []float64{0}, 0)
			}
			wantValues(t, what, vector, torch.Weights[name], tolerance)
			wantValues(t, what+": the scalar", scalar, zoo.Floats(vector)[20:21], 0)
		}
	}
}

func TestScheduleEndsAtItsFinalRate(t *testing.T) {
	o, p := must(optim.SGD(2, optim.WithCosineSchedule(2, 4, 0.25))), ones(1)
	for i, want := range []float64{1, 2, 2, 1.25, 0.5, 0.5, 0.5} {
		if got := o.LearningRate(); math.Abs(got-want) > 1e-15 || o.Steps() != int64(i) {
			t.Errorf("after %d steps the rate is %v; want %v after %d", o.Steps(), got, want, i)
		}
		step(t, o, p)
	}
}

// Without BindDualValues, the tape gives a and b one gradient between them.
func TestWorksWithGorgoniasMachines(t *testing.T) {
	for _, machine := range []string{"tape", "tape without dual values", "lisp"} {
		g := G.NewGraph()
		a := G.NodeFromAny(g, dense(tensor.Float64, []float64{1, 2}, 2), G.WithName("a"))
		b := G.NodeFromAny(g, dense(tensor.Float64, []float64{3, 5}, 2), G.WithName("b"))
		s := G.NodeFromAny(g, 2.0, G.WithName("s"))
		cost := G.Must(G.Add(G.Must(G.Sum(G.Must(G.Square(G.Must(G.Add(a, b)))))), G.Must(G.Square(s))))
		var vm G.VM
		if machine == "lisp" {
			vm = G.NewLispMachine(g)
		} else if _, err := G.Grad(cost, a, b, s); err != nil {
			t.Fatal(err)
		} else if machine == "tape" {
			vm = G.NewTapeMachine(g, G.BindDualValues(a, b, s))
		} else {
			vm = G.NewTapeMachine(g)
		}
		if err := vm.RunAll(); err != nil {
			t.Fatal(err)
		}
		step(t, must(optim.SGD(0.5)), a, b, s)
		wantValues(t, machine+": a", a.Value(), []float64{-3, -5}, 0)
		wantValues(t, machine+": b", b.Value(), []float64{-1, -2}, 0)
		wantValues(t, machine+": s", s.Value(), []float64{0}, 0)
		vm.Close()
	}
}

func TestSharedGradientServesBothParameters(t *testing.T) {
	a, b := ones(3), ones(3)
	b.grad = a.grad
	step(t, must(optim.SGD(1)), a, b)
	for _, v := range []G.Value{a.value, b.value, a.grad} {
		wantValues(t, "a value", v, make([]float64, 3), 0)
	}
}

func TestUpdatesStridedViewsInPlace(t *testing.T) {
	whole := dense(tensor.Float32, []float64{1, 2, 3, 4, 5, 6}, 2, 3)
	columns, err := whole.Slice(nil, G.S(1, 3))
	if err != nil {
		t.Fatal(err)
	}
	grad := dense(tensor.Float32, []float64{10, 30, 20, 40}, 2, 2)
	if err := grad.T(); err != nil {
		t.Fatal(err)
	}
	step(t, must(optim.SGD(1)), pair{columns, grad})
	wantValues(t, "the viewed tensor", whole, []float64{1, -8, -17, 4, -25, -34}, 0)
	wantValues(t, "the gradient", grad, make([]float64, 4), 0)
}

func TestStepAllocatesNothing(t *testing.T) {
	g := G.NewGraph()
	params := G.NodesToValueGrads(G.Nodes{
		G.NewVector(g, tensor.Float64, G.WithShape(100), G.WithValue(ones(100).value), G.WithGrad(ones(100).grad)),
		G.NewScalar(g, tensor.Float32, G.WithName("s"), G.WithValue(float32(1)), G.WithGrad(float32(1))),
	})
	o := must(optim.AdamW(0.1, optim.WithCosineSchedule(2, 50, 0)))
	allocations := testing.AllocsPerRun(20, func() {
		if o.SetLearningRate(0.2) != nil || o.Step(params) != nil {
			t.Error("the step failed")
		}
	})
	if allocations != 0 {
		t.Errorf("a step allocates %v times", allocations)
	}
}

func wantErrors(t *testing.T, cases map[string]error) {
	t.Helper()
	for want, err := range cases {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want one with %q", err, want)
		}
	}
}

func TestRefusesBadSettings(t *testing.T) {
	failure := func(_ *optim.Optimizer, err error) error { return err }
	wantErrors(t, map[string]error{
		"learning rate -1":             failure(optim.SGD(-1)),
		"learning rate NaN":            failure(optim.Adam(math.NaN())),
		"learning rate +Inf":           must(optim.SGD(1)).SetLearningRate(math.Inf(1)),
		"weight decay -1":              failure(optim.AdamW(1, optim.WithWeightDecay(-1))),
		"momentum 1":                   failure(optim.SGD(1, optim.WithMomentum(1))),
		"WithNesterov needs":           failure(optim.SGD(1, optim.WithNesterov())),
		"WithMomentum is only for SGD": failure(optim.Adam(1, optim.WithMomentum(0.9))),
		"WithBetas is only for Adam":   failure(optim.SGD(1, optim.WithBetas(0.9, 0.9))),
		"beta2 1":                      failure(optim.Adam(1, optim.WithBetas(0.9, 1))),
		"epsilon 0":                    failure(optim.Adam(1, optim.WithEpsilon(0))),
		"warm-up of 5":                 failure(optim.SGD(1, optim.WithCosineSchedule(5, 4, 0))),
		"schedule of 0":                failure(optim.SGD(1, optim.WithCosineSchedule(0, 0, 0))),
		"final fraction 2":             failure(optim.SGD(1, optim.WithCosineSchedule(0, 4, 2))),
		"make the Optimizer with":      new(optim.Optimizer).Step([]G.ValueGrad{ones(1)}),
	})
}

func TestRefusedStepChangesNothing(t *testing.T) {
	o, first := must(optim.Adam(1)), ones(2)
	step(t, o, ones(2), ones(3))
	with := func(second G.ValueGrad) error { return o.Step([]G.ValueGrad{first, second}) }
	g := G.NewGraph()
	integers := tensor.New(tensor.WithBacking([]int{1, 2, 3}))
	wantErrors(t, map[string]error{
		"empty":                      o.Step(nil),
		"the first had 2":            o.Step([]G.ValueGrad{first}),
		"parameter 1 is nil":         with((*G.Node)(nil)),
		"listed twice":               with(first),
		"f64[4] and was":             with(ones(4)),
		"but its gradient is":        with(pair{ones(3).value, ones(4).grad}),
		"holds int":                  with(pair{integers, integers}),
		`"w"): it has no gradient`:   with(G.NodeFromAny(g, ones(3).value, G.WithName("w"))),
		`"u"): its value is not set`: with(G.NewVector(g, tensor.Float64, G.WithShape(3), G.WithName("u"))),
	})
	wantValues(t, "the first weight", first.value, []float64{1, 1}, 0)
	wantValues(t, "its gradient", first.grad, []float64{1, 1}, 0)
	if o.Steps() != 1 {
		t.Errorf("refused steps were counted: %d", o.Steps())
	}
}
