package ops

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

func vector(g *G.ExprGraph, name string, values ...float64) *G.Node {
	return array{[]int{len(values)}, values}.leaf(g, tensor.Float64, name)
}

func sumOf(op func(*G.Node) (*G.Node, error), x *G.Node) *G.Node { return must(G.Sum(must(op(x)))) }

func dot(a, b *G.Node) *G.Node { return must(G.Sum(must(G.HadamardProd(a, b)))) }

func grad(t testing.TB, cost *G.Node, params ...*G.Node) G.Nodes {
	t.Helper()
	grads, err := G.Grad(cost, params...)
	if err != nil {
		t.Fatal(err)
	}
	return grads
}

func read(n *G.Node) *G.Value {
	into := new(G.Value)
	G.Read(n, into)
	return into
}

func noError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantValue(t testing.TB, what string, got G.Value, want ...float64) {
	t.Helper()
	if got == nil {
		t.Fatalf("%s is not set", what)
	}
	wantClose(t, what, zoo.Floats(got), want, 1e-12)
}

// takeGrad checks a gradient and then zeroes it, as a solver does.
func takeGrad(t testing.TB, param *G.Node, want ...float64) {
	t.Helper()
	wantClose(t, "the gradient of "+param.Name(), gradOf(t, param), want, 1e-12)
	noError(t, G.NewVanillaSolver(G.WithLearnRate(0)).Step([]G.ValueGrad{param}))
}

func TestReadOfGradientNodes(t *testing.T) {
	w := vector(G.NewGraph(), "w", 1, 4)
	root := must(G.InverseSqrt(w)) // whose gradient Gorgonia's own nodes get wrong
	grads := grad(t, sumOf(G.Square, root), w)
	ofWeight, ofRoot, squaredNorm := read(grads[0]), read(root.Deriv()), read(sumOf(G.Square, grads[0]))
	vm := newMachine(t, G.Nodes{w})
	for range 2 {
		run(t, vm)
		wantValue(t, "this run's gradient", *ofWeight, -1, -1.0/16)
		wantValue(t, "an inner gradient", *ofRoot, 2, 1)
		wantValue(t, "a value computed from the gradient", *squaredNorm, 1+1.0/256)
	}
	takeGrad(t, w, -2, -1.0/8)
}

func TestLossThatHoldsAGradient(t *testing.T) {
	g := G.NewGraph()
	w, x := vector(g, "w", 1, 2), vector(g, "x", 3, 5)
	slope := grad(t, dot(must(G.Square(x)), w), x)[0] // 2wx
	run(t, newMachine(t, G.Nodes{w}, ddp.WithLoss(sumOf(G.Square, slope))))
	takeGrad(t, w, 8*1*9, 8*2*25)
}

func TestReadOfValuesOutsideTheLoss(t *testing.T) {
	g := G.NewGraph()
	w, x := vector(g, "w", 1, 2), vector(g, "x", 3, 1)
	cost := dot(w, x)
	ofCost, ofWeight, ofInput, ofMetric := read(cost), read(w), read(x), read(must(G.Max(must(G.Sub(x, w)))))
	ofMask, ofDiagonal := read(must(G.Gt(x, w, false))), read(must(G.DiagFlat(x)))
	grad(t, cost, w)
	run(t, newMachine(t, G.Nodes{w}))
	noError(t, G.NewVanillaSolver(G.WithLearnRate(1)).Step([]G.ValueGrad{w}))
	if _, isScalar := (*ofCost).Data().(float64); !isScalar {
		t.Errorf("the cost's data is a %T, want a float64", (*ofCost).Data())
	}
	wantValue(t, "the cost", *ofCost, 5)
	wantValue(t, "the weight as it was read", *ofWeight, 1, 2)
	wantValue(t, "the input", *ofInput, 3, 1)
	wantValue(t, "the metric", *ofMetric, 2)
	wantValue(t, "the diagonal matrix", *ofDiagonal, 3, 0, 0, 1)
	if mask, _ := (*ofMask).Data().([]bool); !slices.Equal(mask, []bool{true, false}) {
		t.Errorf("the mask is %v, want [true false]", *ofMask)
	}
}

func TestBackpropagateSeeds(t *testing.T) {
	g := G.NewGraph()
	w, seed := vector(g, "w", 1, 2), vector(g, "seed", 10, 100)
	outputs := G.Nodes{must(G.Square(w)), sumOf(G.Cube, w)}
	_, err := G.Backpropagate(outputs, G.Nodes{seed, G.NodeFromAny(g, 0.5, G.WithName("half"))}, G.Nodes{w})
	noError(t, err)
	vm := newMachine(t, G.Nodes{w})
	run(t, vm)
	takeGrad(t, w, 20+1.5, 400+6)
	noError(t, G.Let(seed, array{[]int{2}, []float64{-1, 0}}.value(tensor.Float64)))
	run(t, vm)
	takeGrad(t, w, -2+1.5, 6)
}

func TestLetOfViewsAndScalars(t *testing.T) {
	g := G.NewGraph()
	w := array{[]int{2, 2}, []float64{1, 1, 1, 1}}.leaf(g, tensor.Float64, "w")
	x := G.NewMatrix(g, tensor.Float64, G.WithShape(2, 2), G.WithName("x"))
	scale := G.NewScalar(g, tensor.Float64, G.WithName("scale"))
	grad(t, must(G.Mul(dot(w, x), scale)), w)
	vm := newMachine(t, G.Nodes{w})

	data := zoo.Fill(tensor.Float64, func(i int) float64 { return float64(i) }, 4, 4)
	view := func(of *tensor.Dense, bounds ...tensor.Slice) *tensor.Dense {
		v, err := of.Slice(bounds...)
		noError(t, err)
		return v.(*tensor.Dense)
	}
	transposed := view(data, G.S(0, 2), G.S(2, 4))
	noError(t, transposed.T())
	rows := view(zoo.Fill(tensor.Float64, func(i int) float64 { return float64(i) }, 4, 2), G.S(1, 3))
	for _, c := range []struct {
		x     *tensor.Dense
		scale float64
		want  []float64
	}{
		{view(data, G.S(1, 3), G.S(1, 3)), 1, []float64{5, 6, 9, 10}},
		{view(data, G.S(0, 4, 2), G.S(0, 4, 2)), 2, []float64{0, 4, 16, 20}},
		{transposed, 1, []float64{2, 6, 3, 7}},
		{rows, -1, []float64{-2, -3, -4, -5}},
	} {
		noError(t, G.Let(x, c.x))
		noError(t, G.Let(scale, c.scale))
		run(t, vm)
		takeGrad(t, w, c.want...)
	}
	noError(t, rows.SetAt(70.0, 0, 1)) // Let aliases, so no second Let is needed
	run(t, vm)
	takeGrad(t, w, -2, -70, -4, -5)
}

func TestLetOfParameters(t *testing.T) {
	g := G.NewGraph()
	w, s := vector(g, "w", 1, 2), G.NodeFromAny(g, 1.0, G.WithName("s"))
	grad(t, must(G.Mul(sumOf(G.Square, w), s)), w, s)
	vm := newMachine(t, G.Nodes{w, s})
	run(t, vm)
	takeGrad(t, w, 2, 4)
	takeGrad(t, s, 5)

	noError(t, G.Let(w, array{[]int{2}, []float64{3, 4}}.value(tensor.Float64)))
	noError(t, G.Let(s, 0.5))
	run(t, vm)
	noError(t, G.NewVanillaSolver(G.WithLearnRate(0.5)).Step([]G.ValueGrad{w, s}))
	wantValue(t, "w after a step", w.Value(), 1.5, 2)
	wantValue(t, "s after a step", s.Value(), -12)

	w.Value().Data().([]float64)[0] = 1
	run(t, vm)
	takeGrad(t, w, -24, -48)
	takeGrad(t, s, 5)
}

func TestSliceBoundsChangeBetweenSteps(t *testing.T) {
	g := G.NewGraph()
	table := array{[]int{3, 2}, []float64{1, 2, 3, 4, 5, 6}}.leaf(g, tensor.Float64, "table")
	row, window := must(G.Slice(table, G.S(0))), must(G.Slice(vector(g, "x", 1, 10, 100, 1000), G.S(0, 2)))
	cost := dot(row, window)
	ofCost := read(cost)
	grad(t, cost, table)
	vm := newMachine(t, G.Nodes{table})
	run(t, vm)
	takeGrad(t, table, 1, 10, 0, 0, 0, 0)

	noError(t, G.UnsafeLet(row, G.S(2)))
	noError(t, G.UnsafeLet(window, G.S(1, 3)))
	run(t, vm)
	wantValue(t, "the cost", *ofCost, 650)
	takeGrad(t, table, 0, 0, 0, 0, 10, 100)

	noError(t, G.UnsafeLet(window, G.S(0, 4, 2)))
	run(t, vm)
	takeGrad(t, table, 0, 0, 0, 0, 1, 100)

	for _, bad := range []tensor.Slice{G.S(0, 3), G.S(3, 5), G.S(-1, 1)} {
		noError(t, G.UnsafeLet(window, bad))
		if err := vm.RunAll(); err == nil {
			t.Errorf("bounds %v of a slice of 2 from 4 gave no error", bad)
		}
		vm.Reset()
	}
}

func TestKeep(t *testing.T) {
	g := G.NewGraph()
	w, x := vector(g, "w", 1, -2, 3, 4), vector(g, "x", 2, 2, 2, 2)
	inner := must(G.HadamardProd(w, x))
	view := must(G.Transpose(must(G.Reshape(must(G.Rectify(inner)), []int{2, 2}))))
	cost := sumOf(G.Square, view)
	grad(t, cost, w)
	vm := newMachine(t, G.Nodes{w}, ddp.Keep(inner, view), ddp.Keep(cost))
	for _, scale := range []float64{2, 1} {
		noError(t, G.Let(x, array{[]int{4}, slices.Repeat([]float64{scale}, 4)}.value(tensor.Float64)))
		run(t, vm)
		wantValue(t, "the product", inner.Value(), scale, -2*scale, 3*scale, 4*scale)
		wantValue(t, "the view", view.Value(), scale, 3*scale, 0, 4*scale)
		wantValue(t, "the cost", cost.Value(), 26*scale*scale)
	}
}

func TestSetTakesEffectAfterTheRun(t *testing.T) {
	g := G.NewGraph()
	w, carried := vector(g, "w", 2, 3), vector(g, "carried", 1, 1)
	next := must(G.HadamardProd(w, carried))
	G.Set(carried, next)
	grad(t, must(G.Sum(next)), w)
	vm := newMachine(t, G.Nodes{w})
	run(t, vm)
	takeGrad(t, w, 1, 1)
	run(t, vm)
	takeGrad(t, w, 2, 3)
	wantValue(t, "the carried value", carried.Value(), 4, 9)
}

func TestRectifyHasSlopeOneAtZero(t *testing.T) {
	w := vector(G.NewGraph(), "w", -1, 0, math.Copysign(0, -1), 1)
	grad(t, sumOf(G.Rectify, w), w)
	run(t, newMachine(t, G.Nodes{w}))
	takeGrad(t, w, 0, 1, 1, 1)
}

func TestWithLossGivesUnusedParametersZero(t *testing.T) {
	g := G.NewGraph()
	w, unused, elsewhere := vector(g, "w", 1, 2), vector(g, "unused", 3, 4, 5), vector(g, "elsewhere", 6)
	sumOf(G.Exp, elsewhere)
	run(t, newMachine(t, G.Nodes{unused, w, elsewhere}, ddp.WithLoss(sumOf(G.Square, w))))
	takeGrad(t, w, 2, 4)
	takeGrad(t, unused, 0, 0, 0)
	takeGrad(t, elsewhere, 0)
}

// Each machine must see the weights that the other's solver has just changed,
// and need only the inputs of its own loss.
func TestTwoMachinesTrainAGAN(t *testing.T) {
	g := G.NewGraph()
	generator, critic, noise := vector(g, "generator", 0.5), vector(g, "critic", -0.3), vector(g, "noise", 2)
	sample := G.NewVector(g, tensor.Float64, G.WithShape(1), G.WithName("sample"))
	fake := must(G.HadamardProd(must(G.HadamardProd(generator, noise)), critic))
	generatorLoss := sumOf(G.Softplus, must(G.Neg(fake)))
	criticLoss := must(G.Add(sumOf(G.Softplus, fake), sumOf(G.Softplus, must(G.Neg(must(G.HadamardProd(sample, critic)))))))
	generatorVM := newMachine(t, G.Nodes{generator}, ddp.WithLoss(generatorLoss))
	criticVM := newMachine(t, G.Nodes{critic}, ddp.WithLoss(criticLoss))

	const rate = 0.1
	solver, a, c := G.NewVanillaSolver(G.WithLearnRate(rate)), 0.5, -0.3
	for range 10 {
		run(t, generatorVM)
		noError(t, solver.Step([]G.ValueGrad{generator}))
		a += rate * 2 * c * sigmoid(-2*a*c)

		noError(t, G.Let(sample, array{[]int{1}, []float64{3}}.value(tensor.Float64)))
		run(t, criticVM)
		noError(t, solver.Step([]G.ValueGrad{critic}))
		c -= rate * (2*a*sigmoid(2*a*c) - 3*sigmoid(-3*c))
	}
	wantValue(t, "the generator", generator.Value(), a)
	wantValue(t, "the critic", critic.Value(), c)
}

func TestGorgoniasSolversTrainAsOnTheTape(t *testing.T) {
	for name, newSolver := range map[string]func() G.Solver{
		"vanilla":  func() G.Solver { return G.NewVanillaSolver(G.WithLearnRate(0.1), G.WithL2Reg(0.01), G.WithClip(0.05)) },
		"momentum": func() G.Solver { return G.NewMomentum(G.WithLearnRate(0.1)) },
		"adam":     func() G.Solver { return G.NewAdamSolver(G.WithLearnRate(0.01), G.WithBatchSize(4)) },
		"rmsprop":  func() G.Solver { return G.NewRMSPropSolver() },
	} {
		train := func(newVM func(*zoo.Model) G.VM) (weights []float64) {
			m, solver := zoo.MLP(zoo.Config{Dtype: tensor.Float64, Batch: 4, In: 5, Width: 6, Depth: 2, Out: 3}), newSolver()
			grad(t, m.Loss, m.Params...)
			vm := newVM(m)
			for range 10 {
				run(t, vm)
				noError(t, solver.Step(G.NodesToValueGrads(m.Params)))
			}
			for _, p := range m.Params {
				weights = append(weights, zoo.Floats(p.Value())...)
			}
			return weights
		}
		wantClose(t, "the weights after "+name,
			train(func(m *zoo.Model) G.VM { return newMachine(t, m.Params) }),
			train(func(m *zoo.Model) G.VM { return G.NewTapeMachine(m.Graph, G.BindDualValues(m.Params...)) }), 1e-9)
	}
}

func TestDefaultLoggerHeedsTheEnvironment(t *testing.T) {
	stderr := os.Stderr
	defer func() { os.Stderr = stderr }()
	for level, warns := range map[string]bool{"": true, "error": false} {
		t.Setenv("DDP_LOG_LEVEL", level)
		log, err := os.Create(filepath.Join(t.TempDir(), "log"))
		noError(t, err)
		os.Stderr = log
		w := zeros(2, 512).leaf(G.NewGraph(), tensor.Float32, "w")
		large := G.NewConstant(zeros(2, 512).value(tensor.Float32)) // which Gorgonia may have merged
		newMachine(t, G.Nodes{w}, ddp.WithLoss(dot(must(G.Add(w, large)), large)))
		noError(t, log.Close())
		logged, err := os.ReadFile(log.Name())
		noError(t, err)
		if bytes.Contains(logged, []byte("WRN")) != warns {
			t.Errorf("at the level %q the log is %q", level, logged)
		}
	}
}
