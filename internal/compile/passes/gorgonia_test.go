package passes_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/lower"
	"github.com/lockstep/lockstep/internal/compile/passes"
	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/program"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const batch, heads, length, width = 3, 2, 20, 8

var must = G.Must

// author writes a transformer block in plain Gorgonia ops, in a way that its seed
// chooses. Seed 0 is the usual way.
type author struct {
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

func (a *author) input(shape ...int) *G.Node {
	return G.NewTensor(a.graph, tensor.Float32, len(shape), G.WithShape(shape...), a.name(), G.WithInit(G.Ones()))
}

func (a *author) param(shape ...int) *G.Node {
	a.params = append(a.params, a.input(shape...))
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
	rows := []int{batch * length}
	if a.choice(2) == 1 {
		rows = []int{batch, length}
		x = reshape(x, batch, length, width)
	}
	last := []byte{byte(len(rows))}
	mean := func(x *G.Node) *G.Node {
		if a.choice(2) == 1 {
			return reshape(a.scale(must(G.Sum(x, len(rows))), 1.0/width), append(rows, 1)...)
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
	scores = must(G.BroadcastAdd(scores, a.input(1, length, length), nil, []byte{0}))
	switch a.choice(4) {
	case 1:
		return must(G.BroadcastAdd(scores, a.input(batch*heads, 1, length), nil, []byte{1}))
	case 2:
		padding := a.scale(must(G.Sub(a.number(1), a.input(batch, 1, 1, length))), -1e9)
		return reshape(must(G.BroadcastAdd(reshape(scores, batch, heads, length, length), padding, nil, []byte{1, 2})), batch*heads, length, length)
	case 3:
		return must(G.BroadcastAdd(scores, a.scale(must(G.Eq(a.input(batch*heads, 1, length), a.number(0), true)), -1e4), nil, []byte{1}))
	}
	return scores
}

func (a *author) attend(x *G.Node) *G.Node {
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

func block(t *testing.T, seed uint64) program.Program {
	t.Helper()
	a := &author{graph: G.NewGraph()}
	if seed > 0 {
		a.random = rand.New(rand.NewPCG(seed, 0))
	}
	x := a.param(batch*length, width)
	x = must(G.Add(x, must(G.Mul(a.attend(a.norm(x, true)), a.param(width, width)))))
	x = must(G.Add(x, must(G.Mul(a.gelu(must(G.Mul(a.norm(x, false), a.param(width, width)))), a.param(width, width)))))
	model, err := importer.Analyse(a.graph, importer.Config{Params: a.params, Loss: must(G.Mean(must(G.Square(x)))), Replicas: 1})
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
		if in.Op != program.Map || in.Out[0].Count() >= batch*length*width {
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
