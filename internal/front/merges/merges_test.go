package merges_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/internal/front/importer"
)

var must = G.Must

// model builds a graph, and keeps its weights.
type model struct {
	*G.ExprGraph
	params G.Nodes
}

func (m *model) input(name string, shape ...int) *G.Node {
	return G.NewTensor(m.ExprGraph, tensor.Float64, len(shape), G.WithShape(shape...), G.WithName(name), G.WithInit(G.Ones()))
}

func (m *model) weight(shape ...int) *G.Node {
	m.params = append(m.params, m.input(fmt.Sprint("w", len(m.params)), shape...))
	return m.params[len(m.params)-1]
}

func (m *model) unnamed(shape ...int) *G.Node {
	return G.NewTensor(m.ExprGraph, tensor.Float64, len(shape), G.WithShape(shape...), G.WithInit(G.Ones()))
}

func named(name string, n *G.Node) *G.Node {
	G.WithName(name)(n)
	return n
}

func (m *model) dense(x *G.Node, width int) *G.Node {
	return must(G.Mul(x, m.weight(x.Shape()[1], width)))
}
func (m *model) hidden(width int) *G.Node { return m.dense(m.input("x", 2, 3), width) }

func columns(x *G.Node, start, end int) *G.Node { return must(G.Slice(x, nil, G.S(start, end))) }
func add(terms ...*G.Node) *G.Node              { return must(G.ReduceAdd(terms)) }
func times(x, y *G.Node) *G.Node                { return must(G.HadamardProd(x, y)) }
func scaled(x *G.Node, by float64) *G.Node      { return must(G.Mul(x, G.NewConstant(by))) }

func (m *model) gates(width int) *G.Node {
	z := m.hidden(4 * width)
	gate := func(i int) *G.Node { return must(G.Sigmoid(columns(z, i*width, (i+1)*width))) }
	return add(times(gate(0), must(G.Tanh(columns(z, 2*width, 3*width)))), times(gate(1), gate(3)))
}

// recurrent feeds the first steps of a longer sequence to two gates.
func (m *model) recurrent(sequence *G.Node, steps int) *G.Node {
	h, first, second, carry := m.input("h", 2, 3), m.weight(3, 3), m.weight(3, 3), m.weight(3, 3)
	for t := range steps {
		x := must(G.Slice(sequence, G.S(t)))
		h = times(must(G.Tanh(add(must(G.Mul(x, first)), must(G.Mul(h, carry))))), must(G.Sigmoid(must(G.Mul(x, second)))))
	}
	return h
}

func (m *model) residual(x *G.Node) *G.Node { return add(x, m.dense(must(G.Rectify(x)), x.Shape()[1])) }

// analyse sums the result, and analyses the graph with or without Gorgonia's gradients.
func analyse(t *testing.T, withGrad bool, build func(*model) *G.Node) (*importer.Model, error) {
	t.Helper()
	m := &model{ExprGraph: G.NewGraph()}
	config := importer.Config{Loss: must(G.Sum(build(m)))}
	config.Params = m.params
	if withGrad {
		if _, err := G.Grad(config.Loss, m.params...); err != nil {
			t.Fatal(err)
		}
		config.Loss = nil
	}
	return importer.Analyse(m.ExprGraph, config)
}

func TestMergesAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		cure string
		// erased means that Grad leaves no trace of this one.
		erased bool
		build  func(m *model) *G.Node
	}{
		"gates of 128": {"nn.Split", false, func(m *model) *G.Node { return m.gates(128) }},
		"gates of 256": {"nn.Split", false, func(m *model) *G.Node { return m.gates(256) }},
		"gates of 384": {"nn.Split", false, func(m *model) *G.Node { return m.gates(384) }},
		"a mean and a variance": {"nn.Split", false, func(m *model) *G.Node {
			z := m.hidden(512)
			return add(columns(z, 256, 512), must(G.Exp(columns(z, 0, 256))))
		}},
		"Unconcat": {"nn.Split", false, func(m *model) *G.Node {
			parts, _ := G.Unconcat(m.hidden(768), 1, 3)
			return add(times(parts[0], parts[1]), parts[2])
		}},
		"heads of 32 through one weight": {"nn.Slice", false, func(m *model) *G.Node {
			z, w := m.hidden(320), m.weight(32, 2)
			var heads G.Nodes
			for i := range 10 {
				heads = append(heads, must(G.Mul(columns(z, 32*i, 32*i+32), w)))
			}
			return must(G.Concat(1, heads...))
		}},
		"halves through one weight": {"nn.Slice", false, func(m *model) *G.Node {
			z, w := m.hidden(512), m.weight(256, 2)
			return must(G.Sub(must(G.Mul(columns(z, 0, 256), w)), must(G.Mul(columns(z, 256, 512), w))))
		}},
		"halves through one layer, to two heads": {"nn.Slice", false, func(m *model) *G.Node {
			z, w, b := m.hidden(512), m.weight(256, 2), m.weight(2, 2)
			layer := func(x *G.Node) *G.Node { return must(G.Tanh(add(must(G.Mul(x, w)), b))) }
			return times(m.dense(layer(columns(z, 0, 256)), 3), m.dense(layer(columns(z, 256, 512)), 3))
		}},
		"two passes with dropout, to two losses": {"nn.Dropout", false, func(m *model) *G.Node {
			h, w, b := m.hidden(4), m.weight(4, 2), m.weight(2, 2)
			pass := func() *G.Node { return add(must(G.Mul(must(G.Dropout(h, 0.1)), w)), b) }
			return times(must(G.Exp(pass())), must(G.Tanh(pass())))
		}},
		"260 steps of data":        {"nn.Select", false, func(m *model) *G.Node { return m.recurrent(m.input("x", 260, 2, 3), 260) }},
		"260 steps of an encoding": {"nn.Select", false, func(m *model) *G.Node { return m.recurrent(m.weight(260, 2, 3), 260) }},
		"rows of a table": {"nn.Select", false, func(m *model) *G.Node {
			table, w, h := m.weight(1000, 3), m.weight(3, 3), m.input("h", 3)
			for _, row := range []int{7, 40, 12, 519, 90} {
				h = must(G.Tanh(add(h, must(G.Mul(w, must(G.Slice(table, G.S(row))))))))
			}
			return h
		}},
		"unnamed inputs": {"WithName", false, func(m *model) *G.Node { return times(add(m.hidden(4), m.unnamed(2, 4)), m.unnamed(2, 4)) }},
		"inputs named together": {"WithName", false, func(m *model) *G.Node {
			a, b := m.unnamed(2, 4), m.unnamed(2, 4)
			return times(add(m.hidden(4), named("a", a)), named("b", b))
		}},
		"inputs named in turn": {"WithName", false, func(m *model) *G.Node {
			h := m.hidden(4)
			return times(must(G.Mul(h, named("query", m.unnamed(4, 4)))), must(G.Tanh(must(G.Mul(h, named("key", m.unnamed(4, 4)))))))
		}},
		"random nodes": {"nn.RandomNormal", false, func(m *model) *G.Node {
			return add(times(m.hidden(4), G.UniformRandomNode(m.ExprGraph, tensor.Float64, 0, 1, 2, 4)), G.GaussianRandomNode(m.ExprGraph, tensor.Float64, 0, 1, 2, 4))
		}},
		"dropouts of data": {"nn.Dropout", false, func(m *model) *G.Node {
			x := must(G.Tanh(m.input("x", 2, 3)))
			return times(m.dense(must(G.Dropout(x, 0.1)), 4), m.dense(must(G.Dropout(x, 0.5)), 4))
		}},
		"dropouts that are compared": {"nn.Dropout", false, func(m *model) *G.Node {
			h, w := m.hidden(4), m.weight(4, 4)
			return must(G.Sub(must(G.Mul(must(G.Dropout(h, 0.1)), w)), must(G.Mul(must(G.Dropout(h, 0.1)), w))))
		}},
		"dropouts for two heads": {"nn.Dropout", true, func(m *model) *G.Node {
			h := m.hidden(4)
			return times(m.dense(must(G.Dropout(h, 0.1)), 4), m.dense(must(G.Dropout(h, 0.5)), 4))
		}},
		"an entropy": {"take Log", true, func(m *model) *G.Node {
			h := m.hidden(4)
			return times(must(G.SoftMax(h)), must(G.LogSoftMax(h)))
		}},
	} {
		for _, withGrad := range []bool{false, true} {
			if withGrad && c.erased {
				continue
			}
			if _, err := analyse(t, withGrad, c.build); err == nil || !strings.Contains(err.Error(), c.cure) {
				t.Errorf("%s, with Grad %t: the error is %v, want one that mentions %s", name, withGrad, err, c.cure)
			}
		}
	}
}

func TestSoundGraphsPassInSilence(t *testing.T) {
	for name, build := range map[string]func(m *model) *G.Node{
		"gates of 64":  func(m *model) *G.Node { return m.gates(64) },
		"gates of 100": func(m *model) *G.Node { return m.gates(100) },
		"gates of 200": func(m *model) *G.Node { return m.gates(200) },
		"one half":     func(m *model) *G.Node { return m.residual(m.dense(must(G.Rectify(columns(m.hidden(512), 0, 256))), 4)) },
		"one slice asked for twice": func(m *model) *G.Node {
			z := m.hidden(300)
			return add(columns(z, 0, 100), must(G.Exp(columns(z, 0, 100))))
		},
		"a batch of a data set, used twice": func(m *model) *G.Node {
			batch := must(G.Slice(m.input("all", 1000, 3), G.S(0, 8)))
			return must(G.Sub(m.dense(batch, 3), batch))
		},
		"the first positions of a table": func(m *model) *G.Node {
			return m.residual(add(m.hidden(4), must(G.Slice(m.weight(1024, 4), G.S(0, 2)))))
		},
		"the first token, centred": func(m *model) *G.Node {
			first := must(G.Slice(m.weight(2, 512, 4), nil, G.S(0)))
			return m.dense(must(G.BroadcastSub(first, must(G.Mean(first, 1)), nil, []byte{1})), 2)
		},
		"the first token, squashed and used twice": func(m *model) *G.Node {
			return m.residual(must(G.Tanh(must(G.Slice(m.weight(2, 512, 4), nil, G.S(0))))))
		},
		"a dropout before a softmax that is asked for twice": func(m *model) *G.Node {
			h := m.dense(must(G.Dropout(m.hidden(4), 0.1)), 3)
			return add(must(G.Log(must(G.SoftMax(h)))), must(G.SoftMax(h)))
		},
		"100 steps of 400":  func(m *model) *G.Node { return m.recurrent(m.weight(400, 2, 3), 100) },
		"256 steps of data": func(m *model) *G.Node { return m.recurrent(m.input("x", 400, 2, 3), 256) },
		"nn's slices and draws": func(m *model) *G.Node {
			parts, _ := nn.Split(m.hidden(512), 1, 2)
			noise := func() *G.Node { return must(nn.RandomNormal(m.ExprGraph, tensor.Float64, 0, 1, 2, 256)) }
			return add(must(nn.Dropout(parts[0], 0.1)), must(nn.Dropout(parts[0], 0.1)), parts[1], noise(), noise())
		},
		"an input asked for by name twice": func(m *model) *G.Node { return times(add(m.hidden(4), m.input("y", 2, 4)), m.input("y", 2, 4)) },
		"one unnamed input, used twice": func(m *model) *G.Node {
			y := m.unnamed(2, 4)
			return times(add(m.hidden(4), y), y)
		},
		"layers named late": func(m *model) *G.Node {
			h := m.hidden(4)
			for _, name := range []string{"first", "second"} {
				h = must(G.Rectify(must(G.Mul(h, named(name, m.unnamed(4, 4))))))
			}
			return h
		},
		"a dropout with several uses": func(m *model) *G.Node {
			h := must(G.Dropout(m.hidden(4), 0.1))
			return add(m.residual(h), times(h, h))
		},
		"a softmax for the loss and again to predict": func(m *model) *G.Node {
			h := m.hidden(4)
			return add(must(G.Log(must(G.SoftMax(h)))), must(G.SoftMax(h)))
		},
		"a log-softmax with several uses": func(m *model) *G.Node { return m.residual(must(G.LogSoftMax(m.hidden(4)))) },
		"a large constant, used once":     func(m *model) *G.Node { return add(m.hidden(300), largeConstant()) },
	} {
		for _, withGrad := range []bool{false, true} {
			if model, err := analyse(t, withGrad, build); err != nil {
				t.Errorf("%s, with Grad %t: %v", name, withGrad, err)
			} else if len(model.Warnings()) > 0 {
				t.Errorf("%s, with Grad %t: %q", name, withGrad, model.Warnings())
			}
		}
	}
}

func largeConstant() *G.Node {
	return G.NewConstant(tensor.New(tensor.Of(tensor.Float64), tensor.WithShape(2, 300)))
}

func TestLargeConstantsThatMayBeOneGetAWarning(t *testing.T) {
	for i, build := range []func(h *G.Node) *G.Node{
		func(h *G.Node) *G.Node { return times(add(h, largeConstant()), largeConstant()) },
		func(h *G.Node) *G.Node { return times(add(h, largeConstant()), must(G.Tanh(add(h, largeConstant())))) },
		func(h *G.Node) *G.Node { return add(times(h, largeConstant()), times(h, largeConstant())) },
	} {
		model, err := analyse(t, true, func(m *model) *G.Node { return build(m.hidden(300)) })
		if err != nil || len(model.Warnings()) != 1 || !strings.Contains(model.Warnings()[0], "nn.Constant") {
			t.Errorf("graph %d gets no warning; its error is %v", i, err)
		}
	}
}

// Whether Gorgonia merged two slices shows in the nodes that it returned.
func TestRandomSlicesAreRefusedJustWhenMerged(t *testing.T) {
	random, merges := rand.New(rand.NewPCG(1, 2)), 0
	const trials = 300
	unary := func(f func(*G.Node) (*G.Node, error)) func(x, _ *G.Node) *G.Node {
		return func(x, _ *G.Node) *G.Node { return must(f(x)) }
	}
	steps := []func(x, w *G.Node) *G.Node{
		func(x, _ *G.Node) *G.Node { return x }, unary(G.Tanh), unary(G.Square), unary(G.Rectify), unary(G.Exp), times,
		func(x, w *G.Node) *G.Node { return add(x, w) },
		func(x, _ *G.Node) *G.Node { return must(G.Mean(x)) },
		func(x, _ *G.Node) *G.Node { return must(G.Reshape(x, x.Shape())) },
	}
	for range trials {
		width := []int{1, 16, 24, 64, 96, 100, 128, 256, 320}[random.IntN(9)]
		count, merged := 1+random.IntN(20), false
		size, withGrad := count*width+random.IntN(2)*random.IntN(600), random.IntN(2) == 0
		first, second := random.IntN(len(steps)), random.IntN(len(steps))
		_, err := analyse(t, withGrad, func(m *model) *G.Node {
			z, w := must(G.Tanh(m.weight(size, 2))), m.input("shared", width, 2)
			var parts, terms G.Nodes
			for i := range count {
				part := must(G.Slice(z, G.S(i*width, (i+1)*width)))
				merged = merged || slices.Contains(parts, part)
				if width == 1 {
					w = m.input("shared", 2)
				}
				term := steps[second](steps[first](part, w), w)
				parts, terms = append(parts, part), append(terms, scaled(term, float64(i+2)))
			}
			return add(terms...)
		})
		if merged != (err != nil) {
			t.Errorf("%d slices of %d from %d through steps %d and %d, with Grad %t: merged is %t, and the error %v",
				count, width, size, first, second, withGrad, merged, err)
		}
		if merged {
			merges++
		}
	}
	if merges < trials/5 || merges > trials*4/5 {
		t.Errorf("%d of %d trials merged, so one side is hardly tried", merges, trials)
	}
}

func TestLogLeavesASoftmaxAlone(t *testing.T) {
	p := must(G.SoftMax((&model{ExprGraph: G.NewGraph()}).hidden(4)))
	if must(G.Log(p)) == p {
		t.Error("Log turned the softmax itself into a log-softmax")
	}
	G.UseStabilization()
	defer G.UseNonStable()
	_, err := analyse(t, true, func(m *model) *G.Node {
		p := must(G.SoftMax(m.hidden(4)))
		return times(p, must(G.Log(p)))
	})
	if err == nil || !strings.Contains(err.Error(), "UseStabilization") {
		t.Errorf("with the rewrites on, the error is %v", err)
	}
}
