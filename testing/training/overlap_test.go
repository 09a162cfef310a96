package training

import (
	"errors"
	"testing"
	"time"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// gate is the identity, whose gradient passes through another op.
type gate struct {
	*zoo.Op
	backward *zoo.Op
}

func (g gate) SymDiff(_ G.Nodes, _, grad *G.Node) (G.Nodes, error) {
	passed, err := G.ApplyOp(g.backward, grad)
	return G.Nodes{passed}, err
}

func identity(name string) *zoo.Op {
	return &zoo.Op{Name: name, Inputs: 1, Element: func(x []float64) float64 { return x[0] }}
}

// holds reads memory that the communication thread is writing, on purpose.
//
//go:norace
//go:noinline
func holds(memory, want []float64) bool {
	for i := range want {
		if memory[i] != want[i] {
			return false
		}
	}
	return true
}

// Every rank stops in the first layer's backward pass until the head's gradient
// is the mean over ranks. Only an all-reduce that runs meanwhile can free them.
func TestAllReduceOverlapsTheBackwardPass(t *testing.T) {
	gated := func(j *job, atGate func(headIsReduced func() bool) error, option ddp.Option) {
		g := gate{identity("gate"), identity("gate's gradient")}
		tr := j.start(design{batch: 4, hidden: func(_ *model, h *G.Node) *G.Node { return must(G.ApplyOp(g, h)) }}, option)
		tr.step(tr.share(0))
		want := tr.grads()
		j.wantClose(want, j.gradsOf(design{}, span(0, 4*j.world)), 1e-12)
		j.ok(G.NewVanillaSolver(G.WithLearnRate(0)).Step(G.NodesToValueGrads(tr.Params))) // zeroes the gradients

		grad, err := tr.named("head.w").Grad()
		j.ok(err)
		memory, reached := grad.Data().([]float64), false
		g.backward.Before = func() error {
			reached = true
			return atGate(func() bool { return holds(memory, want["head.w"]) })
		}
		tr.step(tr.share(0))
		j.wantSame(tr.grads(), want)
		if !reached {
			j.Error("the gate never ran")
		}
	}
	all := checks{
		"overlapped": func(j *job) {
			gated(j, func(headIsReduced func() bool) error {
				// The deadline only turns a hang into a failure.
				for deadline := time.Now().Add(time.Minute); !headIsReduced(); time.Sleep(time.Millisecond) {
					if time.Now().After(deadline) {
						return errors.New("the first bucket was not reduced while the backward pass was held")
					}
				}
				return nil
			}, smallBuckets)
		},
		"serial": func(j *job) {
			gated(j, func(headIsReduced func() bool) error {
				if time.Sleep(20 * time.Millisecond); headIsReduced() {
					return errors.New("the head was reduced during the backward pass, despite WithoutOverlap")
				}
				return nil
			}, ddp.WithoutOverlap())
		},
	}
	for _, backend := range transports {
		t.Run(string(backend), func(t *testing.T) { onRanks(t, 2, backend, all) })
	}
}
