package serving

import (
	"errors"
	"math"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

var must = G.Must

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

func isClose(got, want []float64, tolerance float64) bool {
	limit := tolerance * max(1, slices.Max(want), -slices.Min(want))
	return slices.EqualFunc(got, want, func(x, y float64) bool { return math.Abs(x-y) <= limit })
}

func wantClose(t *testing.T, what string, got, want []float64, tolerance float64) {
	t.Helper()
	if !isClose(got, want, tolerance) {
		t.Fatalf("%s: got %.6v, want %.6v", what, got[:min(len(got), 8)], want[:min(len(want), 8)])
	}
}

func floats(v G.Value) (all []float64) {
	single, ok := v.Data().([]float32)
	if !ok {
		return slices.Clone(v.Data().([]float64))
	}
	for _, x := range single {
		all = append(all, float64(x))
	}
	return all
}

func machine(t *testing.T, loss *G.Node, params G.Nodes, opts ...ddp.Option) *ddp.Machine {
	t.Helper()
	vm, err := ddp.NewMachine(loss.Graph(), params, append(opts, ddp.WithLoss(loss), ddp.WithThreads(1))...)
	noError(t, err)
	t.Cleanup(func() { noError(t, vm.Close()) })
	return vm
}

func predictor(t *testing.T, input, output *G.Node, weights ddp.Weights) *ddp.Predictor {
	t.Helper()
	p, err := ddp.NewPredictor(G.Nodes{input}, G.Nodes{output}, weights, ddp.WithThreads(1))
	noError(t, err)
	t.Cleanup(func() { noError(t, p.Close()) })
	return p
}

func predict(t *testing.T, p *ddp.Predictor, input tensor.Tensor) []float64 {
	t.Helper()
	outputs, err := p.Run(input)
	noError(t, err)
	return floats(outputs[0])
}

// classifier is in Gorgonia's own ops, with BatchNorm, dropout and a frozen weight.
type classifier struct {
	x, scores, frozen *G.Node
	params            G.Nodes
}

const classes = 40

func newClassifier(seed uint64, batch int) classifier {
	p := newParams(tensor.Float32, seed)
	c := classifier{x: G.NewTensor(p.Graph(), tensor.Float32, 4, G.WithShape(batch, 2, 4, 4), G.WithName("x"))}
	h := must(G.Conv2d(c.x, p.Normal("filter", 0.3, 4, 2, 3, 3), tensor.Shape{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))
	h, _, _, _, err := G.BatchNorm(h, p.Ones("gain", 1, 4, 1, 1), p.Zeros("bias", 1, 4, 1, 1), 0.5, 1e-5)
	h = must(G.Reshape(must(G.Dropout(must(G.Rectify(must(h, err))), 0.5)), tensor.Shape{batch, 64}))
	h = must(G.Mul(h, p.Normal("hidden", 0.2, 64, 48)))
	c.params, c.frozen = p.Nodes(), p.Normal("head", 0.2, 48, classes)
	c.scores = must(G.Mul(h, c.frozen))
	return c
}

func images(seed uint64, batch int) *tensor.Dense {
	random, pixels := rand.New(rand.NewPCG(seed, 1)), make([]float32, batch*32)
	for i := range pixels {
		pixels[i] = float32(1 + random.NormFloat64())
	}
	return tensor.New(tensor.WithShape(batch, 2, 4, 4), tensor.WithBacking(pixels))
}

func (c classifier) machine(t *testing.T, opts ...ddp.Option) *ddp.Machine {
	t.Helper()
	solver, err := optim.SGD(0.1)
	noError(t, err)
	labels := G.NodeFromAny(c.x.Graph(), tensor.New(tensor.WithBacking([]int{0, 1, 2, 3, 4, 5, 6, 7})), G.WithName("labels"))
	return machine(t, must(nn.CrossEntropy(c.scores, labels, nn.CrossEntropyOptions{})), c.params,
		append(opts, ddp.WithFrozen(c.frozen), ddp.Keep(c.scores), ddp.WithOptimizer(solver))...)
}

// train takes some steps, and returns the machine's own scores for images(0, 8).
func (c classifier) train(t *testing.T, vm *ddp.Machine) []float64 {
	t.Helper()
	for step := range 3 {
		noError(t, G.Let(c.x, images(uint64(1+step+10*vm.Rank()), 8)))
		noError(t, vm.RunAll())
	}
	noError(t, G.Let(c.x, images(0, 8)))
	noError(t, vm.Evaluate())
	return floats(c.scores.Value())
}

func TestEverySourceOfWeightsGivesTheMachinesScores(t *testing.T) {
	c := newClassifier(1, 8)
	vm := c.machine(t)
	want, path := c.train(t, vm), filepath.Join(t.TempDir(), "weights.safetensors")
	noError(t, checkpoint.Save(path, checkpoint.Run{Machine: vm}, nil))
	wantClose(t, "from the nodes", predict(t, predictor(t, c.x, c.scores, nil), images(0, 8)), want, 1e-5)
	for name, weights := range map[string]ddp.Weights{"the machine": vm.Weights(), "a file": checkpoint.Weights(path)} {
		for _, batch := range []int{8, 2} {
			fresh := newClassifier(2, batch)
			wantClose(t, "from "+name, predict(t, predictor(t, fresh.x, fresh.scores, weights), images(0, batch)), want[:batch*classes], 1e-5)
		}
	}
}

func TestServingFromRanks(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		for _, sharded := range []bool{false, true} {
			c, opts := newClassifier(1, 8), []ddp.Option{ddp.WithGroup(group)}
			if sharded {
				opts = append(opts, ddp.WithSharding(ddp.ShardParams))
			}
			vm := c.machine(t, opts...)
			want := c.train(t, vm)
			if sharded || vm.Rank() == 0 { // whole weights need no other rank
				wantClose(t, "the scores", predict(t, predictor(t, c.x, c.scores, vm.Weights()), images(0, 8)), want, 1e-5)
			}
			noError(t, vm.CheckReplicas())
		}
	})
}

func TestRunsSeeOneVersionOfTheWeights(t *testing.T) {
	c := newClassifier(1, 8)
	vm := c.machine(t)
	first := c.train(t, vm)
	p := predictor(t, c.x, c.scores, vm.Weights())
	second := c.train(t, vm)
	if isClose(first, second, 1e-3) {
		t.Fatal("training changed nothing")
	}
	wantClose(t, "before Load", predict(t, p, images(0, 8)), first, 1e-5)
	var running sync.WaitGroup
	for range 6 {
		running.Go(func() {
			for range 30 {
				outputs, err := p.Run(images(0, 8))
				if err != nil || !isClose(floats(outputs[0]), first, 1e-5) && !isClose(floats(outputs[0]), second, 1e-5) {
					t.Errorf("a run gave neither version's scores; its error is %v", err)
					return
				}
			}
		})
	}
	noError(t, p.Load(vm.Weights()))
	running.Wait()
	wantError(t, p.Load(checkpoint.Weights(filepath.Join(t.TempDir(), "missing"))), "missing")
	wantClose(t, "after Load", predict(t, p, images(0, 8)), second, 1e-5)
}

func TestScalarsViewsAndIntegers(t *testing.T) {
	g := G.NewGraph()
	x, scale := G.NewMatrix(g, tensor.Float64, G.WithShape(2, 3), G.WithName("x")), G.NodeFromAny(g, 1.0, G.WithName("scale"))
	ids := G.NewVector(g, tensor.Int, G.WithShape(2), G.WithName("ids"))
	y := must(G.Mul(must(nn.Embedding(ids, x)), scale))
	p, err := ddp.NewPredictor(G.Nodes{x, scale, ids}, G.Nodes{y, must(G.Sum(y)), x, must(nn.Select(ids, 0, 1)), must(G.Gt(x, scale, false))}, nil)
	noError(t, err)
	defer p.Close()
	transposed := tensor.New(tensor.WithShape(3, 2), tensor.WithBacking([]float64{1, 4, 2, 5, 3, 6}))
	noError(t, transposed.T())
	outputs, err := p.Run(transposed, tensor.New(tensor.FromScalar(2.0)), tensor.New(tensor.WithBacking([]int{1, 1})))
	noError(t, err)
	wantClose(t, "the rows", floats(outputs[0]), []float64{8, 10, 12, 8, 10, 12}, 0)
	wantClose(t, "an input as an output", floats(outputs[2]), []float64{1, 2, 3, 4, 5, 6}, 0)
	if outputs[1].ScalarValue() != 60.0 || outputs[3].ScalarValue() != 1 || !slices.Equal(outputs[4].Bools(), []bool{false, false, true, true, true, true}) {
		t.Errorf("the other outputs are %v", outputs)
	}
	_, err = p.Run(transposed, tensor.New(tensor.FromScalar(2.0)), tensor.New(tensor.WithBacking([]int{1, 2})))
	wantError(t, err, "ids", "index 2")
}

func TestOpsOfTheUsersOwnTakeTurns(t *testing.T) {
	var inside atomic.Int32
	double := &zoo.Op{Name: "double", Inputs: 1, Element: func(x []float64) float64 { return 2 * x[0] }, Before: func() error {
		defer inside.Add(-1)
		if inside.Add(1) > 1 {
			return errors.New("two runs are inside the op")
		}
		time.Sleep(time.Millisecond)
		return nil
	}}
	x := G.NewVector(G.NewGraph(), tensor.Float64, G.WithShape(2), G.WithName("x"))
	p := predictor(t, x, must(G.ApplyOp(double, x)), nil)
	var running sync.WaitGroup
	for i := range 8 {
		running.Go(func() {
			outputs, err := p.Run(tensor.New(tensor.WithBacking([]float64{1, float64(i)})))
			if err != nil || !slices.Equal(floats(outputs[0]), []float64{2, float64(2 * i)}) {
				t.Errorf("run %d gives %v and %v", i, outputs, err)
			}
		})
	}
	running.Wait()
}

func TestPredictorRefusesBadInput(t *testing.T) {
	c := newClassifier(1, 8)
	refused := func(_ *ddp.Predictor, err error) func(...string) {
		return func(mentions ...string) { t.Helper(); wantError(t, err, mentions...) }
	}
	refused(ddp.NewPredictor(nil, G.Nodes{c.scores}, nil))(`"x" is not among the inputs`)
	refused(ddp.NewPredictor(G.Nodes{c.x}, nil, nil))("output")
	refused(ddp.NewPredictor(G.Nodes{c.scores}, G.Nodes{c.scores}, nil))("input node")
	refused(ddp.NewPredictor(G.Nodes{newClassifier(1, 8).x}, G.Nodes{c.scores}, nil))("another graph")
	refused(ddp.NewPredictor(G.Nodes{c.x}, G.Nodes{c.scores}, nil, ddp.WithThreads(-1)))("-1")
	other := newParams(tensor.Float32, 1)
	w := other.Ones("w", 2)
	grads, err := G.Grad(must(G.Sum(must(G.Square(w)))), w)
	noError(t, err)
	refused(ddp.NewPredictor(nil, grads, nil))("gradient")
	vm := c.machine(t)
	c.train(t, vm)
	refused(ddp.NewPredictor(nil, G.Nodes{c.scores}, vm.Weights()))(`"x" is data`)
	refused(ddp.NewPredictor(nil, G.Nodes{must(G.Neg(w))}, vm.Weights()))(`no weight "w"`)
	refused(ddp.NewPredictor(nil, G.Nodes{must(G.Neg(other.Ones("head", 2)))}, vm.Weights()))("[48 40]", "[2]")

	p := predictor(t, c.x, c.scores, nil)
	for mention, inputs := range map[string][]tensor.Tensor{
		"given 0": nil, "no value": {nil}, "(2, 2, 4, 4)": {images(0, 2)}, "float64": {tensor.Ones(tensor.Float64, 8, 2, 4, 4)},
	} {
		_, err := p.Run(inputs...)
		wantError(t, err, mention)
	}
	wantError(t, p.Load(nil), "nil")
	noError(t, p.Close())
	_, err = p.Run(images(0, 8))
	wantError(t, err, "closed")
}

// eventually collects garbage until a condition holds.
func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal(what)
		}
		runtime.GC()
	}
}

func TestNeitherTheGraphNorADroppedPredictorStays(t *testing.T) {
	before := runtime.NumGoroutine()
	c := newClassifier(1, 8)
	graph := weak.Make(c.x.Graph())
	p, err := ddp.NewPredictor(G.Nodes{c.x}, G.Nodes{c.scores}, nil, ddp.WithThreads(3))
	noError(t, err)
	eventually(t, "the predictor keeps the graph alive", func() bool { return graph.Value() == nil })
	predict(t, p, images(0, 8))
	eventually(t, "a dropped predictor keeps its threads", func() bool { return runtime.NumGoroutine() <= before })
}
