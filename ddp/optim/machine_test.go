package optim_test

import (
	"math"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wave(phase float64, shape ...int) *tensor.Dense {
	return zoo.Fill(tensor.Float64, func(i int) float64 { return 0.3 * math.Sin(phase+1.3*float64(i*i%31)) }, shape...)
}

// net is gain·tanh(x·first + bias)·second. Its matrices are large enough to be sharded.
type net struct {
	t                            *testing.T
	x, first, bias, second, gain *G.Node
	params                       G.Nodes
	loss                         *G.Node
	vm                           *ddp.Machine
}

func newNet(t *testing.T) *net {
	g := G.NewGraph()
	leaf := func(name string, value *tensor.Dense) *G.Node { return G.NodeFromAny(g, value, G.WithName(name)) }
	n := &net{
		t: t, x: leaf("x", wave(0, 3, 20)), gain: G.NodeFromAny(g, 1.5, G.WithName("gain")),
		first: leaf("first", wave(1, 20, 40)), bias: leaf("bias", wave(2, 1, 40)), second: leaf("second", wave(3, 40, 20)),
	}
	n.params = G.Nodes{n.first, n.bias, n.second, n.gain}
	hidden := G.Must(G.Tanh(G.Must(G.BroadcastAdd(G.Must(G.Mul(n.x, n.first)), n.bias, nil, []byte{0}))))
	n.loss = G.Must(G.Sum(G.Must(G.Square(G.Must(G.Sub(G.Must(G.Mul(G.Must(G.Mul(hidden, n.second)), n.gain)), n.x))))))
	return n
}

func (n *net) tryStart(opts ...ddp.Option) (err error) {
	n.vm, err = ddp.NewMachine(n.x.Graph(), n.params, append(opts, ddp.WithLoss(n.loss))...)
	if err == nil {
		vm := n.vm
		n.t.Cleanup(func() { ok(n.t, vm.Close()) })
	}
	return err
}

func (n *net) start(opts ...ddp.Option) *net {
	n.t.Helper()
	ok(n.t, n.tryStart(opts...))
	return n
}

// run makes a step's gradients, from a batch of this rank's own.
func (n *net) run(step int) {
	n.t.Helper()
	copy(n.x.Value().(*tensor.Dense).Raw, wave(float64(10*step+n.vm.Rank()), 3, 20).Raw)
	ok(n.t, n.vm.RunAll())
}

func (n *net) step(solver G.Solver, params ...*G.Node) {
	n.t.Helper()
	ok(n.t, solver.Step(G.NodesToValueGrads(params)))
}

func (n *net) wantWeightsOf(other *net, what string, tolerance float64) {
	n.t.Helper()
	ok(n.t, n.vm.SyncWeights())
	ok(n.t, other.vm.SyncWeights())
	for i, param := range n.params {
		wantValues(n.t, what+": "+param.Name(), param.Value(), zoo.Floats(other.params[i].Value()), tolerance)
	}
}

var shardings = []ddp.Sharding{ddp.ShardNone, ddp.ShardOptimizer, ddp.ShardParams}
