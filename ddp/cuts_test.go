package ddp_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
	"github.com/lockstep/lockstep/split"
	"github.com/lockstep/lockstep/testing/ddptest"
)

// quickLink makes every layer of a small model worth sending at once.
var quickLink = ddp.WithFixedCosts(cost.Link{Latency: 1e-9, PerByte: 1e-10})

func names(nodes G.Nodes) (list []string) {
	for _, n := range nodes {
		list = append(list, n.Name())
	}
	return list
}

func TestEveryBucketBelongsToItsSubgraph(t *testing.T) {
	for name, opts := range map[string][]ddp.Option{
		"default": nil, "cap": {ddp.WithBucketCap(9000)}, "single": {ddp.WithoutOverlap()}, "prefixes": {ddp.WithBuckets([]string{zoo.GPT(sized(0)).Params[3].Name()})},
		"sharded": {ddp.WithOptimizer(momentum(t)), ddp.WithSharding(ddp.ShardParams)},
	} {
		m := zoo.GPT(sized(0))
		plan, err := ddp.Simulate(m.Graph, m.Params, ddp.Cluster{World: 2, BitsPerSecond: 50e9}, append(opts, ddp.WithLoss(m.Loss), quickLink)...)
		ok(t, err)
		sent := make([][]string, len(plan.Subgraphs))
		for _, b := range plan.Buckets {
			sent[b.Subgraph] = append(sent[b.Subgraph], b.Params...)
		}
		for i, subgraph := range plan.Subgraphs {
			if got, want := slices.Compact(slices.Sorted(slices.Values(sent[i]))), slices.Sorted(slices.Values(names(subgraph.Params))); !slices.Equal(got, want) {
				t.Errorf("%s: the buckets of subgraph %d carry %v, and it has %v", name, i, got, want)
			}
		}
		if single := name == "single"; (len(plan.Subgraphs) == 1) != single {
			t.Errorf("%s: there are %d subgraphs", name, len(plan.Subgraphs))
		}
		layers, err := split.Layers(G.Nodes{m.Loss}, m.Params, nil)
		ok(t, err)
		got, want := split.Join(plan.Subgraphs...), split.Join(layers...)
		if len(got.Nodes) != len(want.Nodes) || name != "prefixes" && !slices.Equal(got.Nodes, want.Nodes) || len(got.Params) != len(m.Params) {
			t.Errorf("%s: the subgraphs do not make up the graph", name)
		}
		if name == "cap" {
			capped, err := split.Graph(G.Nodes{m.Loss}, m.Params, split.Options{Cap: 9000})
			same := func(a, b split.Subgraph) bool {
				return slices.Equal(a.Nodes, b.Nodes) && slices.Equal(a.Params, b.Params) && a.Bytes == b.Bytes
			}
			if err != nil || !slices.EqualFunc(plan.Subgraphs, capped, same) {
				t.Errorf("the cuts at a cap are not those of split.Graph: %v", err)
			}
		}
	}
}

// stages returns the names of a timeline's compute spans, and checks that each
// subgraph's all-reduce starts only once its backward pass has.
func stages(t *testing.T, timeline []ddp.Span) (list []string) {
	t.Helper()
	began, started := map[int]time.Duration{}, 0
	for _, span := range timeline {
		if !span.Comm {
			list, began[span.Subgraph] = append(list, span.Name), span.Start
		} else if span.Subgraph >= 0 {
			started++
			if at, found := began[span.Subgraph]; !found || span.Start < at {
				t.Errorf("%+v does not follow its backward pass in %+v", span, timeline)
			}
		}
	}
	if started != 3 {
		t.Errorf("%d all-reduces name a subgraph in %+v", started, timeline)
	}
	return slices.Compact(list)
}

func TestTimelinesShowTheStagesAndRealStepsCorrectThePlan(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		config := sized(group.Rank())
		config.Batch = 512 // so that every stage outlasts a tick of the clock
		vm := machine(t, zoo.MLP(config), ddp.WithBucketCap(1000), ddp.WithOptimizer(momentum(t)), ddp.WithFixedCosts(cost.Link{Latency: 100}))
		before := vm.Plan()
		train(t, vm, 20)
		after, want := vm.Plan(), []string{"forward", "backward 2", "backward 1", "backward 0", "update"}
		for name, timeline := range map[string][]ddp.Span{"predicted": before.Timeline, "corrected": after.Timeline, "measured": vm.Stats().Timeline} {
			if got := stages(t, timeline); !slices.Equal(got, want) {
				t.Errorf("the %s stages are %v, want %v", name, got, want)
			}
		}
		// No real collective takes 100 seconds.
		if before.Corrected != 0 || after.Corrected != 16 || after.Step > before.Step/10 {
			t.Errorf("%d and then %d steps corrected the prediction, from %v to %v", before.Corrected, after.Corrected, before.Step, after.Step)
		}
	})
}

// gate is the identity, whose gradient passes through another op.
type gate struct{ *zoo.Op }

func (g gate) SymDiff(_ G.Nodes, _, grad *G.Node) (G.Nodes, error) {
	passed, err := G.ApplyOp(g.Slopes[0], grad)
	return G.Nodes{passed}, err
}

// gated returns x×first, through a gate, and then ×head.
func gated(seed int, atGate func() error) *zoo.Model {
	identity := func(x []float64) float64 { return x[0] }
	back := &zoo.Op{Name: "gate's gradient", Inputs: 1, Element: identity, Before: atGate}
	g := G.NewGraph()
	matrix := func(name string, shift int) *G.Node {
		return G.NodeFromAny(g, zoo.Fill(G.Float64, func(i int) float64 { return float64((i+shift)%5) / 8 }, 32, 32), G.WithName(name))
	}
	x, first, head := matrix("x", seed), matrix("first", 1), matrix("head", 2)
	h := G.Must(G.ApplyOp(gate{&zoo.Op{Name: "gate", Inputs: 1, Element: identity, Slopes: []*zoo.Op{back}}}, G.Must(G.Mul(x, first))))
	return &zoo.Model{Graph: g, Params: G.Nodes{first, head}, Loss: G.Must(G.Mean(G.Must(G.Square(G.Must(G.Mul(h, head))))))}
}

// equalsMeanwhile reads memory that the communication thread is writing, on purpose.
//
//go:norace
//go:noinline
func equalsMeanwhile(memory, want []float64) bool {
	for i := range want {
		if memory[i] != want[i] {
			return false
		}
	}
	return true
}

// With no option but costs that are fixed, every rank stops in the first layer's
// backward pass until the head's gradient is the mean over the ranks. Only an
// all-reduce that runs meanwhile can free them.
func TestDefaultCutsOverlapTheBackwardPass(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		var memory, want []float64
		held := false
		m := gated(group.Rank(), func() error {
			held = want != nil
			// The deadline only turns a hang into a failure.
			for deadline := time.Now().Add(25 * time.Second); !equalsMeanwhile(memory, want); time.Sleep(time.Millisecond) {
				if time.Now().After(deadline) {
					return errors.New("the head's gradient was not averaged while the backward pass was held")
				}
			}
			return nil
		})
		vm := machine(t, m, quickLink)
		ok(t, vm.RunAll())
		grad, err := m.Params[1].Grad()
		ok(t, err)
		memory = grad.Data().([]float64)
		want = slices.Clone(memory)
		ok(t, G.NewVanillaSolver(G.WithLearnRate(0)).Step(G.NodesToValueGrads(m.Params))) // zeroes the gradients
		ok(t, vm.RunAll())
		if !held {
			t.Error("the gate never ran")
		}
	})
}

func TestPlanListsWhatIsCostlyAndWhatFallsBack(t *testing.T) {
	m := gated(0, nil)
	plan := machine(t, m, quickLink).Plan()
	if len(plan.Fallbacks) != 2 || !strings.Contains(plan.String(), "1 × gate's gradient") {
		t.Errorf("the fallbacks are %v in\n%v", plan.Fallbacks, plan)
	}
	byTime := func(a, b ddp.Operation) int { return int(b.Time - a.Time) }
	if !slices.IsSortedFunc(plan.Costliest, byTime) || !strings.Contains(plan.Costliest[0].Name, "matmul") || plan.Costliest[0].Count != 2 {
		t.Errorf("the costliest instructions are %v", plan.Costliest)
	}
	plan = machine(t, zoo.GPT(sized(0)), quickLink).Plan()
	if len(plan.Fallbacks) > 0 || strings.Contains(plan.String(), "fallback") {
		t.Errorf("the fallbacks of a model that has none are %v", plan.Fallbacks)
	}
}

func TestRanksOfAHostShareItsPort(t *testing.T) {
	exposed := func(world, perHost int, opts ...ddp.Option) float64 {
		config := sized(0)
		config.Width = 240
		m := zoo.MLP(config)
		plan, err := ddp.Simulate(m.Graph, m.Params, ddp.Cluster{World: world, RanksPerHost: perHost, BitsPerSecond: 1e7},
			append(opts, ddp.WithLoss(m.Loss), ddp.WithOptimizer(momentum(t)), quickLink)...)
		ok(t, err)
		if plan.Hosts != world/perHost {
			t.Errorf("the plan has %d hosts, want %d", plan.Hosts, world/perHost)
		}
		return plan.Exposed.Seconds()
	}
	twoHosts := exposed(2, 1)
	for name, c := range map[string]struct{ got, least, most float64 }{
		"8 ranks on 2 hosts": {exposed(8, 4), 0.95, 1.05},
		"8 ranks on 8 hosts": {exposed(8, 1), 1.7, 1.8},
		"8 ranks on 1 host":  {exposed(8, 8), 0, 0.01},
		"sharded":            {exposed(8, 4, ddp.WithSharding(ddp.ShardParams)), 1.4, 2.2},
		"hybrid":             {exposed(8, 4, ddp.WithSharding(ddp.ShardParams), ddp.WithHybridSharding()), 0.95, 1.1},
	} {
		if ratio := c.got / twoHosts; ratio < c.least || ratio > c.most {
			t.Errorf("%s: %.2f times the wire time of 2 ranks on 2 hosts, want %v to %v", name, ratio, c.least, c.most)
		}
	}
}

func TestOneVariableDumpsEveryStage(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "new")
	t.Setenv("DDP_DUMP", folder)
	_, err := simulate(t, 2, ddp.WithOptimizer(momentum(t)), ddp.WithSharding(ddp.ShardOptimizer))
	ok(t, err)
	text, err := os.ReadFile(filepath.Join(folder, "rank0.txt"))
	ok(t, err)
	rest := string(text)
	for _, title := range []string{
		"imported graph", "after the pass differentiate", "after lowering", "after the rewrite plain step", "after the rewrite sharded optimizer", "final program",
	} {
		var found bool
		_, rest, found = strings.Cut(rest, fmt.Sprintf("== %s ==\n", title))
		if !found {
			t.Fatalf("%q is missing, or out of order", title)
		}
	}
	if !strings.Contains(rest, "reduce-scatter bucket 0") {
		t.Errorf("the final program is\n%s", rest)
	}
	t.Setenv("DDP_DUMP", filepath.Join(folder, "rank0.txt"))
	_, err = simulate(t, 2)
	wantError(t, err, "DDP_DUMP must name a folder")
}

func TestActivationLimitLowersMemoryAndKeepsTheBits(t *testing.T) {
	ddptest.Run(t, 2, func(t *testing.T, group *allreduce.Group) {
		config := sized(group.Rank())
		config.Depth, config.Batch = 16, 256
		const layer = 256 * 24 * 8
		plain := zoo.MLP(config)
		plainVM := machine(t, plain, ddp.WithOptimizer(momentum(t)), quickLink)
		train(t, plainVM, 3)
		for _, sharding := range []ddp.Sharding{ddp.ShardNone, ddp.ShardParams} {
			limited := zoo.MLP(config)
			vm := machine(t, limited, ddp.WithOptimizer(momentum(t)), quickLink, ddp.WithSharding(sharding), ddp.WithActivationLimit(11*layer))
			train(t, vm, 3)
			wantClose(t, limited.Params, plain.Params, 0)
			if plan := vm.Plan(); plan.PeakMemory > plainVM.Plan().PeakMemory-5*layer || len(plan.Subgraphs) < 4 {
				t.Errorf("against a peak of %d bytes without the limit, the plan is\n%v", plainVM.Plan().PeakMemory, plan)
			}
		}
	})
}
