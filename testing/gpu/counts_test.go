//go:build gpu

package gpu

import (
	"math"
	"math/rand/v2"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/app/models"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// perStep returns what a steady step adds to each counter. It takes the least
// of a few steps, since now and then one renews the clock or a pinned slab.
func perStep(t *testing.T, step func(), counters ...uintptr) []int {
	t.Helper()
	step()
	least := make([]int, len(counters))
	for run := range 3 {
		before := make([]int, len(counters))
		for i, counter := range counters {
			before[i] = count(counter)
		}
		step()
		for i, counter := range counters {
			if added := count(counter) - before[i]; run == 0 || added < least[i] {
				least[i] = added
			}
		}
	}
	return least
}

func stepOf(t *testing.T, machine *ddp.Machine) func() {
	return func() {
		must(t, machine.RunAll())
		machine.Reset()
	}
}

func TestTheDefaultGPTTakesFewLaunches(t *testing.T) {
	needStandIn(t)
	_, machine := benchmarkMachine(t, models.Config{Name: "gpt"}, ddp.CUDA)
	defer machine.Close()
	got := perStep(t, stepOf(t, machine), launches)[0]
	t.Log(got, "launches")
	if got > 300 {
		t.Errorf("a step takes %d launches", got)
	}
}

func TestRanksCheckAndUpdateABucketInALaunchEach(t *testing.T) {
	needStandIn(t)
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		buckets := 0
		launchesOf := func(stock bool, options ...ddp.Option) int {
			tr := recipe{model: "gpt", stock: stock, options: append(options, ddp.WithBucketCap(3000), ddp.WithFirstBucketCap(3000))}.start(t, group, ddp.CUDA)
			defer tr.Close()
			buckets = len(tr.Plan().Buckets)
			if params := len(tr.graph.Params); buckets < 2 || 4*buckets > params {
				t.Fatalf("%d buckets of %d parameters show nothing", buckets, params)
			}
			return perStep(t, stepOf(t, tr.Machine), launches)[0]
		}
		bare, checked, updated := launchesOf(true, ddp.WithoutFiniteCheck()), launchesOf(true), launchesOf(false)
		const verdict = 2 // from the checks of all buckets
		if checked-bare > buckets+verdict || updated-checked > buckets {
			t.Errorf("%d buckets take %d launches to check and %d to update", buckets, checked-bare, updated-checked)
		}
	})
}

func TestAStepWaitsOnce(t *testing.T) {
	needStandIn(t)
	group, err := allreduce.Default()
	must(t, err)
	for _, r := range []recipe{{model: "gpt"}, {model: "resnet"}, {model: "resnet", stock: true}} {
		tr := r.start(t, group, ddp.CUDA)
		if got := perStep(t, stepOf(t, tr.Machine), waits)[0]; got != 1 {
			t.Errorf("%+v: a step waits %d times", r, got)
		}
		must(t, tr.Close())
	}
	n := &network{nn.NewParams(G.NewGraph(), tensor.Float32, 1), tensor.Float32, rand.New(rand.NewPCG(1, 2))}
	loss := recurrentNetwork(n)
	lazy, err := optim.LazyAdam(0.01)
	must(t, err)
	machine, err := ddp.NewMachine(n.Graph(), n.Nodes(), ddp.WithLoss(loss), ddp.WithOptimizer(lazy), ddp.WithClipNorm(1), ddp.WithDevice(ddp.CUDA))
	must(t, err)
	defer machine.Close()
	if got := perStep(t, stepOf(t, machine), waits)[0]; got != 1 {
		t.Errorf("with lazy Adam, a step waits %d times", got)
	}
}

// tower is a stack of square layers, of which the last is frozen.
type tower struct {
	graph        *G.ExprGraph
	params       G.Nodes
	frozen, loss *G.Node
}

func newTower(width, depth int) *tower {
	m := &tower{graph: G.NewGraph()}
	matrix := func(name string, rows int) *G.Node {
		values := make([]float32, rows*width)
		for i := range values {
			values[i] = float32(math.Sin(float64(i*i+len(m.params))) * 1.4 / math.Sqrt(float64(rows)))
		}
		return G.NewMatrix(m.graph, tensor.Float32, G.WithName(name), G.WithShape(rows, width), G.WithValue(tensor.New(tensor.WithShape(rows, width), tensor.WithBacking(values))))
	}
	x := matrix("x", 64)
	for i := range depth {
		m.params = append(m.params, matrix("w"+string(rune('a'+i)), width))
		x = G.Must(G.Tanh(G.Must(G.Mul(x, m.params[i]))))
	}
	m.frozen = matrix("frozen", width)
	m.loss = G.Must(G.Mean(G.Must(G.Square(G.Must(G.Mul(x, m.frozen))))))
	return m
}

func (m *tower) machine(t *testing.T, options ...ddp.Option) *ddp.Machine {
	t.Helper()
	machine, err := ddp.NewMachine(m.graph, m.params, append(options, ddp.WithLoss(m.loss), ddp.WithFrozen(m.frozen))...)
	must(t, err)
	t.Cleanup(func() { must(t, machine.Close()) })
	return machine
}

func (m *tower) lossAfter(t *testing.T, machine *ddp.Machine) float64 {
	t.Helper()
	must(t, machine.Evaluate())
	return float64(m.loss.Value().Data().(float32))
}

func TestUploadsTravelBesideCompute(t *testing.T) {
	needStandIn(t)
	t.Setenv("STANDIN_SCHEDULE", "slow-upload")
	const width, depth = 128, 3
	m, twin := newTower(width, depth), newTower(width, depth)
	machine, reference := m.machine(t, ddp.WithDevice(ddp.CUDA)), twin.machine(t)
	got := perStep(t, func() {
		for _, model := range []*tower{m, twin} {
			for _, p := range model.params {
				p.Value().Data().([]float32)[0]++
			}
		}
		if got, want := m.lossAfter(t, machine), twin.lossAfter(t, reference); !(math.Abs(got-want) < 1e-5*want) {
			t.Errorf("the loss is %v, but %v on the CPU", got, want)
		}
	}, bytesUpBeside)[0]
	if got != 4*width*width*depth {
		t.Errorf("%d bytes went up on a stream of their own, and not all the weights", got)
	}
}

func TestAFrozenValueIsSentWhenItChanges(t *testing.T) {
	needGPU(t)
	const width = 800 // more than one goroutine hashes
	m := newTower(width, 1)
	machine := m.machine(t, ddp.WithDevice(ddp.CUDA))
	before := m.lossAfter(t, machine)
	if onStandIn() {
		if sent := perStep(t, func() { m.lossAfter(t, machine) }, bytesUp)[0]; sent != 4*width*(width+64) {
			t.Errorf("a run sent %d bytes, and not just the input and the parameter", sent)
		}
	}
	values := m.frozen.Value().Data().([]float32)
	for _, at := range []int{0, len(values) - 1} {
		values[at] += 100
		after := m.lossAfter(t, machine)
		if after == before {
			t.Errorf("the loss stayed at %v when element %d changed", before, at)
		}
		before = after
	}
}

func TestPrecisionRoundsProductsAndOnlyOnRequest(t *testing.T) {
	needGPU(t)
	if _, arch, err := native.Describe(0); err == nil && arch < 80 {
		t.Skip("this GPU has neither TF32 nor bfloat16")
	}
	gradientUnder := func(options ...ddp.Option) []float32 {
		m := newTower(100, 2)
		must(t, m.machine(t, options...).RunAll())
		gradient, err := m.params[0].Grad()
		must(t, err)
		return gradient.Data().([]float32)
	}
	want := gradientUnder(ddp.WithPrecision(ddp.BF16)) // on the CPU, where it changes nothing
	for precision, bounds := range map[ddp.Precision][2]float64{"": {0, 1e-5}, ddp.TF32: {2e-5, 2e-3}, ddp.BF16: {2e-3, 2e-2}} {
		options := []ddp.Option{ddp.WithDevice(ddp.CUDA)}
		if precision != "" {
			options = append(options, ddp.WithPrecision(precision))
		}
		var errors, squares float64
		for i, got := range gradientUnder(options...) {
			errors, squares = errors+math.Pow(float64(got-want[i]), 2), squares+math.Pow(float64(want[i]), 2)
		}
		if off := math.Sqrt(errors / squares); !(bounds[0] <= off && off < bounds[1]) {
			t.Errorf("precision %q: the gradient is off by %.2g, want %v", precision, off, bounds)
		}
	}
}
