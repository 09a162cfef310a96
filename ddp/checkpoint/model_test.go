package checkpoint_test

import (
	"math"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// net is gain·tanh(x·body)·head, whose batch changes with the step and the rank.
// The two matrices have one shape, so that only their names tell them apart.
type net struct {
	t                   *testing.T
	x, body, head, gain *G.Node
	params              G.Nodes
	loss                *G.Node
	vm                  *ddp.Machine
}

func wave(phase float64, shape ...int) *tensor.Dense {
	return zoo.Fill(tensor.Float64, func(i int) float64 { return math.Sin(phase + 1.3*float64(i*i%17)) }, shape...)
}

func newNet(t *testing.T, seed float64) *net {
	g := G.NewGraph()
	n := &net{t: t, x: G.NodeFromAny(g, wave(0, 3, 4), G.WithName("x"))}
	n.body, n.head = G.NodeFromAny(g, wave(seed, 4, 4), G.WithName("body")), G.NodeFromAny(g, wave(seed+1, 4, 4), G.WithName("head"))
	n.gain = G.NodeFromAny(g, 1+seed, G.WithName("gain"))
	n.params = G.Nodes{n.body, n.head, n.gain}
	output := G.Must(G.Mul(G.Must(G.Tanh(G.Must(G.Mul(n.x, n.body)))), n.head))
	n.loss = G.Must(G.Mean(G.Must(G.Square(G.Must(G.Sub(G.Must(G.Mul(output, n.gain)), n.x))))))
	return n
}

func (n *net) start(opts ...ddp.Option) *net {
	n.t.Helper()
	var err error
	n.vm, err = ddp.NewMachine(n.x.Graph(), n.params, append(opts, ddp.WithLoss(n.loss))...)
	ok(n.t, err)
	n.t.Cleanup(func() { ok(n.t, n.vm.Close()) })
	return n
}

// update is a solver and the parameters that it steps.
type update struct {
	solver G.Solver
	params G.Nodes
}

func (n *net) step(step int, updates ...update) error {
	copy(n.x.Value().(*tensor.Dense).Raw, wave(float64(10*step+n.vm.Rank()), 3, 4).Raw)
	err := n.vm.RunAll()
	for i := 0; i < len(updates) && err == nil; i++ {
		err = updates[i].solver.Step(G.NodesToValueGrads(updates[i].params))
	}
	return err
}

func (n *net) train(from, to int, updates ...update) *net {
	n.t.Helper()
	for step := from; step < to; step++ {
		ok(n.t, n.step(step, updates...))
	}
	return n
}

func (n *net) weights() (all []float64) {
	ok(n.t, n.vm.SyncWeights())
	for _, node := range (G.Nodes{n.body, n.head, n.gain}) {
		all = append(all, zoo.Floats(node.Value())...)
	}
	return all
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func adam() G.Solver { return must(optim.Adam(0.05)) }
