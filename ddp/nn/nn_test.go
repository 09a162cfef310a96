package nn_test

import (
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
)

func newParams() *nn.Params { return nn.NewParams(G.NewGraph(), tensor.Float64, 1) }

func moments(values []float64) (mean, deviation float64) {
	for _, x := range values {
		mean, deviation = mean+x/float64(len(values)), deviation+x*x/float64(len(values))
	}
	return mean, math.Sqrt(deviation - mean*mean)
}

func TestParamsDependOnSeedAndNameAlone(t *testing.T) {
	p, reversed := newParams(), newParams()
	a, b := p.Normal("a", 2, 100, 100), p.Uniform("b", 3, 10000)
	reversed.Uniform("b", 3, 10000)
	wantClose(t, "a, when made second", floats(reversed.Normal("a", 2, 100, 100).Value()), floats(a.Value()), 0)
	for what, other := range map[string]*G.Node{
		"name": p.Normal("c", 2, 100, 100), "seed": nn.NewParams(G.NewGraph(), tensor.Float64, 2).Normal("a", 2, 100, 100),
	} {
		if floats(other.Value())[0] == floats(a.Value())[0] {
			t.Errorf("another %s gives the same values", what)
		}
	}
	for n, want := range map[*G.Node][]float64{a: {0, 2}, b: {0, math.Sqrt(3)}, p.Ones("d", 4): {1, 0}, p.Zeros("e", 1): {0, 0}} {
		mean, deviation := moments(floats(n.Value()))
		wantClose(t, "the mean and deviation of "+n.Name(), []float64{mean, deviation}, want, 0.03)
	}
	if p.Normal("a", 2, 100, 100) != a || len(p.Nodes()) != 5 {
		t.Errorf("asking again made another node: %v", p.Nodes())
	}
	if twin := p.In(G.NewGraph()).Normal("a", 2, 100, 100); twin == a || twin.Value() != a.Value() {
		t.Error("another graph must have its own node, with the same tensor")
	}
	defer func() {
		if recover() == nil {
			t.Error("one name was given two shapes")
		}
	}()
	p.Zeros("a", 3)
}

// eachRunner checks two runs of the graph that build makes, in every way of running it.
func eachRunner(t *testing.T, build func(p *nn.Params) G.Nodes, check func(t *testing.T, results [][]float64, grad []float64)) {
	for name, runner := range runners {
		t.Run(name, func(t *testing.T) {
			p := newParams()
			nodes := build(p)
			values, loss := make([]G.Value, len(nodes)), total(nodes[0])
			for i, n := range nodes {
				G.Read(n, &values[i])
				if i > 0 {
					loss = must(G.Add(loss, total(n)))
				}
			}
			vm := runner(t, loss, p.Nodes())
			for range 2 {
				noError(t, vm.RunAll())
				vm.Reset()
				var results [][]float64
				for _, value := range values {
					results = append(results, floats(value))
				}
				check(t, results, gradient(t, p.Nodes()[0]))
				grad, _ := p.Nodes()[0].Grad()
				G.ZeroValue(grad)
			}
		})
	}
}

func TestPartsOf256StayApart(t *testing.T) {
	eachRunner(t, func(p *nn.Params) G.Nodes {
		w := p.Zeros("w", 768)
		copy(w.Value().Data().([]float64)[256:], slices.Repeat([]float64{1}, 256))
		parts, err := nn.Split(w, 0, 3)
		noError(t, err)
		return G.Nodes{parts[0], must(nn.Scale(parts[1], 2)), must(nn.Scale(parts[2], 3))}
	}, func(t *testing.T, results [][]float64, grad []float64) {
		wantClose(t, "the parts", []float64{results[0][9], results[1][9], results[2][9]}, []float64{0, 2, 0}, 0)
		wantClose(t, "the gradient", []float64{grad[9], grad[265], grad[521]}, []float64{1, 2, 3}, 0)
	})
}

func TestLargeConstantsStayApart(t *testing.T) {
	eachRunner(t, func(p *nn.Params) (products G.Nodes) {
		value := tensor.New(tensor.Of(tensor.Float64), tensor.WithShape(40, 40))
		for i := range 2 {
			value.Float64s()[820] = float64(i + 1) // the constant has taken a copy
			products = append(products, must(G.HadamardProd(p.Ones("w", 40, 40), must(nn.Constant(p.Graph(), value)))))
		}
		return products
	}, func(t *testing.T, results [][]float64, grad []float64) {
		wantClose(t, "the middles and the gradient", []float64{results[0][820], results[1][820], grad[820]}, []float64{1, 2, 3}, 0)
	})
}

func TestDrawsAreIndependentAndRenewed(t *testing.T) {
	const size = 20000
	seen := map[float64]bool{}
	eachRunner(t, func(p *nn.Params) G.Nodes {
		w := p.Ones("w", size)
		noise := func(n *G.Node, err error) *G.Node { return must(G.HadamardProd(w, must(n, err))) }
		return G.Nodes{
			must(nn.Dropout(w, 0.2)), must(nn.Dropout(w, 0.2)),
			noise(nn.RandomUniform(p.Graph(), tensor.Float64, 1, 3, size)), noise(nn.RandomNormal(p.Graph(), tensor.Float64, 5, 2, size)),
		}
	}, func(t *testing.T, results [][]float64, grad []float64) {
		sums := make([]float64, size)
		for i, want := range [][]float64{{1, 0.5}, {1, 0.5}, {2, 1 / math.Sqrt(3)}, {5, 2}} {
			mean, deviation := moments(results[i])
			wantClose(t, "a draw's mean and deviation", []float64{mean, deviation}, want, 0.03)
			for j, x := range results[i] {
				sums[j] += x
			}
		}
		wantClose(t, "the gradient, which the same draws make", grad, sums, 1e-12)
		if slices.Equal(results[0], results[1]) {
			t.Error("two dropouts have one mask")
		}
		key := results[3][0] + float64(len(t.Name()))
		if seen[key] {
			t.Error("a run repeated the draws of the one before")
		}
		seen[key] = true
	})
}

func TestAttentionDropsWeights(t *testing.T) {
	// With equal scores and v the identity, the result is the weights.
	const keys = 64
	eachRunner(t, func(p *nn.Params) G.Nodes {
		v := p.Zeros("v", 1, 1, keys, keys)
		for i := range keys {
			v.Value().Data().([]float64)[i*keys+i] = keys
		}
		return G.Nodes{must(nn.Attention(p.Zeros("q", 1, 1, 200, 4), p.Zeros("k", 1, 1, keys, 4), v, nn.AttentionOptions{Dropout: 0.2}))}
	}, func(t *testing.T, results [][]float64, grad []float64) {
		mean, deviation := moments(results[0])
		wantClose(t, "the weights' mean and deviation", []float64{mean, deviation}, []float64{1, 0.5}, 0.03)
		want := make([]float64, keys*keys)
		for i, weight := range results[0] {
			for j := range keys {
				want[i%keys*keys+j] += weight / keys
			}
		}
		wantClose(t, "the gradient of v", grad, want, 1e-12)
	})
}

func TestDropoutIsOffInEvaluation(t *testing.T) {
	p := newParams()
	loss := total(must(nn.Dropout(p.Ones("w", 1001), 0.5)))
	noError(t, machine(t, p.Nodes(), ddp.WithLoss(loss)).Evaluate())
	wantClose(t, "the sum on a machine", floats(loss.Value()), []float64{1001}, 0)
	p = newParams()
	loss = total(must(nn.Dropout(p.Ones("w", 1001), 0.5)))
	noError(t, G.NewTapeMachine(p.Graph(), G.EvalMode()).RunAll())
	wantClose(t, "the sum on a tape", floats(loss.Value()), []float64{1001}, 0)
}

func TestIndicesOutOfRangeFailTheRun(t *testing.T) {
	for name, build := range map[string]func(ids, w *G.Node) (*G.Node, error){
		"Embedding":    nn.Embedding,
		"sliced ids":   func(ids, w *G.Node) (*G.Node, error) { return nn.Embedding(must(nn.Slice(ids, 0, 1, 3)), w) },
		"CrossEntropy": func(ids, w *G.Node) (*G.Node, error) { return nn.CrossEntropy(w, ids, nn.CrossEntropyOptions{}) },
	} {
		for way, runner := range runners {
			t.Run(name+"/"+way, func(t *testing.T) {
				p := newParams()
				ids := array{[]int{3}, true, []float64{0, 1, 7}}.leaf(p.Graph(), tensor.Int, "ids")
				loss := total(must(build(ids, p.Ones("w", 3, 3))))
				wantError(t, runner(t, loss, p.Nodes()).RunAll(), "index 7", "0 to 2")
			})
		}
	}
}

func TestErrorsNameTheShapes(t *testing.T) {
	p := newParams()
	matrix, vector, heads, image := p.Ones("matrix", 2, 3), p.Ones("vector", 4), p.Ones("heads", 1, 3, 2, 5), p.Ones("image", 1, 4, 3, 3)
	ids := G.NewVector(p.Graph(), tensor.Int, G.WithShape(3), G.WithName("ids"))
	single := nn.NewParams(p.Graph(), tensor.Float32, 1).Ones("single", 2, 3)
	refused := func(_ *G.Node, err error) func(...string) {
		return func(mentions ...string) { t.Helper(); wantError(t, err, mentions...) }
	}
	refused(nn.Linear(vector, matrix, nil))("nn.Linear", "[4]", "[2 3]", "[out, in]")
	refused(nn.Linear(matrix, matrix, vector))("[4]", "bias")
	refused(nn.Linear(matrix, single, nil))("float32", "float64")
	refused(nn.Linear(matrix, nil, nil))("operand 1 is nil")
	refused(nn.Linear(matrix, newParams().Ones("stranger", 2, 3), nil))("stranger", "another graph")
	refused(nn.Embedding(matrix, ids))("tensor.Int")
	refused(nn.RMSNorm(matrix, vector, 1e-5))("[2 3]", "[4]")
	refused(nn.LayerNorm(matrix, nil, nil, -1))("epsilon")
	refused(nn.GELU(ids))("int [3]")
	refused(nn.Add(matrix, vector))("3 and 4")
	refused(nn.Reshape(matrix, 4, -1))("[4 -1]")
	refused(nn.Reshape(matrix, -1, -1))("[-1 -1]")
	refused(nn.Reshape(matrix, -2, -3))("[-2 -3]")
	refused(nn.Slice(matrix, 1, 2, 4))("2:4")
	refused(nn.Slice(matrix, 2, 0, 1))("no axis 2")
	refused(nn.Select(matrix, 0, -3))("-3")
	refused(nn.Concat(0, matrix, vector))("axis 0")
	refused(nn.Concat(0))("no operands")
	refused(nn.Dropout(matrix, math.NaN()))("NaN")
	refused(nn.SplitHeads(matrix, 2))("[2 3]")
	refused(nn.Rotary(heads, 1e4))("even")
	refused(nn.Attention(heads, image, image, nn.AttentionOptions{}))("[1 3 2 5]", "[1 4 3 3]")
	refused(nn.Attention(heads, heads, heads, nn.AttentionOptions{Mask: matrix}))("mask", "[2 3]")
	refused(nn.Conv2D(image, image, nil, nn.ConvOptions{Groups: 2}))("channels/2")
	refused(nn.Conv2D(image, image, nil, nn.ConvOptions{Dilation: pair{2, 1}}))("larger")
	refused(nn.Conv2D(image, image, nil, nn.ConvOptions{Stride: pair{-1, 1}}))("negative")
	refused(nn.ConvTranspose2D(image, p.Ones("filter", 4, 1, 2, 2), nil, nn.ConvOptions{OutputPadding: pair{1, 0}}))("output padding")
	refused(nn.AvgPool2D(image, pair{}, pair{}, pair{}))("positive")
	refused(nn.CrossEntropy(matrix, ids, nn.CrossEntropyOptions{}))("[2 3]", "int [3]")
	refused(nn.BCEWithLogits(matrix, matrix, 5))("reduction")
	refused(nn.RandomUniform(p.Graph(), tensor.Float32, 1, 0, 2))("spread")
	refused(nn.Constant(p.Graph(), nil))("dense tensor")
	_, err := nn.Split(matrix, 1, 2)
	wantError(t, err, "2 parts")
	_, _, err = nn.LSTM(p.Ones("sequence", 1, 2, 3), nn.LSTMWeights{Input: matrix, Hidden: matrix}, nn.LSTMState{})
	wantError(t, err, "4·hidden")
}
