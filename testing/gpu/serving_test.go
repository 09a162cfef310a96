//go:build gpu

package gpu

import (
	"math"
	"sync"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

func languageModel(length int) (tokens, logits *G.Node, err error) {
	n := &network{Params: nn.NewParams(G.NewGraph(), tensor.Float64, 1)}
	tokens = G.NewMatrix(n.Graph(), tensor.Int, G.WithName("tokens"), G.WithShape(1, length))
	x := G.Must(nn.Embedding(tokens, n.weight("table", 11, 8)))
	heads := func(name string, count int) *G.Node { return G.Must(nn.SplitHeads(n.linear(name, x, 2*count), count)) }
	attended := G.Must(nn.Attention(G.Must(nn.Rotary(heads("q", 4), 100)), G.Must(nn.Rotary(heads("k", 2), 100)), heads("v", 2), nn.AttentionOptions{Causal: true}))
	return tokens, n.linear("head", G.Must(nn.Add(x, G.Must(nn.MergeHeads(attended)))), 11), nil
}

func wantClose(t *testing.T, got, want []float64) {
	t.Helper()
	for i := range want {
		if len(got) != len(want) || !(math.Abs(got[i]-want[i]) < 1e-12) {
			t.Errorf("got %v, but %v on the CPU", got, want)
			return
		}
	}
}

func TestAPredictorServesSeveralGoroutines(t *testing.T) {
	needGPU(t)
	predictorOn := func(on ddp.Device) func(first int) []float64 {
		tokens, logits, _ := languageModel(3)
		predictor, err := ddp.NewPredictor(G.Nodes{tokens}, G.Nodes{logits}, nil, ddp.WithDevice(on))
		must(t, err)
		t.Cleanup(func() { must(t, predictor.Close()) })
		return func(first int) []float64 {
			results, err := predictor.Run(tensor.New(tensor.WithShape(1, 3), tensor.WithBacking([]int{first, 4, 9})))
			if err != nil {
				t.Error(err)
				return nil
			}
			return zoo.Floats(results[0])
		}
	}
	onGPU, onCPU := predictorOn(ddp.CUDA), predictorOn(ddp.CPU)
	var callers sync.WaitGroup
	for first := range 8 {
		callers.Go(func() { wantClose(t, onGPU(first), onCPU(first)) })
	}
	callers.Wait()
}

func TestAGeneratorKeepsACacheForEachSequence(t *testing.T) {
	needGPU(t)
	logitsOn := func(on ddp.Device) (all []float64) {
		generator, err := ddp.NewGenerator(languageModel, 40, nil, ddp.WithDevice(on))
		must(t, err)
		defer func() { must(t, generator.Close()) }()
		sequences := [2]*ddp.Sequence{generator.NewSequence(), generator.NewSequence()}
		for i, tokens := range [][]int{{1, 2, 3, 4, 5}, {7}, {6}, {8, 9}, {0}, {10}} {
			logits, err := sequences[i%2].Append(tokens...)
			must(t, err)
			all = append(all, logits...)
		}
		return all
	}
	wantClose(t, logitsOn(ddp.CUDA), logitsOn(ddp.CPU))
}
