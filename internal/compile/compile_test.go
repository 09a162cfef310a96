package compile

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/distribute"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// newModel has one square weight in each layer.
func newModel(depth, width int) (m Model) {
	for i := range depth {
		port := ir.NewPort(fmt.Sprint("w", i), prim.Float32, width, width)
		port.Gradient = &program.Buffer{Name: "∇" + port.Buffer.Name, DType: prim.Float32, Len: port.Buffer.Len, Class: program.State}
		m.Params, m.Layers = append(m.Params, &distribute.Param{Name: port.Buffer.Name, Port: port}), append(m.Layers, []int{i})
	}
	return m
}

// chain multiplies a batch by the weights that are listed, or else by all in order.
func chain(m Model, batch int, order ...int) *ir.Graph {
	if order == nil {
		order = ir.Axes(len(m.Params))
	}
	b := ir.NewBuilder()
	h := b.Input(ir.NewPort("x", prim.Float32, batch, m.Params[0].Port.Shape[0]))
	for _, i := range order {
		h = b.Apply(prim.Tanh, b.MatMul(h, b.Input(m.Params[i].Port)))
	}
	loss := b.Reduce(ir.Sum, h, 0, 1)
	b.Op(ir.Loss, loss.Shape, ir.Attrs{}, loss, b.Fill(loss, 1))
	return b.Graph()
}

func settingsFor(rank, world int, sharding distribute.Sharding) Settings {
	s := Settings{Config: distribute.Config{
		DType: prim.Float32, HostMemory: true, Optimizer: true, CheckFinite: true, Sharding: sharding, Resident: sharding != distribute.ShardNone,
	}}
	member := distribute.Member{Rank: rank, Size: world}
	s.Scopes[program.Replicas], s.Scopes[program.Partners], s.Scopes[program.World] = member, distribute.Member{Size: 1}, member
	return s
}

// noisyMeter times at random, and agrees on whatever the first rank to ask had.
type noisyMeter struct {
	random *rand.Rand
	agreed map[string][]float64
}

func newNoisyMeter(random *rand.Rand) noisyMeter { return noisyMeter{random, map[string][]float64{}} }

func (m noisyMeter) Time(p program.Program, costs *cost.Model) error {
	costs.Measured = map[string]float64{}
	for _, in := range p {
		costs.Measured[cost.Signature(in)] = 10 * m.random.Float64() * cost.Estimate(in)
	}
	return nil
}

func (m noisyMeter) Agree(what string, numbers ...*float64) error {
	for i, number := range numbers {
		if i == len(m.agreed[what]) {
			m.agreed[what] = append(m.agreed[what], *number)
		}
		*number = m.agreed[what][i]
	}
	return nil
}

func planned(t *testing.T, m Model, batch int, settings Settings, meter Meter, costs *cost.Model) (*Compiler, *Program) {
	t.Helper()
	c, err := New(chain(m, batch), m, settings)
	if err != nil {
		t.Fatal(err)
	}
	step, err := c.Plan(meter, costs, false)
	if err != nil {
		t.Fatal(err)
	}
	return c, step
}

// Ranks differ in their place, their timings and their batch's size. They share only what the meter agrees on.
func TestRanksAndShapesStartTheSameCollectives(t *testing.T) {
	random, cut := rand.New(rand.NewPCG(9, 10)), 0
	for trial := range 100 {
		world, depth, width, sharding := 2+random.IntN(3), 1+random.IntN(8), 8+random.IntN(300), distribute.Sharding(random.IntN(3))
		link, limit := cost.Network(ir.Axes(world), 1e9*(1+100*random.Float64()), 1e-5*random.Float64()), random.IntN(3)
		meter := newNoisyMeter(random)
		var first *Program
		for rank := range world {
			m, settings, costs := newModel(depth, width), settingsFor(rank, world, sharding), cost.Model{}
			costs.Links[program.World], settings.Schedule.GatherLimit = link, limit
			c, step := planned(t, m, 20+rank, settings, meter, &costs)
			other, err := c.Train(chain(m, 3), false)
			if err != nil {
				t.Fatal(err)
			}
			if rank == 0 {
				first, cut = step, cut+min(1, len(c.Subgraphs)-1)
			}
			for _, p := range []*Program{step, other} {
				if err := SameCollectives(first, p); err != nil {
					t.Fatalf("trial %d, rank %d: %v", trial, rank, err)
				}
			}
			wantAllSentOnce(t, c, step)
		}
	}
	if cut < 50 {
		t.Errorf("only %d of the graphs were cut", cut)
	}
}

func wantAllSentOnce(t *testing.T, c *Compiler, step *Program) {
	t.Helper()
	sent := map[*distribute.Param]int{}
	for _, in := range step.Program {
		if b := step.Carries[in.Collective]; b != nil && in.Op == program.Start && in.Collective.Kind != program.AllGather {
			for _, p := range b.Params {
				sent[p] += min(b.Hi, p.Offset+p.Len()) - max(b.Lo, p.Offset)
			}
		}
	}
	for _, p := range c.Params {
		if sent[p] != p.Len() {
			t.Fatalf("%d of the %d elements of %s are sent", sent[p], p.Len(), p.Name)
		}
	}
}

func TestGraphsThatGatherOtherwiseAreTold(t *testing.T) {
	m, costs := newModel(4, 64), cost.Model{}
	c, step := planned(t, m, 8, settingsFor(0, 2, distribute.ShardParams), newNoisyMeter(rand.New(rand.NewPCG(1, 2))), &costs)
	other, err := c.Train(chain(m, 8, 1, 0, 2, 3), false)
	if err != nil {
		t.Fatal(err)
	}
	if err := SameCollectives(step, other); err == nil || !strings.Contains(err.Error(), `"w0", this one has an all-gather of 4096 elements "w1"`) {
		t.Errorf("got the error %v", err)
	}
}

// Steps are observed under true costs, and predicted from others that are far off.
func TestRealStepsCorrectThePrediction(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for trial := range 40 {
		var believed cost.Model
		believed.Links[program.World] = cost.Network([]int{0, 1}, 1e9*math.Pow(30, random.Float64()), 2e-5)
		_, step := planned(t, newModel(6, 256), 64, settingsFor(0, 2, distribute.ShardNone), newNoisyMeter(random), &believed)
		truth := cost.Model{Pace: 1 + 3*random.Float64(), Links: believed.Links}
		truth.Links[program.World].PerByte *= 0.5 + 1.5*random.Float64()
		want := step.Predict(&truth, nil)
		observed := Observed{Stages: make([]float64, len(step.Stages)), Stalled: want.Stalled}
		for i, in := range step.Program {
			if in.Collective == nil {
				observed.Stages[step.StageAt(i)] += want.Intervals[i].End - want.Intervals[i].Start
			}
		}
		if got := step.Predict(&believed, &observed); math.Abs(got.Step/want.Step-1) > 0.01 || math.Abs(got.Compute/want.Compute-1) > 1e-9 {
			t.Errorf("trial %d: a step of %v with %v of compute, want %v with %v", trial, got.Step, got.Compute, want.Step, want.Compute)
		}
	}
}

func TestForwardKeepsTheCallersPorts(t *testing.T) {
	m, b := newModel(1, 4), ir.NewBuilder()
	result := ir.NewPort("result", prim.Float32, 4, 4)
	b.Store(result, b.MatMul(b.Input(m.Params[0].Port), b.Input(m.Params[0].Port)))
	instrs, err := Forward(b.Graph(), Settings{})
	readsWeight := func(in *program.Instr) bool {
		return in.Op == program.MatMul && in.In[0].Buffer == m.Params[0].Port.Buffer
	}
	if err != nil || !slices.ContainsFunc(instrs, readsWeight) || instrs[len(instrs)-1].Out[0].Buffer != result.Buffer {
		t.Errorf("got %v and\n%v", err, instrs)
	}
}
