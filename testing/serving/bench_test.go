package serving

import (
	"fmt"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/nn"
)

// llama is the twin of the models in bench/torch_generate.py.
type llama struct{ vocabulary, width, hidden, layers, heads, keyHeads int }

func (c llama) build(p *nn.Params, length int) (tokens, logits *G.Node, err error) {
	tokens = G.NewMatrix(p.Graph(), tensor.Int, G.WithShape(1, length), G.WithName("tokens"))
	table := p.Normal("table", 0.02, c.vocabulary, c.width)
	x := must(nn.Embedding(tokens, table))
	for layer := range c.layers {
		linear := func(name string, x *G.Node, out int) *G.Node {
			return must(nn.Linear(x, p.Uniform(fmt.Sprint(layer, name), 0.03, out, x.Shape()[2]), nil))
		}
		h := must(nn.RMSNorm(x, p.Ones(fmt.Sprint(layer, "norm1"), c.width), 1e-5))
		heads := func(name string, count int) *G.Node {
			return must(nn.SplitHeads(linear(name, h, count*c.width/c.heads), count))
		}
		q, k := must(nn.Rotary(heads("q", c.heads), 1e4)), must(nn.Rotary(heads("k", c.keyHeads), 1e4))
		attended := must(nn.Attention(q, k, heads("v", c.keyHeads), nn.AttentionOptions{Causal: true}))
		x = must(nn.Add(x, linear("o", must(nn.MergeHeads(attended)), c.width)))
		h = must(nn.RMSNorm(x, p.Ones(fmt.Sprint(layer, "norm2"), c.width), 1e-5))
		x = must(nn.Add(x, linear("down", must(nn.Mul(must(nn.SiLU(linear("gate", h, c.hidden))), linear("up", h, c.hidden))), c.width)))
	}
	logits, err = nn.Linear(must(nn.RMSNorm(x, p.Ones("norm", c.width), 1e-5)), table, nil)
	return tokens, logits, err
}

// BenchmarkGreedy makes 96 tokens after a prompt of 32.
func BenchmarkGreedy(b *testing.B) {
	for name, c := range map[string]llama{
		"small": {8000, 256, 768, 4, 4, 2}, "llama": {32000, 512, 1536, 2, 8, 4}, "135M": {49152, 576, 1536, 30, 9, 3},
	} {
		b.Run(name, func(b *testing.B) {
			const prompt, made = 32, 96
			params := newParams(tensor.Float32, 1)
			model := func(length int) (_, _ *G.Node, _ error) { return c.build(params.In(G.NewGraph()), length) }
			g, err := ddp.NewGenerator(model, prompt+made, nil)
			if err != nil {
				b.Fatal(err)
			}
			defer g.Close()
			for b.Loop() {
				if _, err := g.Greedy(slices.Repeat([]int{1}, prompt), made); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(b.N*made)/b.Elapsed().Seconds(), "tokens/s")
		})
	}
}
