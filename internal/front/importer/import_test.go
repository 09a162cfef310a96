package importer_test

import (
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

var must = G.Must

func leaf(g *G.ExprGraph, name string, shape ...int) *G.Node {
	return G.NewTensor(g, tensor.Float32, len(shape), G.WithShape(shape...), G.WithName(name), G.WithInit(G.Ones()))
}

func ok[T any](t *testing.T) func(T, error) T {
	return func(value T, err error) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func analyse(t *testing.T, g *G.ExprGraph, config importer.Config) *importer.Model {
	t.Helper()
	return ok[*importer.Model](t)(importer.Analyse(g, config))
}

func withLoss(t *testing.T, loss *G.Node, params ...*G.Node) *importer.Model {
	t.Helper()
	return analyse(t, loss.Graph(), importer.Config{Loss: loss, Params: params})
}

// imported returns the verified graph's nodes of one op.
func imported(t *testing.T, m *importer.Model, evaluate bool, op ir.Op) []*ir.Node {
	t.Helper()
	g := ok[*ir.Graph](t)(m.Import(evaluate))
	if err := g.Verify(); err != nil {
		t.Fatal(err)
	}
	return slices.DeleteFunc(g.Nodes, func(n *ir.Node) bool { return n.Op != op })
}

func published(m *importer.Model) (nodes G.Nodes) {
	for _, result := range m.Results {
		nodes = append(nodes, result.Node)
	}
	return nodes
}

func wantError(t *testing.T, err error, mention string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), mention) {
		t.Errorf("the error is %v, want one that mentions %q", err, mention)
	}
}

func TestGradLeavesNothingInTheImport(t *testing.T) {
	const want = `v0 f32[2 3] = input x
v1 f32[3 4] = input w
v2 f32[2 4] = matmul v0 v1
v3 f32[2 4] = tanh v2
v4 f32[1 1] = sum v3 axes[0 1]
v5 f32[] = reshape v4
`
	for _, withGrad := range []bool{false, true} {
		g := G.NewGraph()
		x, w := leaf(g, "x", 2, 3), leaf(g, "w", 3, 4)
		config := importer.Config{Params: G.Nodes{w}, Loss: must(G.Sum(must(G.Tanh(must(G.Mul(x, w))))))}
		G.WithName("cost")(config.Loss)
		if withGrad {
			ok[G.Nodes](t)(G.Grad(config.Loss, w))
			config.Loss = nil
		}
		got := ok[*ir.Graph](t)(analyse(t, g, config).Import(false)).String()
		// The rest is the seed, the store of the cost, and the mark of the loss.
		if !strings.HasPrefix(got, want) || strings.Count(got, "\n") != 9 {
			t.Errorf("with Grad %t, the graph is\n%swant\n%s", withGrad, got, want)
		}
	}
}

func TestInputsAreTheOtherLeavesInUse(t *testing.T) {
	g := G.NewGraph()
	x, w, frozen, y := leaf(g, "x", 2), leaf(g, "w", 2), leaf(g, "frozen", 2), leaf(g, "y", 2)
	leaf(g, "unused", 2)
	table := must(nn.Constant(g, tensor.Ones(tensor.Float32, 2)))
	loss := must(G.Sum(must(G.ReduceAdd(G.Nodes{y, x, w, frozen, table, G.NewConstant(float32(2))}))))
	m := analyse(t, g, importer.Config{Loss: loss, Params: G.Nodes{w}, Frozen: G.Nodes{frozen}})
	if len(m.Inputs) != 2 || m.Inputs[0].Node != x || m.Inputs[1].Node != y {
		t.Errorf("the inputs are %+v", m.Inputs)
	}
}

func TestRootsArePublishedButNotGradsLeftovers(t *testing.T) {
	g := G.NewGraph()
	w, x := leaf(g, "w", 2), leaf(g, "x", 2)
	before := must(G.Tanh(x))
	loss := must(G.Sum(must(G.HadamardProd(w, x)))) // Grad also makes the gradient of x, and drops it
	next := must(G.Sub(w, ok[G.Nodes](t)(G.Grad(loss, w))[0]))
	after := must(G.Exp(w))
	m := analyse(t, g, importer.Config{Params: G.Nodes{w}})
	if want := (G.Nodes{loss, before, next, after}); !slices.Equal(published(m), want) {
		t.Fatalf("it publishes %v, want %v", published(m), want)
	}
	if len(imported(t, m, false, ir.GradOf)) != 1 || len(imported(t, m, true, ir.GradOf)) != 0 {
		t.Error("training must take the gradient, and evaluation must not")
	}
	if want := (G.Nodes{loss, next}); !slices.Equal(published(withLoss(t, loss, w)), want) {
		t.Errorf("with a loss given, it must publish %v", want)
	}
}

func TestSubgraphs(t *testing.T) {
	g := G.NewGraph()
	w, other := leaf(g, "w", 2), leaf(g, "other", 2)
	prediction := must(G.Tanh(w))
	first, second := must(G.Sum(prediction)), must(G.Sum(must(G.HadamardProd(other, leaf(g, "labels", 2)))))
	extra := must(G.Exp(w))
	ok[G.Nodes](t)(G.Grad(first, w))
	ok[G.Nodes](t)(G.Grad(second, other))

	m := analyse(t, g.SubgraphRoots(first, extra), importer.Config{Params: G.Nodes{w}})
	if !slices.Equal(m.Losses, G.Nodes{first}) || !slices.Equal(published(m), G.Nodes{first, extra}) || len(m.Inputs) > 0 {
		t.Errorf("the losses are %v, the results %v and the inputs %v", m.Losses, published(m), m.Inputs)
	}
	_, err := importer.Analyse(g, importer.Config{Params: G.Nodes{w}})
	wantError(t, err, "more than one cost")
	_, err = importer.Analyse(g.SubgraphRoots(prediction), importer.Config{Params: G.Nodes{w}})
	wantError(t, err, "NewPredictor")
}

func TestEvaluationDrawsNoDropout(t *testing.T) {
	w := leaf(G.NewGraph(), "w", 4)
	m := withLoss(t, must(G.Sum(must(nn.Dropout(must(G.Dropout(w, 0.5)), 0.5)))), w)
	if draws := imported(t, m, false, ir.Random); len(draws) != 2 || draws[0].Index == draws[1].Index {
		t.Errorf("training draws %v, want two streams", draws)
	}
	if draws := imported(t, m, true, ir.Random); len(draws) > 0 {
		t.Errorf("evaluation draws %v", draws)
	}
}

func TestAScalarIsAConstantUntilItChanges(t *testing.T) {
	g := G.NewGraph()
	w, scale := leaf(g, "w", 2), G.NodeFromAny(g, float32(3), G.WithName("scale"))
	m := withLoss(t, must(G.Sum(must(G.Mul(w, scale)))), w)
	modes := map[string]bool{}
	for _, step := range []struct {
		value  float32
		inputs int
	}{{3, 1}, {3, 1}, {4, 2}, {5, 2}, {3, 2}} {
		ok[int](t)(0, G.Let(scale, step.value))
		ok[int](t)(0, m.Moves(make([]int, m.Slots())))
		modes[string(m.AppendModes(nil))] = true
		if got := len(imported(t, m, false, ir.Input)); got != step.inputs {
			t.Errorf("at %v the graph reads %d inputs, want %d", step.value, got, step.inputs)
		}
	}
	if len(modes) != 2 {
		t.Errorf("it asked for %d programs, want 2", len(modes))
	}
}

func TestSlicesMove(t *testing.T) {
	w := leaf(G.NewGraph(), "w", 10)
	part := must(G.Slice(w, G.S(2, 5)))
	m := withLoss(t, must(G.Sum(part)), w)
	moves, slot := make([]int, m.Slots()), func() int { return imported(t, m, false, ir.Slice)[0].Cuts[0].Slot }
	if slot() != 0 {
		t.Error("a slice that has never moved is not fixed")
	}
	ok[int](t)(0, G.UnsafeLet(part, G.S(6, 9)))
	if err := m.Moves(moves); err != nil || moves[slot()] != 4 {
		t.Errorf("the moves are %v, and the error %v", moves, err)
	}
	ok[int](t)(0, G.UnsafeLet(part, G.S(6, 8)))
	wantError(t, m.Moves(moves), "must keep the node's shape")
}

func TestIndicesAreCheckedForEveryUse(t *testing.T) {
	g := G.NewGraph()
	table, logits := leaf(g, "table", 5, 2), leaf(g, "logits", 2, 3)
	ids := func(name string) *G.Node { return G.NewVector(g, tensor.Int, G.WithShape(2), G.WithName(name)) }
	loss := must(G.ReduceAdd(G.Nodes{
		must(G.Sum(must(nn.Embedding(ids("both"), table)))),
		must(nn.CrossEntropy(logits, ids("both"), nn.CrossEntropyOptions{})), must(nn.CrossEntropy(logits, ids("targets"), nn.CrossEntropyOptions{})),
	}))
	m := withLoss(t, loss, table, logits)
	if hosts := imported(t, m, false, ir.Host); len(hosts) > 0 {
		t.Errorf("inputs are checked in the middle of the run: %v", hosts)
	}
	for index, admitted := range map[int64][2]bool{2: {true, true}, 3: {false, false}, -1: {false, false}, nn.Ignored: {false, true}} {
		for i, input := range m.Inputs {
			if err := input.CheckIndices(prim.Bytes([]int64{0, index})); (err == nil) != admitted[i] {
				t.Errorf("for the index %d in %s, the error is %v", index, input.Name, err)
			}
		}
	}
}

func TestRecomputedBlocksAreNumbered(t *testing.T) {
	w := leaf(G.NewGraph(), "w", 2)
	nested := func(x *G.Node) (*G.Node, error) { return nn.Recompute(must(G.Sin(x)), G.Cos) }
	y := must(G.Exp(must(nn.Recompute(must(nn.Recompute(must(G.Abs(w)), nested)), G.Tanh))))
	var blocks []int
	for _, n := range imported(t, withLoss(t, must(G.Sum(y)), w), false, ir.Apply) {
		blocks = append(blocks, n.Block)
	}
	if want := []int{0, 1, 1, 2, 0}; !slices.Equal(blocks, want) {
		t.Errorf("the blocks are %v, want %v", blocks, want)
	}
}

func normalised(t *testing.T, batch int, name string) (*G.BatchNormOp, *G.ExprGraph, importer.Config) {
	t.Helper()
	g := G.NewGraph()
	params := G.Nodes{leaf(g, name, 1, 2, 1, 1), leaf(g, "bias", 1, 2, 1, 1)}
	y, _, _, op, err := G.BatchNorm(leaf(g, "x", batch, 2, 3, 3), params[0], params[1], 0.1, 1e-5)
	return op, g, importer.Config{Params: params, Loss: must(G.Sum(must(y, err)))}
}

func TestStatisticsOutliveAThaw(t *testing.T) {
	op, g, config := normalised(t, 4, "gain")
	m := analyse(t, g, config)
	set := func(mean float32) {
		ok[int](t)(0, op.SetStats(tensor.New(tensor.WithBacking([]float32{mean, 0})), tensor.Ones(tensor.Float32, 2)))
	}
	want := func(want float32) {
		t.Helper()
		m.KeepStatistics()
		if mean, _ := op.Stats(); mean.Data().([]float32)[0] != want {
			t.Errorf("the mean is %v, want %v", mean, want)
		}
	}
	set(10)
	m.NoteStatistics()
	ok[int](t)(0, op.SetTraining(true))
	want(10)
	set(7)
	want(7)
}

func TestAnotherShapeSharesTheLeaves(t *testing.T) {
	_, g, config := normalised(t, 4, "gain")
	base := analyse(t, g, config)
	_, g, config = normalised(t, 2, "gain")
	config.Base = base
	m, shared := analyse(t, g, config), slices.Concat(base.Params, base.Statistics)
	for _, n := range imported(t, m, false, ir.Input) {
		if leaf := m.LeafOf(n.Port.Buffer); slices.Contains(shared, leaf) == (leaf.Name == "x") {
			t.Errorf("%s must be shared unless it is the data", leaf.Name)
		}
	}
	_, g, config = normalised(t, 2, "scale")
	config.Base = base
	_, err := importer.Analyse(g, config)
	wantError(t, err, `"scale"`)
}
