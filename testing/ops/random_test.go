package ops

import (
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

const draws = 20000

func filled(g *G.ExprGraph, name string, value float64) *G.Node {
	return vector(g, name, slices.Repeat([]float64{value}, draws)...)
}

// wantMoments allows five standard errors on the mean, and 10% on the variance.
func wantMoments(t *testing.T, what string, xs []float64, wantMean, wantVariance float64) {
	t.Helper()
	centred := array{[]int{len(xs)}, xs}.mapped(func(x float64) float64 { return x - wantMean })
	variance := mean(zip(centred, centred, times).data)
	if math.Abs(mean(xs)-wantMean) > 5*math.Sqrt(wantVariance/draws) || math.Abs(variance/wantVariance-1) > 0.1 {
		t.Errorf("%s has mean %v and variance %v, want %v and %v", what, mean(xs), variance, wantMean, wantVariance)
	}
}

func TestDropout(t *testing.T) {
	for _, p := range []float64{0.1, 0.3, 0.5, 0.8} {
		g := G.NewGraph()
		w := filled(g, "w", 2)
		dropped := must(G.Dropout(w, p))
		ofDropped := read(dropped)
		grad(t, dot(dropped, filled(g, "x", 3)), w)
		vm := newMachine(t, G.Nodes{w})

		var earlier []float64
		for range 2 {
			run(t, vm)
			got := zoo.Floats(*ofDropped)
			mask := array{[]int{draws}, got}.mapped(func(x float64) float64 { return truth(x != 0) / (1 - p) })
			wantMoments(t, "the scaled mask", mask.data, 1, p/(1-p))
			wantValue(t, "the result", *ofDropped, zip(mask, array{data: []float64{2}}, times).data...)
			takeGrad(t, w, zip(mask, array{data: []float64{3}}, times).data...)
			if slices.Equal(got, earlier) {
				t.Errorf("p=%v: two runs drew one mask", p)
			}
			earlier = got
		}
		noError(t, vm.Evaluate())
		wantValue(t, "the result in evaluation", *ofDropped, zoo.Floats(w.Value())...)
	}
}

func TestDropoutOfEverything(t *testing.T) {
	w := vector(G.NewGraph(), "w", 1, 2)
	cost := must(G.Sum(must(G.Dropout(w, 1))))
	run(t, newMachine(t, G.Nodes{w}, ddp.WithLoss(cost), ddp.Keep(cost)))
	wantValue(t, "the cost", cost.Value(), 0)
	takeGrad(t, w, 0, 0)
}

func TestTwoDropoutsAreIndependent(t *testing.T) {
	g := G.NewGraph()
	a, b := filled(g, "a", 1), filled(g, "b", 1)
	grad(t, dot(must(G.Dropout(a, 0.5)), must(G.Dropout(b, 0.5))), a, b)
	run(t, newMachine(t, G.Nodes{a, b}))
	wantMoments(t, "the product of the masks", gradOf(t, a), 1, 3)
}

func TestRandomNodes(t *testing.T) {
	for name, c := range map[string]struct {
		node           func(g *G.ExprGraph, dt tensor.Dtype, a, b float64, shape ...int) *G.Node
		a, b           float64
		mean, variance float64
	}{
		"uniform":  {G.UniformRandomNode, -1, 5, 2, 3},
		"gaussian": {G.GaussianRandomNode, 3, 2, 3, 4},
		"binomial": {G.BinomialRandomNode, 10, 0.3, 3, 2.1},
	} {
		twoRuns := func(seed uint64) (runs [2][]float64) {
			g := G.NewGraph()
			w, noise := filled(g, "w", 1), c.node(g, tensor.Float64, c.a, c.b, draws)
			ofNoise := read(noise)
			grad(t, dot(w, noise), w)
			vm := newMachine(t, G.Nodes{w}, ddp.WithSeed(seed))
			for i := range runs {
				run(t, vm)
				runs[i] = zoo.Floats(*ofNoise)
				wantMoments(t, name, runs[i], c.mean, c.variance)
				takeGrad(t, w, runs[i]...) // the backward pass sees the forward's draw
			}
			return runs
		}
		first, again, other := twoRuns(1), twoRuns(1), twoRuns(2)
		if slices.Equal(first[0], first[1]) || slices.Equal(first[0], other[0]) || slices.Equal(first[1], other[0]) {
			t.Errorf("%s: another run or seed drew the same numbers", name)
		}
		if !slices.Equal(first[0], again[0]) || !slices.Equal(first[1], again[1]) {
			t.Errorf("%s: one seed drew different numbers", name)
		}
	}
}

func TestScalarRandomNode(t *testing.T) {
	g := G.NewGraph()
	w := G.NodeFromAny(g, 1.0, G.WithName("w"))
	run(t, newMachine(t, G.Nodes{w}, ddp.WithLoss(must(G.Mul(w, G.UniformRandomNode(g, tensor.Float64, 5, 6))))))
	if drawn := gradOf(t, w)[0]; drawn < 5 || drawn >= 6 {
		t.Errorf("drew %v from [5, 6)", drawn)
	}
}
