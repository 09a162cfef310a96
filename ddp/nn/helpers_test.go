package nn_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
)

var must = G.Must

type array struct {
	Shape   []int
	Integer bool
	Data    []float64
}

func converted[T int | float32 | float64](a array) any {
	data := make([]T, len(a.Data))
	for i, x := range a.Data {
		data[i] = T(x)
	}
	if len(a.Shape) == 0 {
		return data[0]
	}
	return tensor.New(tensor.WithShape(a.Shape...), tensor.WithBacking(data))
}

func (a array) leaf(g *G.ExprGraph, dtype tensor.Dtype, name string) *G.Node {
	switch {
	case a.Integer:
		return G.NodeFromAny(g, converted[int](a), G.WithName(name))
	case dtype == tensor.Float32:
		return G.NodeFromAny(g, converted[float32](a), G.WithName(name))
	}
	return G.NodeFromAny(g, converted[float64](a), G.WithName(name))
}

func floats(v G.Value) (all []float64) {
	switch data := v.Data().(type) {
	case float32:
		return []float64{float64(data)}
	case float64:
		return []float64{data}
	case []float32:
		for _, x := range data {
			all = append(all, float64(x))
		}
		return all
	}
	return slices.Clone(v.Data().([]float64))
}

func total(x *G.Node) *G.Node {
	if x.IsScalar() {
		return x
	}
	return must(G.Sum(must(nn.Reshape(x, -1))))
}

func machine(t *testing.T, params G.Nodes, opts ...ddp.Option) *ddp.Machine {
	t.Helper()
	vm, err := ddp.NewMachine(params[0].Graph(), params, append(opts, ddp.WithThreads(1))...)
	noError(t, err)
	t.Cleanup(func() { noError(t, vm.Close()) })
	return vm
}

func gradient(t *testing.T, param *G.Node) []float64 {
	t.Helper()
	grad, err := param.Grad()
	noError(t, err)
	return floats(grad)
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, mentions ...string) {
	t.Helper()
	for _, word := range mentions {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("the error is %v, want one that mentions %q", err, word)
		}
	}
}

// wantClose measures errors against the largest wanted element, or 1.
func wantClose(t *testing.T, what string, got, want []float64, tolerance float64) {
	t.Helper()
	limit := tolerance * max(1, slices.Max(want), -slices.Min(want))
	if !slices.EqualFunc(got, want, func(x, y float64) bool { return math.Abs(x-y) <= limit }) {
		t.Errorf("%s is %.8v, want %.8v", what, got[:min(len(got), 12)], want[:min(len(want), 12)])
	}
}
