package ops

import (
	"hash"
	"hash/fnv"
	"math"
	"slices"

	"github.com/chewxy/hm"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

var (
	hypot = &zoo.Op{Name: "hypot", Inputs: 2,
		Element: func(x []float64) float64 { return math.Hypot(x[0], x[1]) },
		Slopes: []*zoo.Op{
			{Name: "hypot'a", Inputs: 2, Element: func(x []float64) float64 { return x[0] / math.Hypot(x[0], x[1]) }},
			{Name: "hypot'b", Inputs: 2, Element: func(x []float64) float64 { return x[1] / math.Hypot(x[0], x[1]) }},
		},
	}

	userUnary  = unary(func(a *G.Node) (*G.Node, error) { return G.ApplyOp(zoo.Softsign, a) }, func(x float64) float64 { return x / (1 + math.Abs(x)) })
	userBinary = binary(func(a, b *G.Node) (*G.Node, error) { return G.ApplyOp(hypot, a, b) }, math.Hypot)
)

var userCases = []opCase{
	{"user op", shapes{matrix}, userUnary},
	{"user op of a scalar", shapes{scalar}, userUnary},
	{"user op twice", shapes{cube}, userUnary.then(tanh).then(userUnary)},
	{"user op of a view", shapes{cube}, transpose(2, 0, 1).then(slice(G.S(1, 3))).then(userUnary)},
	{"user op of two inputs", shapes{matrix, matrix}, userBinary},
	{"user op of one input twice", shapes{matrix}, unary(func(a *G.Node) (*G.Node, error) { return G.ApplyOp(hypot, a, a) }, func(x float64) float64 { return math.Hypot(x, x) })},
	{"user op that overwrites its input", shapes{matrix}, gating(unary(func(a *G.Node) (*G.Node, error) { return G.ApplyOp(negateInPlace{}, a) }, func(x float64) float64 { return -x }))},
}

// negateInPlace returns its input, overwritten, as it says it will.
type negateInPlace struct{}

func (negateInPlace) Arity() int              { return 1 }
func (negateInPlace) Type() hm.Type           { return hm.NewFnType(hm.TypeVariable('a'), hm.TypeVariable('a')) }
func (negateInPlace) ReturnsPtr() bool        { return true }
func (negateInPlace) CallsExtern() bool       { return false }
func (negateInPlace) OverwritesInput() int    { return 0 }
func (negateInPlace) DiffWRT(int) []bool      { return []bool{true} }
func (negateInPlace) String() string          { return "negateInPlace" }
func (o negateInPlace) WriteHash(h hash.Hash) { h.Write([]byte(o.String())) }
func (o negateInPlace) Hashcode() uint32      { h := fnv.New32a(); o.WriteHash(h); return h.Sum32() }

func (negateInPlace) InferShape(in ...G.DimSizer) (tensor.Shape, error) {
	return slices.Clone(in[0].(tensor.Shape)), nil
}

func (negateInPlace) Do(in ...G.Value) (G.Value, error) {
	return tensor.Neg(in[0].(tensor.Tensor), tensor.UseUnsafe())
}

func (o negateInPlace) SymDiff(_ G.Nodes, _, grad *G.Node) (G.Nodes, error) {
	negated, err := G.ApplyOp(o, grad)
	return G.Nodes{negated}, err
}
