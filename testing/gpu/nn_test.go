//go:build gpu

package gpu

import (
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// network builds one of the models below, with data that depends on the rank.
type network struct {
	*nn.Params
	dtype  tensor.Dtype
	random *rand.Rand
}

// integers returns an input with values below limit, of which the last is last.
func (n *network) integers(name string, limit, last int, shape ...int) *G.Node {
	values := make([]int, tensor.Shape(shape).TotalSize())
	for i := range values {
		values[i] = n.random.IntN(limit)
	}
	values[len(values)-1] = last
	value := tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values))
	return G.NewTensor(n.Graph(), tensor.Int, len(shape), G.WithName(name), G.WithShape(shape...), G.WithValue(value))
}

func (n *network) weight(name string, shape ...int) *G.Node { return n.Normal(name, 0.4, shape...) }

func (n *network) linear(name string, x *G.Node, out int) *G.Node {
	return G.Must(nn.Linear(x, n.weight(name, out, x.Shape()[x.Dims()-1]), n.weight(name+" bias", out)))
}

func decoder(n *network) *G.Node {
	tokens, table := n.integers("tokens", 11, 0, 3, 7), n.weight("tokens' table", 11, 8)
	x := G.Must(nn.Add(G.Must(nn.Embedding(tokens, table)), G.Must(nn.Embedding(G.Must(nn.Positions(tokens)), n.weight("positions", 7, 8)))))
	x = G.Must(nn.Recompute(x, func(x *G.Node) (*G.Node, error) {
		h := G.Must(nn.RMSNorm(x, n.Ones("gain", 8), 1e-5))
		heads := func(name string, count int) *G.Node { return G.Must(nn.SplitHeads(n.linear(name, h, 2*count), count)) }
		q, k := G.Must(nn.Rotary(heads("q", 4), 100)), G.Must(nn.RotaryWith(heads("k", 2), []float64{0.7}))
		attended := G.Must(nn.Attention(q, k, heads("v", 2), nn.AttentionOptions{Causal: true, Mask: tokens, Dropout: 0.2}))
		return nn.Add(x, G.Must(nn.MergeHeads(attended)))
	}))
	halves, err := nn.Split(n.linear("gate and up", G.Must(nn.LayerNorm(x, n.Ones("norm", 8), n.Zeros("shift", 8), 1e-5)), 16), -1, 2)
	x = G.Must(nn.Dropout(G.Must(nn.Mul(G.Must(nn.SiLU(G.Must(halves[0], err))), G.Must(nn.GELU(halves[1])))), 0.1))
	return G.Must(nn.CrossEntropy(G.Must(nn.Linear(x, table, nil)), n.integers("targets", 11, nn.Ignored, 3, 7), nn.CrossEntropyOptions{Smoothing: 0.1}))
}

func imageNetwork(n *network) *G.Node {
	one, two := [2]int{1, 1}, [2]int{2, 2}
	x := G.Must(nn.Add(G.Must(nn.RandomNormal(n.Graph(), n.dtype, 0, 1, 2, 4, 9, 8)), G.Must(nn.RandomUniform(n.Graph(), n.dtype, -1, 1, 8))))
	x = G.Must(nn.ReLU6(G.Must(nn.Conv2D(x, n.weight("grouped", 6, 2, 3, 3), n.weight("grouped bias", 6), nn.ConvOptions{Groups: 2, Padding: one}))))
	x = G.Must(nn.GELUTanh(G.Must(nn.Conv2D(x, n.weight("depthwise", 6, 1, 3, 2), nil, nn.ConvOptions{Groups: 6, Stride: two, Dilation: [2]int{1, 2}}))))
	x = G.Must(nn.ReLU(G.Must(nn.ConvTranspose2D(x, n.weight("up", 6, 2, 3, 3), n.weight("up bias", 4), nn.ConvOptions{Groups: 2, Stride: two, OutputPadding: one}))))
	x = G.Must(nn.Conv2D(G.Must(nn.AvgPool2D(x, [2]int{3, 3}, two, one)), n.weight("plain", 3, 4, 2, 2), nil, nn.ConvOptions{}))
	return G.Must(nn.BCEWithLogits(G.Must(nn.Scale(G.Must(nn.GlobalAvgPool2D(x)), 0.3)), n.integers("labels", 2, 1, 2, 3), nn.Mean))
}

func recurrentNetwork(n *network) *G.Node {
	x := G.Must(nn.Embedding(n.integers("items", 5000, 0, 2, 5), n.weight(largeTable, 5000, 64)))
	y, last, err := nn.LSTM(x, nn.LSTMWeights{Input: n.weight("input", 12, 64), Hidden: n.weight("hidden", 12, 3), Bias: n.Uniform("bias", 0.3, 12)}, nn.LSTMState{})
	middle := G.Must(nn.Reshape(G.Must(nn.Slice(G.Must(y, err), 1, 1, 3)), 2, -1))
	features := G.Must(nn.Concat(1, middle, G.Must(nn.Select(y, 1, -1)), last.C))
	scales := tensor.New(tensor.WithBacking([]float64{1, 2, 3, 4}))
	if n.dtype == tensor.Float32 {
		scales = tensor.New(tensor.WithBacking([]float32{1, 2, 3, 4}))
	}
	logits := G.Must(nn.Mul(n.linear("head", features, 4), G.Must(nn.Constant(n.Graph(), scales))))
	return G.Must(nn.CrossEntropy(logits, n.integers("classes", 4, 0, 2), nn.CrossEntropyOptions{Reduction: nn.Sum}))
}

const largeTable = "large table"

// Between them, the networks use every function of package nn.
var networks = map[string]func(*network) *G.Node{"decoder": decoder, "images": imageNetwork, "recurrent": recurrentNetwork}

// solvers make an optimizer for some parameters. A large epsilon keeps them from
// magnifying gradients that are only rounding.
var solvers = map[string]func(G.Nodes) (G.Solver, error){
	"groups": func(params G.Nodes) (G.Solver, error) {
		return optim.AdamW(0.02, optim.WithEpsilon(1e-2), optim.WithGroup(params[1:3], optim.WithLearningRate(0.005), optim.WithWeightDecay(0)))
	},
	"lazy":                func(G.Nodes) (G.Solver, error) { return optim.LazyAdam(0.02, optim.WithEpsilon(1e-2)) },
	"Gorgonia's momentum": func(G.Nodes) (G.Solver, error) { return G.NewMomentum(G.WithLearnRate(0.02), G.WithClip(0.3)), nil },
}

// outcome returns the losses of some steps and of an evaluation, and then the weights.
func outcome(t *testing.T, group *allreduce.Group, build func(*network) *G.Node, solve func(G.Nodes) (G.Solver, error), dtype tensor.Dtype, options ...ddp.Option) (numbers []float64) {
	t.Helper()
	n := &network{nn.NewParams(G.NewGraph(), dtype, 1), dtype, rand.New(rand.NewPCG(1, uint64(group.Rank())))}
	loss := build(n)
	solver, err := solve(n.Nodes())
	must(t, err)
	machine, err := ddp.NewMachine(n.Graph(), n.Nodes(), append(options, ddp.WithGroup(group), ddp.WithLoss(loss), ddp.WithSeed(2), ddp.WithOptimizer(solver))...)
	must(t, err)
	defer func() { must(t, machine.Close()) }()
	for _, run := range []func() error{machine.RunAll, machine.RunAll, machine.RunAll, machine.Evaluate} {
		// Other rows each time, so that a lazy update differs from a full one.
		for _, items := range n.Graph().ByName("items") {
			items.Value().Data().([]int)[0] = n.random.IntN(5000)
		}
		must(t, run())
		numbers = append(numbers, zoo.Floats(loss.Value())...)
		machine.Reset()
	}
	must(t, machine.SyncWeights())
	for _, p := range n.Nodes() {
		numbers = append(numbers, zoo.Floats(p.Value())...)
	}
	return numbers
}

func compareNetworks(t *testing.T, group *allreduce.Group, dtype tensor.Dtype, tolerance float64, options ...ddp.Option) {
	t.Helper()
	for _, name := range slices.Sorted(maps.Keys(networks)) {
		for _, solver := range slices.Sorted(maps.Keys(solvers)) {
			build, solve := networks[name], solvers[solver]
			got := outcome(t, group, build, solve, dtype, append(options, ddp.WithDevice(ddp.CUDA))...)
			for i, want := range outcome(t, group, build, solve, dtype, options...) {
				if !(math.Abs(got[i]-want) <= tolerance*max(1, math.Abs(want))) {
					t.Errorf("%s with %s in %v: number %d is %v, but %v on the CPU", name, solver, dtype, i, got[i], want)
					break
				}
			}
		}
	}
}

func TestLayersTrainAsOnTheCPU(t *testing.T) {
	needGPU(t)
	group, err := allreduce.Default()
	must(t, err)
	compareNetworks(t, group, tensor.Float64, 1e-11)
	compareNetworks(t, group, tensor.Float32, 1e-5)
}

func TestRanksTrainLayersAsOnTheCPU(t *testing.T) {
	needGPU(t)
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		compareNetworks(t, group, tensor.Float64, 1e-11, ddp.WithClipNorm(0.5))
		if !testing.Short() {
			compareNetworks(t, group, tensor.Float64, 1e-11, ddp.WithSharding(ddp.ShardParams))
		}
	})
}

func TestRanksTakeDifferentShapesAsOnTheCPU(t *testing.T) {
	needGPU(t)
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		lossesOn := func(on ddp.Device) (losses []float64) {
			params, random := nn.NewParams(G.NewGraph(), tensor.Float64, 1), rand.New(rand.NewPCG(1, uint64(group.Rank())))
			short, long := &network{params, tensor.Float64, random}, &network{params.In(G.NewGraph()), tensor.Float64, random}
			costs := map[*network]*G.Node{}
			for i, n := range []*network{short, long} {
				length := 2 + 300*i
				x := G.Must(nn.Embedding(n.integers("tokens", 11, 0, 2, length), n.weight("table", 11, 8)))
				costs[n] = G.Must(nn.CrossEntropy(n.linear("head", x, 11), n.integers("targets", 11, 0, 2, length), nn.CrossEntropyOptions{}))
			}
			sgd, err := optim.SGD(0.5)
			must(t, err)
			machine, err := ddp.NewMachine(short.Graph(), short.Nodes(), ddp.WithLoss(costs[short]), ddp.WithOptimizer(sgd), ddp.WithDevice(on))
			must(t, err)
			defer func() { must(t, machine.Close()) }()
			must(t, machine.AddGraph(long.Graph(), long.Nodes(), ddp.WithLoss(costs[long])))
			for step := range 5 {
				n := []*network{short, long}[(step+group.Rank())%2]
				must(t, errors.Join(machine.Use(n.Graph()), machine.RunAll()))
				losses = append(losses, zoo.Floats(costs[n].Value())...)
				machine.Reset()
			}
			return losses
		}
		wantClose(t, lossesOn(ddp.CUDA), lossesOn(ddp.CPU))
	})
}
