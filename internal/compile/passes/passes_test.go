package passes

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

type builder struct{ *ir.Builder }

func (b builder) data(shape ...int) *ir.Node {
	return b.Input(ir.NewPort("data", prim.Float32, shape...))
}

func (b builder) weight(shape ...int) *ir.Node {
	port := ir.NewPort("weight", prim.Float32, shape...)
	port.Gradient = &program.Buffer{DType: prim.Float32, Len: port.Buffer.Len}
	return b.Input(port)
}

// compile returns the operations that all passes leave of a value, or of its training step.
func compile(t *testing.T, train bool, build func(b builder) *ir.Node) []string {
	t.Helper()
	b := builder{ir.NewBuilder()}
	if y := build(b); train {
		b.Op(ir.Loss, y.Shape, ir.Attrs{}, y, b.data(y.Shape...))
	} else {
		b.Store(ir.NewPort("y", y.DType, y.Shape...), y)
	}
	g, err := Run(b.Graph(), Options{FuseAttention: true})
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	for _, n := range g.Nodes {
		switch {
		case n.Op == ir.Apply:
			names = append(names, n.Fn.String())
		case n.ReLU:
			names = append(names, n.Op.String()+"+relu")
		case n.Op != ir.Input && n.Op != ir.Const && n.Op != ir.Store:
			names = append(names, n.Op.String())
		}
	}
	return names
}

func TestOrder(t *testing.T) {
	at := func(name string) int { return slices.IndexFunc(pipeline, func(p pass) bool { return p.name == name }) }
	for _, o := range order {
		if at(o.before) < 0 || at(o.before) >= at(o.after) {
			t.Errorf("%q must come before %q: %s", o.before, o.after, o.why)
		}
	}
}

func (b builder) rectify(x *ir.Node) *ir.Node { return b.Mul(x, b.Apply(prim.LessEq, b.Fill(x, 0), x)) }

func TestWhatIsLeft(t *testing.T) {
	window := &prim.Window{Size: [2]int{2, 2}, Stride: [2]int{2, 2}, Dilation: [2]int{1, 1}}
	for name, c := range map[string]struct {
		want  string
		build func(b builder) *ir.Node
	}{
		"reshape and back": {"", func(b builder) *ir.Node { return b.Reshape(b.Reshape(b.data(2, 3), 6), 2, 3) }},
		"transpose pair":   {"", func(b builder) *ir.Node { return b.Transpose(b.Transpose(b.data(2, 3))) }},
		"repeat by one":    {"", func(b builder) *ir.Node { return b.Op(ir.Expand, []int{2, 3}, ir.Attrs{}, b.data(2, 3)) }},
		"times one":        {"", func(b builder) *ir.Node { return b.With(prim.Mul, b.data(2, 3), 1) }},
		"slice of all":     {"", func(b builder) *ir.Node { return b.Slice(b.data(2, 3), ir.Cut{Step: 1, Slot: 1}, 2) }},
		"times zero":       {"mul", func(b builder) *ir.Node { return b.With(prim.Mul, b.data(2, 3), 0) }},
		"views of views":   {"permute", func(b builder) *ir.Node { return b.Permute(b.Transpose(b.data(2, 3, 4)), 1, 0, 2) }},
		"slices that can part": {"slice slice sub", func(b builder) *ir.Node {
			x := b.data(4)
			return b.Apply(prim.Sub, b.Slice(x, ir.Cut{Step: 1, Slot: 1}, 2), b.Slice(x, ir.Cut{Step: 1, Slot: 2}, 2))
		}},
		"layer": {"reshape matmul+relu", func(b builder) *ir.Node {
			return b.rectify(b.Apply(prim.Add, b.MatMul(b.data(2, 3), b.weight(3, 4)), b.weight(1, 4)))
		}},
		"product used twice": {"matmul relu add", func(b builder) *ir.Node {
			z := b.MatMul(b.data(2, 3), b.weight(3, 4))
			return b.Apply(prim.Add, b.rectify(z), z)
		}},
		"convolution": {"conv", func(b builder) *ir.Node {
			patches := b.Reshape(b.Op(ir.Unfold, []int{1, 2, 2, 12}, ir.Attrs{Window: window}, b.data(1, 4, 4, 3)), 4, 12)
			return b.Reshape(b.MatMul(patches, b.Transpose(b.Reshape(b.weight(5, 3, 2, 2), 5, 12))), 1, 2, 2, 5)
		}},
		"pooling": {"permute maxpool relu", func(b builder) *ir.Node {
			return b.Op(ir.MaxPool, []int{1, 2, 2, 3}, ir.Attrs{Window: window}, b.Permute(b.rectify(b.data(1, 3, 4, 4)), 0, 2, 3, 1))
		}},
		"attention": {"attention", func(b builder) *ir.Node {
			scores := b.With(prim.Mul, b.MatMul(b.data(2, 2, 3, 4), b.Transpose(b.data(2, 2, 3, 4))), 0.5)
			scores = b.Apply(prim.Add, scores, b.data(2, 2, 3, 3))
			return b.MatMul(b.Op(ir.Softmax, scores.Shape, ir.Attrs{Axes: []int{3}}, scores), b.data(2, 2, 3, 4))
		}},
	} {
		if got := strings.Join(compile(t, false, c.build), " "); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestWeightGradientsComeFirstAndInputsGetNone(t *testing.T) {
	got := compile(t, true, func(b builder) *ir.Node { return b.MatMul(b.MatMul(b.data(2, 3), b.weight(3, 4)), b.weight(4, 5)) })
	got = slices.DeleteFunc(got, func(name string) bool { return name == "permute" })
	if want := "matmul matmul accumulate matmul matmul accumulate"; strings.Join(got, " ") != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

func count(names []string, name string) int {
	return len(slices.DeleteFunc(slices.Clone(names), func(other string) bool { return other != name }))
}

func TestSharedWeightGradientIsBatched(t *testing.T) {
	got := compile(t, true, func(b builder) *ir.Node {
		h, w := b.data(64, 8), b.weight(8, 8)
		for range 9 {
			h = b.MatMul(h, w)
		}
		return h
	})
	if count(got, "accumulate") != 3 { // depths of 256, 256 and 64
		t.Errorf("got %v", got)
	}
}

func TestLayerNormIsRecognisedOnlyOverOneSetOfAxes(t *testing.T) {
	for varianceAxis, want := range []bool{false, true} {
		b := builder{ir.NewBuilder()}
		x := b.data(3, 3)
		centred := b.Apply(prim.Sub, x, b.Mean(x, 1))
		variance := b.Reshape(b.Mean(b.Mul(centred, centred), varianceAxis), 3, 1)
		b.Store(ir.NewPort("y", x.DType, 3, 3), b.Apply(prim.Div, centred, b.Apply(prim.Sqrt, b.With(prim.Add, variance, 1e-5))))
		if g := recogniseNorms(b.Graph()); holds(g, ir.Normalize) != want {
			t.Errorf("variance over axis %d:\n%v", varianceAxis, g)
		}
	}
}

func TestGELUIsRecognisedInAnyArrangementOfItsOwnConstants(t *testing.T) {
	type constants struct{ half, root, cubic float64 }
	usual := constants{0.5, math.Sqrt(2 / math.Pi), 0.044715}
	for name, build := range map[string]func(b builder, x *ir.Node, c constants) *ir.Node{
		"as published": func(b builder, x *ir.Node, c constants) *ir.Node {
			inner := b.With(prim.Mul, b.Apply(prim.Add, x, b.With(prim.Mul, b.With(prim.Pow, x, 3), c.cubic)), c.root)
			return b.Mul(b.With(prim.Mul, x, c.half), b.With(prim.Add, b.Apply(prim.Tanh, inner), 1))
		},
		"factored": func(b builder, x *ir.Node, c constants) *ir.Node {
			inner := b.Mul(b.With(prim.Add, b.Mul(b.Fill(x, c.cubic*c.root), x, x), c.root), x)
			return b.With(prim.Div, b.Apply(prim.Add, b.Mul(b.Apply(prim.Tanh, inner), x), x), 1/c.half)
		},
	} {
		for c, want := range map[constants]bool{
			usual: true, {0.5, 0.7978845608, 0.044715}: true,
			{0.5, 0.7979, 0.044715}: false, {0.5, usual.root, 0.0447}: false, {0.6, usual.root, 0.044715}: false,
		} {
			got := compile(t, false, func(b builder) *ir.Node { return build(b, b.Apply(prim.Add, b.data(2, 3), b.data(2, 3)), c) })
			if slices.Equal(got, []string{"add", "gelu"}) != want {
				t.Errorf("%s, with %v: got %v", name, c, got)
			}
		}
	}
}

// A partner's heads stay with it from the divided projections, through fused
// attention with grouped queries, to the product that joins them.
func TestTransposedWeightsAreDividedAndHeadsStayApart(t *testing.T) {
	b, divided := builder{ir.NewBuilder()}, map[*ir.Port]Division{}
	linear := func(x *ir.Node, outputs, axis int) *ir.Node {
		w := b.weight(outputs, x.Shape[1])
		divided[w.Port] = Division{Part: b.weight(ir.Resized(w.Shape, axis, w.Shape[axis]/2)...).Port, Axis: axis}
		return b.MatMul(x, b.Transpose(w))
	}
	x := b.data(6, 16)
	heads := func(count int) *ir.Node {
		return b.Permute(b.Reshape(linear(x, 4*count, 0), 1, 6, count, 4), 0, 2, 1, 3)
	}
	mixed := b.Attention(heads(4), heads(2), heads(2), ir.AttentionOptions{Scale: 1, Causal: true})
	b.Store(ir.NewPort("y", x.DType, 6, 16), linear(b.Reshape(b.Permute(mixed, 0, 2, 1, 3), 6, 16), 16, 1))
	g, err := Run(b.Graph(), Options{FuseAttention: true, Divided: divided, Partners: 2})
	if err != nil {
		t.Fatal(err)
	}
	if text := g.String(); !strings.Contains(text, "[1 2 6 4] = attention") || strings.Count(text, "collective") != 2 {
		t.Errorf("got\n%v", g)
	}
}
