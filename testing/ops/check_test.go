package ops

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

func (a array) value(dtype tensor.Dtype) G.Value {
	if len(a.shape) == 0 {
		return zoo.Constant(dtype, a.data[0]).Value()
	}
	return zoo.Fill(dtype, func(i int) float64 { return a.data[i] }, slices.Clone(a.shape)...)
}

func (a array) leaf(g *G.ExprGraph, dtype tensor.Dtype, name string) *G.Node {
	return G.NodeFromAny(g, a.value(dtype), G.WithName(name))
}

// draw gives numbers that float32 holds exactly, so one answer serves both types.
func draw(random *rand.Rand, shape []int, positive bool) array {
	return generate(shape, func([]int) float64 {
		if positive {
			return float64(float32(0.2 + 0.6*random.Float64()))
		}
		return float64(float32(random.NormFloat64()))
	})
}

// problem is a twin with its arguments and the reference's answers. Its loss is
// the sum of the result's elements, each with a random weight.
type problem struct {
	twin
	args    []array
	result  array
	weights array
	grads   [][]float64
}

func solve(t twin, args []array, random *rand.Rand) problem {
	p := problem{twin: t, args: args, result: t.want(args...)}
	p.result.data = slices.Clone(p.result.data)
	p.weights = draw(random, []int{len(p.result.data)}, false)
	const h = 1e-6
	for _, a := range args {
		grad := make([]float64, len(a.data))
		for i, x := range a.data {
			a.data[i] = x + h
			above := slices.Clone(t.want(args...).data)
			a.data[i] = x - h
			for j, below := range t.want(args...).data {
				grad[i] += p.weights.data[j] * (above[j] - below) / (2 * h)
			}
			a.data[i] = x
		}
		p.grads = append(p.grads, grad)
	}
	return p
}

func (c opCase) arguments(random *rand.Rand) (args []array) {
	for _, shape := range c.shapes {
		args = append(args, draw(random, shape, strings.Contains(c.name, "+")))
	}
	return args
}

func (c opCase) problem() problem {
	random := rand.New(rand.NewPCG(1, 2))
	return solve(c.twin, c.arguments(random), random)
}

// instance is a problem's graph in one element type.
type instance struct {
	problem
	params       G.Nodes
	output, loss *G.Node
	read         G.Value
}

func (p problem) instance(dtype tensor.Dtype) *instance {
	in, g := &instance{problem: p}, G.NewGraph()
	for i, a := range p.args {
		in.params = append(in.params, a.leaf(g, dtype, fmt.Sprint("p", i)))
	}
	in.output = p.build(in.params...)
	G.Read(in.output, &in.read)
	in.loss = must(G.Sum(must(G.HadamardProd(in.output, p.weights.reshaped(in.output.Shape()...).leaf(g, dtype, "weights")))))
	return in
}

// differentiate calls Gorgonia's Grad, which panics on some graphs.
func (in *instance) differentiate() (err error) {
	defer func() {
		if panicked := recover(); panicked != nil {
			err = fmt.Errorf("panic: %v", panicked)
		}
	}()
	_, err = G.Grad(in.loss, in.params...)
	return err
}

// check runs two steps, of which the second must double the gradients.
func (in *instance) check(t testing.TB, vm G.VM) {
	t.Helper()
	valueTolerance, gradTolerance := 1e-12, 1e-7
	if in.loss.Dtype() == tensor.Float32 {
		valueTolerance, gradTolerance = 1e-4, 2e-4
	}
	for step := 1.0; step <= 2 && !t.Failed(); step++ {
		run(t, vm)
		wantClose(t, "the result", zoo.Floats(in.read), in.result.data, valueTolerance)
		for i, p := range in.params {
			want := zip(array{[]int{len(in.grads[i])}, in.grads[i]}, array{data: []float64{step}}, times)
			wantClose(t, fmt.Sprintf("step %v's gradient of %s", step, p.Name()), gradOf(t, p), want.data, gradTolerance)
			wantClose(t, "the value of "+p.Name(), zoo.Floats(p.Value()), in.args[i].data, 0)
		}
	}
}

func run(t testing.TB, vm G.VM) {
	t.Helper()
	if err := vm.RunAll(); err != nil {
		t.Fatal(err)
	}
	vm.Reset()
}

func gradOf(t testing.TB, param *G.Node) []float64 {
	t.Helper()
	grad, err := param.Grad()
	if err != nil {
		t.Fatal(err)
	}
	return zoo.Floats(grad)
}

// wantClose measures errors against the largest wanted element, or 1.
func wantClose(t testing.TB, what string, got, want []float64, tolerance float64) {
	t.Helper()
	limit := tolerance * max(1, slices.Max(want), -slices.Min(want))
	if len(got) != len(want) {
		t.Errorf("%s has %d elements, want %d", what, len(got), len(want))
		return
	}
	for i := range want {
		if !(math.Abs(got[i]-want[i]) <= limit) {
			t.Errorf("%s is %v at element %d, want %v", what, got[i], i, want[i])
			return
		}
	}
}
