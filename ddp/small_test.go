package ddp_test

import (
	"fmt"
	"testing"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
)

// sentence builds a recurrent model over the given weights for one sentence, with its gradients.
func sentence(b *testing.B, weights []tensor.Tensor, words int) (*G.ExprGraph, G.Nodes) {
	g := G.NewGraph()
	var params G.Nodes
	for i, w := range weights {
		params = append(params, G.NodeFromAny(g, w, G.WithName(fmt.Sprint("w", i))))
	}
	table, input, recurrent, gate, output := params[0], params[1], params[2], params[3], params[4]
	h := G.NewVector(g, tensor.Float32, G.WithShape(recurrent.Shape()[0]), G.WithName("h"), G.WithInit(G.Zeroes()))
	var losses G.Nodes
	for i := range words {
		x := G.Must(G.Slice(table, G.S(7*i%table.Shape()[0])))
		candidate := G.Must(G.Tanh(G.Must(G.Add(G.Must(G.Mul(input, x)), G.Must(G.Mul(recurrent, h))))))
		h = G.Must(G.Add(h, G.Must(G.HadamardProd(G.Must(G.Sigmoid(G.Must(G.Mul(gate, x)))), candidate))))
		losses = append(losses, G.Must(G.Mean(G.Must(G.Square(G.Must(G.Mul(output, h)))))))
	}
	if _, err := G.Grad(G.Must(G.ReduceAdd(losses)), params...); err != nil {
		b.Fatal(err)
	}
	return g, params
}

// BenchmarkMachineForEachSentence makes, runs and closes a machine and a tape in
// turns. Building the graph, which both need, is left out.
func BenchmarkMachineForEachSentence(b *testing.B) {
	for _, size := range []struct{ words, width, vocabulary int }{{1, 8, 50}, {5, 32, 200}, {20, 32, 200}, {20, 128, 200}, {5, 128, 10000}} {
		b.Run(fmt.Sprintf("words=%d/width=%d/vocabulary=%d", size.words, size.width, size.vocabulary), func(b *testing.B) {
			var weights []tensor.Tensor
			for _, rows := range []int{size.vocabulary, size.width, size.width, size.width, size.vocabulary} {
				weights = append(weights, tensor.New(tensor.WithShape(rows, size.width), tensor.WithBacking(G.Gaussian32(0, 0.1, rows, size.width))))
			}
			timed := func(start func(*G.ExprGraph, G.Nodes) (G.VM, error)) time.Duration {
				g, params := sentence(b, weights, size.words)
				began := time.Now()
				vm, err := start(g, params)
				if err != nil || vm.RunAll() != nil || vm.Close() != nil {
					b.Fatal("the run failed: ", err)
				}
				return time.Since(began)
			}
			var ours, tape time.Duration
			for b.Loop() {
				ours += timed(func(g *G.ExprGraph, params G.Nodes) (G.VM, error) { return ddp.NewMachine(g, params) })
				tape += timed(func(g *G.ExprGraph, params G.Nodes) (G.VM, error) {
					return G.NewTapeMachine(g, G.BindDualValues(params...)), nil
				})
			}
			b.ReportMetric(float64(ours.Microseconds())/float64(b.N), "ours-µs")
			b.ReportMetric(float64(tape.Microseconds())/float64(b.N), "tape-µs")
		})
	}
}
