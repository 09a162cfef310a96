package autodiff_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/compile/passes"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/testing/irtest"
)

type build func(m *irtest.Model) *ir.Node

// checkGradients compares every weight's gradient with central differences of the loss.
func checkGradients(t *testing.T, build build) {
	t.Helper()
	m := irtest.New(prim.Float64)
	m.Train(build(m))
	g, err := passes.Run(m.Graph(), passes.Options{FuseAttention: true})
	if err != nil {
		t.Fatal(err)
	}
	p, err := lower.Lower(g)
	if err != nil {
		t.Fatal(err)
	}
	const step = 1e-6
	var want [][]float64
	for _, port := range m.Weights {
		values, slopes := m.Values[port.Buffer], make([]float64, port.Buffer.Len)
		for i, x := range values {
			lossAt := func(x float64) float64 {
				values[i] = x
				return m.Run(t, p)[len(m.Outputs)-1][0]
			}
			slopes[i] = (lossAt(x+step) - lossAt(x-step)) / (2 * step)
			values[i] = x
		}
		want = append(want, slopes)
	}
	if !slices.ContainsFunc(slices.Concat(want...), func(slope float64) bool { return slope != 0 }) {
		t.Error("the loss depends on no weight")
	}
	if err := irtest.Compare(m.Run(t, p)[len(m.Outputs):], want, 1e-6); err != nil {
		t.Error(err)
	}
}

func TestEveryFunction(t *testing.T) {
	for fn := prim.Neg; fn < prim.FnCount; fn++ {
		if fn == prim.GELUSlope {
			continue
		}
		t.Run(fn.String(), func(t *testing.T) {
			checkGradients(t, func(m *irtest.Model) *ir.Node {
				args := []*ir.Node{m.Weight(2, 4), m.Weight(1, 4)}[:fn.Arity()]
				x := args[0]
				if slices.Contains([]prim.Fn{prim.Sqrt, prim.Log, prim.Log1p, prim.Pow}, fn) {
					args[0] = m.Apply(prim.Abs, x)
				}
				return m.Mul(m.With(prim.Add, m.Apply(fn, args...), 1), x)
			})
		})
	}
}

var window = prim.Window{Size: [2]int{3, 2}, Stride: [2]int{2, 1}, Pad: [2]int{1, 1}, Dilation: [2]int{1, 2}}

var ops = map[string]build{
	"views": func(m *irtest.Model) *ir.Node {
		return m.Broadcast(m.Reshape(m.Permute(m.Weight(2, 3, 2), 1, 2, 0), 3, 1, 4), []int{3, 2, 4})
	},
	"slices that overlap": func(m *irtest.Model) *ir.Node {
		x := m.Weight(6, 2)
		return m.Mul(m.Range(x, 0, 1, 3), m.Slice(x, ir.Cut{Step: 2}, 3))
	},
	"concat":      func(m *irtest.Model) *ir.Node { return m.Concat(1, m.Weight(2, 1), m.Data(2, 2), m.Weight(2, 3)) },
	"sum and max": func(m *irtest.Model) *ir.Node { return m.Reduce(ir.Max, m.Reduce(ir.Sum, m.Weight(2, 3, 4), 0), 2) },
	"product":     func(m *irtest.Model) *ir.Node { return m.MatMul(m.Weight(2, 3, 2), m.Transpose(m.Weight(2, 4, 2))) },
	"tied embedding": func(m *irtest.Model) *ir.Node {
		table := m.Weight(4, 3)
		return m.MatMul(m.Embedding(table, m.Ints(3, 0, 3)), m.Transpose(table))
	},
	"softmax": func(m *irtest.Model) *ir.Node {
		return m.Op(ir.Softmax, []int{3, 2}, ir.Attrs{Axes: []int{0}}, m.Weight(3, 2))
	},
	"log softmax": func(m *irtest.Model) *ir.Node {
		return m.Op(ir.LogSoftmax, []int{2, 3}, ir.Attrs{Axes: []int{1}}, m.Weight(2, 3))
	},
	"layer norm": func(m *irtest.Model) *ir.Node { return m.LayerNorm(m.Weight(2, 3, 2), 0.1, 0, 2) },
	"rms norm":   func(m *irtest.Model) *ir.Node { return m.RMSNorm(m.Weight(2, 5), 0.1, 1) },
	"clamp":      func(m *irtest.Model) *ir.Node { return m.Clamp(m.Weight(12), -0.5, 0.5) },
	"dropout":    func(m *irtest.Model) *ir.Node { return m.Dropout(m.Weight(12), 0.4, 1) },
	"rotary":     func(m *irtest.Model) *ir.Node { return m.Rotary(m.Weight(2, 3, 4), m.Weight(1, 3, 2)) },
	"cross-entropy": func(m *irtest.Model) *ir.Node {
		losses, _ := m.CrossEntropy(m.Weight(3, 4), m.Ints(2, -100, 0), -100, 0.1)
		return losses
	},
	"convolution": func(m *irtest.Model) *ir.Node { return m.Conv(m.Weight(1, 4, 3, 2), m.Weight(2, 2, 3, 2), window) },
	"grouped":     func(m *irtest.Model) *ir.Node { return m.Conv(m.Weight(1, 4, 3, 4), m.Weight(2, 2, 3, 2), window) },
	"depthwise":   func(m *irtest.Model) *ir.Node { return m.Conv(m.Weight(1, 4, 3, 2), m.Weight(4, 1, 3, 2), window) },
	"transposed": func(m *irtest.Model) *ir.Node {
		return m.ConvTranspose(m.Weight(1, 2, 3, 4), m.Weight(4, 1, 3, 2), window, 2, [2]int{1, 0})
	},
	"transposed depthwise": func(m *irtest.Model) *ir.Node {
		return m.ConvTranspose(m.Weight(1, 2, 3, 2), m.Weight(2, 1, 3, 2), window, 2, [2]int{})
	},
	"average pooling": func(m *irtest.Model) *ir.Node { return m.Pool(ir.AvgPool, m.Weight(1, 4, 3, 2), window) },
	"attention": func(m *irtest.Model) *ir.Node {
		opts := ir.AttentionOptions{Scale: 0.7, Causal: true, Dropout: 0.3, Masks: []*ir.Node{m.Data(1, 1, 1, 3)}}
		return m.Attention(m.Weight(1, 4, 3, 2), m.Weight(1, 2, 3, 2), m.Weight(1, 2, 3, 1), opts)
	},
	"attention with a trained bias": func(m *irtest.Model) *ir.Node {
		opts := ir.AttentionOptions{Scale: 0.7, Masks: []*ir.Node{m.Weight(1, 2, 3, 3)}}
		return m.Attention(m.Weight(1, 2, 3, 2), m.Data(1, 2, 3, 2), m.Data(1, 2, 3, 2), opts)
	},
}

func TestEveryOp(t *testing.T) {
	for name, build := range ops {
		t.Run(name, func(t *testing.T) { checkGradients(t, build) })
	}
	t.Run("max pooling", func(t *testing.T) {
		checkGradients(t, func(m *irtest.Model) *ir.Node {
			return m.Pool(ir.MaxPool, m.Permute(m.Clamp(m.Weight(1, 2, 4, 3), 0, 1), 0, 2, 3, 1), window)
		})
	})
}

// penalty returns the gradient of an inner loss, y², with respect to a Tap.
func penalty(m *irtest.Model, tap, y *ir.Node) *ir.Node {
	m.Op(ir.Loss, y.Shape, ir.Attrs{Index: ir.Inner}, m.Mul(y, y), m.Fill(y, 1))
	return m.Op(ir.GradOf, tap.Shape, ir.Attrs{}, tap)
}

func tapped(m *irtest.Model, x *ir.Node) *ir.Node {
	return m.Op(ir.Tap, x.Shape, ir.Attrs{Index: 1}, x)
}

func TestGradientsOfGradients(t *testing.T) {
	for name, layer := range map[string]func(m *irtest.Model, x *ir.Node) *ir.Node{
		"convolution": func(m *irtest.Model, x *ir.Node) *ir.Node { return m.Conv(x, m.Weight(2, 2, 3, 2), window) },
		"depthwise":   func(m *irtest.Model, x *ir.Node) *ir.Node { return m.Conv(x, m.Weight(2, 1, 3, 2), window) },
		"norms":       func(m *irtest.Model, x *ir.Node) *ir.Node { return m.LayerNorm(m.GELU(m.RMSNorm(x, 0.1, 2)), 0.1, 1) },
		"attention": func(m *irtest.Model, x *ir.Node) *ir.Node {
			return m.Attention(x, x, x, ir.AttentionOptions{Scale: 1, Causal: true})
		},
	} {
		t.Run(name, func(t *testing.T) {
			checkGradients(t, func(m *irtest.Model) *ir.Node {
				x := tapped(m, m.Weight(1, 4, 3, 2))
				return penalty(m, x, m.Apply(prim.Tanh, layer(m, x)))
			})
		})
	}
}

func TestASecondGradientThroughMaxPoolingIsRefused(t *testing.T) {
	m := irtest.New(prim.Float64)
	x := tapped(m, m.Weight(1, 4, 3, 2))
	m.Train(penalty(m, x, m.Pool(ir.MaxPool, x, window)))
	if _, err := autodiff.Differentiate(m.Graph()); err == nil || !strings.Contains(err.Error(), "cannot be differentiated again") {
		t.Errorf("got %v", err)
	}
}

func TestOnlyWantedGradientsAreBuiltLastLayerFirst(t *testing.T) {
	m := irtest.New(prim.Float32)
	detached, first, second := m.Weight(3, 3), m.Weight(3, 4), m.Weight(4, 5)
	m.Train(m.MatMul(m.MatMul(m.Detach(m.MatMul(m.Data(2, 3), detached)), first), second))
	g, err := autodiff.Differentiate(m.Graph())
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, n := range g.Nodes {
		switch {
		case n.Op == ir.Accumulate:
			got = append(got, n.Port.Gradient.Name)
		case n.Op == ir.MatMul && n.Backward:
			got = append(got, "product")
		}
	}
	if want := []string{"product", second.Port.Gradient.Name, "product", "product", first.Port.Gradient.Name}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
