package importer_test

import (
	"fmt"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/internal/front/importer"
)

// recipe is what one rank builds.
type recipe struct {
	batch, rank, axis, column, ownColumn        int
	swapped, otherWeight                        bool
	temperature, rate, ownRate, class, ownClass float32
	factor, fill                                float32
}

func (r recipe) model(t *testing.T) *importer.Model {
	t.Helper()
	g := G.NewGraph()
	first, second, bias := leaf(g, "first", 6, 6), leaf(g, "second", 6, 6), leaf(g, "bias", 1, 4)
	rows := must(G.Slice(leaf(g, fmt.Sprint("data of ", r.rank), 100, 6), G.S(r.rank*r.batch, (r.rank+1)*r.batch)))
	x := must(G.Reshape(rows, tensor.Shape{r.batch, 6}))
	a, b := must(G.Mul(x, first)), must(G.Tanh(must(G.Mul(x, second))))
	if r.swapped {
		a, b = b, a
	}
	h := must(G.Mul(must(G.Sub(a, b)), map[bool]*G.Node{false: first, true: second}[r.otherWeight]))
	h = must(nn.Slice(must(G.Slice(h, nil, G.S(r.column, r.column+5))), -1, r.ownColumn, r.ownColumn+4))
	h = must(G.BroadcastAdd(must(G.Reshape(h, tensor.Shape{r.batch, 4})), bias, nil, []byte{0}))
	h = must(nn.Dropout(must(G.Dropout(must(G.Div(h, G.NewConstant(r.temperature))), float64(r.rate))), float64(r.ownRate)))
	h = must(nn.Mul(must(G.SoftMax(h, r.axis)), G.NewConstant(tensor.New(tensor.WithBacking([]float32{1, 2, 3, r.class})))))
	h = must(nn.Mul(h, must(nn.Constant(g, tensor.New(tensor.WithBacking([]float32{1, 2, 3, r.ownClass}))))))
	h = must(G.Add(h, G.NewConstant(tensor.New(tensor.WithShape(r.batch, 4), tensor.WithBacking(slices.Repeat([]float32{r.fill}, 4*r.batch))))))
	h = must(nn.Scale(must(nn.Scale(h, float64(r.factor))), 1/float64(4*r.batch)))
	loss := must(G.Add(must(G.Mean(h)), must(G.Mul(must(G.Sum(must(G.Square(h)))), G.NewConstant(1/float32(r.batch))))))
	return withLoss(t, loss, first, second, bias)
}

func difference(t *testing.T, rank0, rank1 recipe) error {
	t.Helper()
	theirs, ours := rank0.model(t), rank1.model(t)
	if !slices.Equal(ours.Structure(), theirs.Structure()) {
		return fmt.Errorf("the structures are %q and %q", ours.Structure(), theirs.Structure())
	}
	return ours.CompareFigures(ok[[]byte](t)(theirs.Figures()))
}

func TestRanksAgreeOnAllButTheirBatches(t *testing.T) {
	usual := recipe{batch: 4, axis: 1, temperature: 0.5, rate: 0.1, ownRate: 0.1, class: 4, ownClass: 4, factor: 3, fill: 1}
	for _, batch := range []int{4, 1, 2, 6, 7} {
		other := usual
		other.rank, other.batch = 1, batch
		if err := difference(t, usual, other); err != nil {
			t.Errorf("a false alarm for a batch of %d: %v", batch, err)
		}
		for name, change := range map[string]func(*recipe){
			"the order of operands": func(r *recipe) { r.swapped = true },
			"which weight is used":  func(r *recipe) { r.otherWeight = true },
			"an axis":               func(r *recipe) { r.axis = 0 },
			"a dropout rate":        func(r *recipe) { r.rate = 0.2 },
			"nn's dropout rate":     func(r *recipe) { r.ownRate = 0.2 },
			"a scalar constant":     func(r *recipe) { r.temperature = 0.7 },
			"a factor":              func(r *recipe) { r.factor = 3.1 },
			"a constant tensor":     func(r *recipe) { r.class = 5 },
			"nn's constant tensor":  func(r *recipe) { r.ownClass = 5 },
			"a filled tensor":       func(r *recipe) { r.fill = 0.9 },
			"a slice's bounds":      func(r *recipe) { r.column = 1 },
			"nn's slice's bounds":   func(r *recipe) { r.ownColumn = 1 },
		} {
			changed := other
			change(&changed)
			if difference(t, usual, changed) == nil && batch > 1 {
				t.Errorf("with a batch of %d, a change in %s passes", batch, name)
			}
		}
	}
}
