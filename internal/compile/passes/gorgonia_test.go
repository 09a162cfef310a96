package passes_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/compile/passes"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/program"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

type size struct{ batch, heads, length, width int }

var small = size{3, 2, 20, 8}

var must = G.Must

// author writes a transformer block in plain Gorgonia ops, in a way that its seed
// chooses. Seed 0 is the usual way.
type author struct {
	size
	graph  *G.ExprGraph
	params G.Nodes
	random *rand.Rand
	leaves int
}

func (a *author) choice(n int) int {
	if a.random == nil {
		return 0
	}
	return a.random.IntN(n)
}

func (a *author) name() G.NodeConsOpt {
	a.leaves++
	return G.WithName(fmt.Sprint("leaf", a.leaves))
}

func (a *author) leaf(value func(i int) float64, shape ...int) *G.Node {
	values := make([]float32, tensor.Shape(shape).TotalSize())
	for i := range values {
		values[i] = float32(value(i))
	}
	return G.NodeFromAny(a.graph, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)), a.name())
}

func (a *author) input(value float64, shape ...int) *G.Node {
	return a.leaf(func(int) float64 { return value }, shape...)
}

func (a *author) param(shape ...int) *G.Node {
	a.params = append(a.params, a.leaf(func(i int) float64 { return math.Sin(float64(i*i+a.leaves)) / 8 }, shape...))
	return a.params[len(a.params)-1]
}

func (a *author) number(x float64) *G.Node {
	if a.choice(2) == 1 {
		return G.NewScalar(a.graph, tensor.Float32, a.name(), G.WithValue(float32(x)))
	}
	return G.NewConstant(float32(x))
}

func (a *author) scale(x *G.Node, by float64) *G.Node {
	switch a.choice(3) {
	case 1:
		return must(G.Div(x, a.number(1/by)))
	case 2:
		return must(G.HadamardProd(a.number(by), x))
	}
	return must(G.Mul(x, a.number(by)))
}

func (a *author) square(x *G.Node) *G.Node {
	switch a.choice(3) {
	case 1:
		return must(G.HadamardProd(x, x))
	case 2:
		return must(G.Pow(x, a.number(2)))
	}
	return must(G.Square(x))
}

func reshape(x *G.Node, shape ...int) *G.Node { return must(G.Reshape(x, shape)) }

func (a *author) norm(x *G.Node, centre bool) *G.Node {
	batch, length, width := a.batch, a.length, a.width
	rows := []int{batch * length}
	if a.choice(2) == 1 {
		rows = []int{batch, length}
		x = reshape(x, batch, length, width)
	}
	last := []byte{byte(len(rows))}
	mean := func(x *G.Node) *G.Node {
		if a.choice(2) == 1 {
			return reshape(a.scale(must(G.Sum(x, len(rows))), 1/float64(width)), append(rows, 1)...)
		}
		return reshape(must(G.Mean(x, len(rows))), append(rows, 1)...)
	}
	variance := mean(a.square(x))
	if centre {
		average := mean(x)
		x = must(G.BroadcastSub(x, average, nil, last))
		variance = []*G.Node{mean(a.square(x)), must(G.Sub(variance, a.square(average)))}[a.choice(2)]
	}
	padded := must(G.Add(variance, a.number(1e-5)))
	if a.choice(2) == 1 {
		x = must(G.BroadcastHadamardProd(x, must(G.InverseSqrt(padded)), nil, last))
	} else {
		x = must(G.BroadcastHadamardDiv(x, must(G.Sqrt(padded)), nil, last))
	}
	if len(rows) == 2 && a.choice(2) == 1 {
		return reshape(must(G.BroadcastHadamardProd(x, a.param(1, 1, width), nil, []byte{0, 1})), batch*length, width)
	}
	return must(G.BroadcastHadamardProd(reshape(x, batch*length, width), a.param(1, width), nil, []byte{0}))
}

func (a *author) gelu(x *G.Node) *G.Node {
	cube := []*G.Node{must(G.Cube(x)), must(G.Pow(x, a.number(3))), must(G.HadamardProd(a.square(x), x))}[a.choice(3)]
	inner := a.scale(must(G.Add(x, a.scale(cube, 0.044715))), []float64{math.Sqrt(2 / math.Pi), 0.797885}[a.choice(2)])
	return must(G.HadamardProd(a.scale(x, 0.5), must(G.Add(a.number(1), must(G.Tanh(inner))))))
}

func (a *author) masked(scores *G.Node) *G.Node {
	batch, heads, length := a.batch, a.heads, a.length
	future := a.leaf(func(i int) float64 { return -1e9 * float64(min(max(i%length-i/length, 0), 1)) }, 1, length, length)
	scores = must(G.BroadcastAdd(scores, future, nil, []byte{0}))
	switch a.choice(4) {
	case 1:
		return must(G.BroadcastAdd(scores, a.input(0, batch*heads, 1, length), nil, []byte{1}))
	case 2:
		padding := a.scale(must(G.Sub(a.number(1), a.input(1, batch, 1, 1, length))), -1e9)
		return reshape(must(G.BroadcastAdd(reshape(scores, batch, heads, length, length), padding, nil, []byte{1, 2})), batch*heads, length, length)
	case 3:
		return must(G.BroadcastAdd(scores, a.scale(must(G.Eq(a.input(1, batch*heads, 1, length), a.number(0), true)), -1e4), nil, []byte{1}))
	}
	return scores
}

func (a *author) attend(x *G.Node) *G.Node {
	batch, heads, length, width := a.batch, a.heads, a.length, a.width
	project := func() *G.Node {
		split := reshape(must(G.Mul(x, a.param(width, width))), batch, length, heads, width/heads)
		return reshape(must(G.Transpose(split, 0, 2, 1, 3)), batch*heads, length, width/heads)
	}
	q, k, v := project(), project(), project()
	scores := must(G.BatchedMatMul(q, must(G.Transpose(k, 0, 2, 1))))
	if a.choice(2) == 1 {
		scores = must(G.BatchedMatMul(q, k, false, true))
	}
	scores = []*G.Node{a.masked(a.scale(scores, 0.3)), a.scale(a.masked(scores), 0.3)}[a.choice(2)]
	if a.choice(2) == 1 {
		scores = reshape(scores, batch*heads*length, length)
	}
	weights := must(G.SoftMax(scores))
	if a.choice(2) == 1 {
		weights = must(G.Dropout(weights, 0.1))
	}
	mixed := reshape(must(G.BatchedMatMul(reshape(weights, batch*heads, length, length), v)), batch, heads, length, width/heads)
	return reshape(must(G.Transpose(mixed, 0, 2, 1, 3)), batch*length, width)
}

// write returns a block and its loss.
func write(s size, seed uint64) (*author, *G.Node) {
	a, width := &author{size: s, graph: G.NewGraph()}, s.width
	if seed > 0 {
		a.random = rand.New(rand.NewPCG(seed, 0))
	}
	x := a.param(s.batch*s.length, width)
	x = must(G.Add(x, must(G.Mul(a.attend(a.norm(x, true)), a.param(width, width)))))
	x = must(G.Add(x, must(G.Mul(a.gelu(must(G.Mul(a.norm(x, false), a.param(width, width)))), a.param(width, width)))))
	return a, must(G.Mean(must(G.Square(x))))
}

func block(t *testing.T, seed uint64) program.Program {
	t.Helper()
	a, loss := write(small, seed)
	model, err := importer.Analyse(a.graph, importer.Config{Params: a.params, Loss: loss, Replicas: 1})
	if err != nil {
		t.Fatal(err)
	}
	g, err := model.Import(false)
	if err == nil {
		g, err = passes.Run(g, passes.Options{FuseAttention: true})
	}
	if err != nil {
		t.Fatal(err)
	}
	p, err := lower.Lower(g)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// largeKernels counts those that walk at least an activation's worth of points.
func largeKernels(p program.Program) (count int) {
	for _, in := range p {
		if in.Op != program.Map || in.Out[0].Count() >= small.batch*small.length*small.width {
			count++
		}
	}
	return count
}

func TestAGorgoniaBlockTakesNoMoreKernelsInAnySpelling(t *testing.T) {
	usual := block(t, 0)
	for seed := range uint64(60) {
		if p := block(t, seed); largeKernels(p) > largeKernels(usual) {
			t.Fatalf("seed %d: %d kernels, against %d:\n%v\n%v", seed, largeKernels(p), largeKernels(usual), p, usual)
		}
	}
}

// BenchmarkSpellings takes steps of the usual block and a respelled one in turns,
// and reports the median and the worst of their ratios over 40 spellings.
func BenchmarkSpellings(b *testing.B) {
	for _, s := range []size{{8, 4, 128, 256}, {2, 4, 512, 128}, {32, 4, 32, 64}} {
		b.Run(fmt.Sprintf("batch=%d/length=%d/width=%d", s.batch, s.length, s.width), func(b *testing.B) {
			var ratios []float64
			for b.Loop() {
				for seed := range uint64(40) {
					ratios = append(ratios, againstUsual(b, s, seed+1))
				}
			}
			slices.Sort(ratios)
			b.ReportMetric(ratios[len(ratios)/2], "median")
			b.ReportMetric(ratios[len(ratios)-1], "worst")
		})
	}
}

func againstUsual(b *testing.B, s size, seed uint64) float64 {
	var machines []*ddp.Machine
	for _, seed := range []uint64{0, seed} {
		a, loss := write(s, seed)
		vm, err := ddp.NewMachine(a.graph, a.params, ddp.WithLoss(loss), ddp.WithThreads(1))
		if err != nil {
			b.Fatal(err)
		}
		defer vm.Close()
		machines = append(machines, vm)
	}
	ratios := make([]float64, 15)
	for turn := range ratios {
		var took [2]float64
		for i, vm := range machines {
			began := time.Now()
			if err := vm.RunAll(); err != nil {
				b.Fatal(err)
			}
			took[i] = time.Since(began).Seconds()
			vm.Reset()
		}
		ratios[turn] = took[1] / took[0]
	}
	slices.Sort(ratios)
	return ratios[len(ratios)/2]
}
