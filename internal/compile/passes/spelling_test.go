package passes

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/testing/irtest"
)

func lowered(t *testing.T, g *ir.Graph, err error) program.Program {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	p, err := lower.Lower(g)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func optimised(t *testing.T, g *ir.Graph) program.Program {
	t.Helper()
	g, err := Run(g, Options{FuseAttention: true})
	return lowered(t, g, err)
}

// literal compiles a graph just as it is written.
func literal(t *testing.T, g *ir.Graph) program.Program {
	t.Helper()
	g, err := autodiff.Differentiate(g)
	if err == nil {
		g = decompose(g)
	}
	return lowered(t, g, err)
}

// work counts the kernels that walk at least so many points, and all that they read and write of that size.
func work(p program.Program, points int) (kernels, operands int) {
	for _, in := range p {
		before := operands
		for o := range in.Operands() {
			if min(o.Count(), o.Span()) >= points {
				operands++
			}
		}
		if operands > before {
			kernels++
		}
	}
	return kernels, operands
}

func attentionBlock(dropout float64) func(s speller) *ir.Node {
	return func(s speller) *ir.Node {
		q, k, v := s.Weight(2, 3, 20, 2), s.Weight(2, 3, 20, 2), s.Weight(2, 3, 20, 2)
		real := s.Given(s.DType, func(i int) float64 { return prim.Less.Eval(float64(i), 27) }, 2, 1, 1, 20)
		return s.attention(q, k, v, real, dropout)
	}
}

// blocks give the size from which an operand counts as large, and build a block.
var blocks = map[string]struct {
	large int
	build func(s speller) *ir.Node
}{
	"layer norm":             {360, func(s speller) *ir.Node { return s.norm(s.Weight(3, 10, 12), s.Weight(1, 1, 12), true) }},
	"rms norm":               {360, func(s speller) *ir.Node { return s.norm(s.Weight(30, 12), s.Weight(1, 12), false) }},
	"gelu":                   {360, func(s speller) *ir.Node { return s.gelu(s.Weight(30, 12)) }},
	"attention":              {2400, attentionBlock(0)},
	"attention with dropout": {2400, attentionBlock(0.2)},
}

func TestEverySpellingTakesTheUsualKernelsAndKeepsItsValue(t *testing.T) {
	for name, block := range blocks {
		for dtype, tolerance := range map[prim.DType]float64{prim.Float32: 2e-5, prim.Float64: 1e-12} {
			spell := func(random *rand.Rand) (*irtest.Model, *ir.Graph) {
				s := speller{irtest.New(dtype), random}
				s.Train(block.build(s))
				return s.Model, s.Graph()
			}
			_, usual := spell(nil)
			wantKernels, wantOperands := work(optimised(t, usual), block.large)
			for seed := range uint64(60) {
				m, g := spell(rand.New(rand.NewPCG(seed, 0)))
				p := optimised(t, g)
				if kernels, operands := work(p, block.large); kernels != wantKernels || operands != wantOperands {
					t.Fatalf("%s, %v, seed %d: %d kernels with %d large operands, want %d with %d\n%v\n%v",
						name, dtype, seed, kernels, operands, wantKernels, wantOperands, g, p)
				}
				if err := irtest.Compare(m.Run(t, p), m.Run(t, literal(t, g)), tolerance); err != nil {
					t.Fatalf("%s, %v, seed %d: %v\n%v\n%v", name, dtype, seed, err, g, p)
				}
			}
		}
	}
}

func TestPlainAttentionKeepsNothingOfQuadraticSize(t *testing.T) {
	s := speller{Model: irtest.New(prim.Float32)}
	s.Train(attentionBlock(0.2)(s))
	p := optimised(t, s.Graph())
	if kernels, _ := work(p, 2*3*20*20); kernels > 0 {
		t.Errorf("got\n%v", p)
	}
}

// Each of these resembles a block, or is one with unusual settings.
func TestLookalikesKeepTheirOwnValues(t *testing.T) {
	over := func(s speller, x, variance *ir.Node) *ir.Node {
		return s.Apply(prim.Div, x, s.Apply(prim.Sqrt, s.With(prim.Add, variance, 0.5)))
	}
	attend := func(s speller, weigh func(scores *ir.Node) *ir.Node) *ir.Node {
		return s.MatMul(weigh(s.MatMul(s.Weight(2, 6, 3), s.Weight(2, 3, 6))), s.Weight(2, 6, 4))
	}
	for name, build := range map[string]func(s speller, x, centred *ir.Node) *ir.Node{
		"unbiased variance": func(s speller, _, c *ir.Node) *ir.Node {
			return over(s, c, s.With(prim.Div, s.Reduce(ir.Sum, s.Mul(c, c), 1), 5))
		},
		"unit length":       func(s speller, x, _ *ir.Node) *ir.Node { return over(s, x, s.Reduce(ir.Sum, s.Mul(x, x), 1)) },
		"other axis":        func(s speller, _, c *ir.Node) *ir.Node { return over(s, c, s.Reshape(s.Mean(s.Mul(c, c), 0), 6, 1)) },
		"uncentred on top":  func(s speller, x, c *ir.Node) *ir.Node { return over(s, x, s.Mean(s.Mul(c, c), 1)) },
		"uncentred beneath": func(s speller, x, c *ir.Node) *ir.Node { return over(s, c, s.Mean(s.Mul(x, x), 1)) },
		"half the mean": func(s speller, x, _ *ir.Node) *ir.Node {
			c := s.Apply(prim.Sub, x, s.With(prim.Mul, s.Mean(x, 1), 0.5))
			return over(s, c, s.Mean(s.Mul(c, c), 1))
		},
		"mean squared, added": func(s speller, x, c *ir.Node) *ir.Node {
			return over(s, c, s.Apply(prim.Add, s.Mean(s.Mul(x, x), 1), s.power(s.Mean(x, 1), 2)))
		},
		"trained epsilon": func(s speller, _, c *ir.Node) *ir.Node {
			return over(s, c, s.Apply(prim.Add, s.Mean(s.Mul(c, c), 1), s.power(s.Weight(), 2)))
		},
		"scaled input": func(s speller, x, _ *ir.Node) *ir.Node { return s.norm(s.scaled(x, -3), s.Weight(1, 6), true) },
		"short gelu": func(s speller, x, _ *ir.Node) *ir.Node {
			return s.Mul(x, s.Apply(prim.Sigmoid, s.Apply(prim.Add, s.scaled(x, 1.6), s.scaled(s.power(x, 3), 0.07))))
		},
		"softmax shifted by columns": func(s speller, x, _ *ir.Node) *ir.Node {
			powers := s.Apply(prim.Exp, s.Apply(prim.Sub, x, s.Reduce(ir.Max, x, 0)))
			return s.Apply(prim.Div, powers, s.Reduce(ir.Sum, powers, 1))
		},
		"softmax over queries": func(s speller, _, _ *ir.Node) *ir.Node {
			return attend(s, func(x *ir.Node) *ir.Node { return s.Op(ir.Softmax, x.Shape, ir.Attrs{Axes: []int{1}}, x) })
		},
		"trained bias and temperature": func(s speller, _, _ *ir.Node) *ir.Node {
			return attend(s, func(x *ir.Node) *ir.Node { return s.softmax(s.plus(s.times(x, s.Weight()), s.Weight(1, 6, 6))) })
		},
		"mask after the softmax": func(s speller, _, _ *ir.Node) *ir.Node {
			return attend(s, func(x *ir.Node) *ir.Node { return s.times(s.softmax(x), s.Data(1, 6, 6)) })
		},
		"scores subtracted and divided, weights scaled": func(s speller, _, _ *ir.Node) *ir.Node {
			return attend(s, func(x *ir.Node) *ir.Node {
				return s.scaled(s.softmax(s.Apply(prim.Div, s.minus(s.Data(1, 6, 6), x), s.Data(2, 6, 1))), 3)
			})
		},
	} {
		s := speller{Model: irtest.New(prim.Float64)}
		x := s.Weight(6, 6)
		s.Train(build(s, x, s.Apply(prim.Sub, x, s.Mean(x, 1))))
		g := s.Graph()
		if err := irtest.Compare(s.Run(t, optimised(t, g)), s.Run(t, literal(t, g)), 1e-12); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// The plain forms in float64 are the reference for logits at which float32 overflows.
func TestLogarithmsAreStable(t *testing.T) {
	softmax := func(s speller, x *ir.Node) *ir.Node { return s.Op(ir.Softmax, x.Shape, ir.Attrs{Axes: []int{1}}, x) }
	onePlusExp := func(s speller, x *ir.Node) *ir.Node { return s.With(prim.Add, s.Apply(prim.Exp, x), 1) }
	for name, build := range map[string]func(s speller, x *ir.Node) *ir.Node{
		"softmax": softmax,
		"softmax that is read too": func(s speller, x *ir.Node) *ir.Node {
			s.Output(softmax(s, x))
			return softmax(s, x)
		},
		"picked from a softmax": func(s speller, x *ir.Node) *ir.Node {
			return s.Embedding(s.Transpose(s.Range(softmax(s, x), 0, 0, 1)), s.Ints(2, 0))
		},
		"weighted softmax": func(s speller, x *ir.Node) *ir.Node { return s.Mul(s.Apply(prim.Abs, s.Data(2, 3)), softmax(s, x)) },
		"softmax by hand": func(s speller, x *ir.Node) *ir.Node {
			return s.Apply(prim.Div, s.Apply(prim.Exp, x), s.Reduce(ir.Sum, s.Apply(prim.Exp, x), 1))
		},
		"sum of exponentials": func(s speller, x *ir.Node) *ir.Node { return s.Reduce(ir.Sum, s.Apply(prim.Exp, x), 1) },
		"sigmoid":             func(s speller, x *ir.Node) *ir.Node { return s.Reshape(s.Apply(prim.Sigmoid, x), 6) },
		"sigmoid by hand": func(s speller, x *ir.Node) *ir.Node {
			return s.Apply(prim.Div, s.Fill(x, 1), onePlusExp(s, s.Apply(prim.Neg, x)))
		},
		"softplus": onePlusExp,
	} {
		results := func(dtype prim.DType, compile func(*testing.T, *ir.Graph) program.Program) [][]float64 {
			s := speller{Model: irtest.New(dtype)}
			x := s.Trained(s.Given(dtype, func(i int) float64 { return []float64{200, 1, -150, -120, -110, -200}[i] }, 2, 3))
			s.Train(s.Apply(prim.Log, build(s, x)))
			return s.Run(t, compile(t, s.Graph()))
		}
		if err := irtest.Compare(results(prim.Float32, optimised), results(prim.Float64, literal), 1e-5); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestTheLogarithmOfOneMinusASigmoidIsStable(t *testing.T) {
	m := irtest.New(prim.Float32)
	x := m.Given(m.DType, func(int) float64 { return 50 }, 1)
	m.Output(m.Apply(prim.Log, m.Apply(prim.Sub, m.Fill(x, 1), m.Apply(prim.Sigmoid, x))))
	if got := m.Run(t, optimised(t, m.Graph()))[0]; !slices.Equal(got, []float64{-50}) {
		t.Errorf("got %v", got)
	}
}

func TestFusedAttentionMatchesItsParts(t *testing.T) {
	for seed := range uint64(24) {
		m, random := irtest.New(prim.Float64), rand.New(rand.NewPCG(seed, 1))
		opts := ir.AttentionOptions{Scale: 0.4, Causal: seed%2 == 0, Dropout: float64(random.IntN(2)) / 4, Stream: 5}
		if seed%4 == 0 {
			opts.Offset = m.Given(m.DType, func(int) float64 { return float64(random.IntN(7) - 2) })
		}
		// The first sequence is all padding.
		padding := m.Hide(m.Given(m.DType, func(i int) float64 { return math.Floor(float64(i) / 11) }, 2, 1, 1, 9))
		opts.Masks = []*ir.Node{padding, m.Data(1, 6, 5, 1)}[:random.IntN(3)]
		if seed%3 == 0 {
			opts.Gate = m.Data(1, 1, 5, 9)
		}
		groups := []int{1, 2, 6}[random.IntN(3)]
		m.Train(m.Attention(m.Permute(m.Weight(2, 5, 6, 4), 0, 2, 1, 3), m.Weight(2, groups, 9, 4), m.Weight(2, groups, 9, 3), opts))
		g := m.Graph()
		parts, err := Run(g, Options{})
		if err := irtest.Compare(m.Run(t, optimised(t, g)), m.Run(t, lowered(t, parts, err)), 1e-12); err != nil || holds(parts, ir.Attention) {
			t.Errorf("seed %d: %v", seed, err)
		}
	}
}
