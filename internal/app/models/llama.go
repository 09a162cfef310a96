package models

import (
	"fmt"
	"math"
	"strings"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp/nn"
)

// headSize is that of the benchmarks' llama and encoder.
const headSize = 64

// Llama has the settings of that architecture that a Config lacks.
type Llama struct {
	// Inner is the width of the feed-forward layers.
	Inner, KeyHeads int
	// Frequencies are those of the rotary positions: half a head's size of them.
	Frequencies      []float64
	Epsilon, Dropout float64
	// Tied makes the embedding the head too.
	Tied, AttentionBias, MLPBias bool
}

// Frequencies returns the usual ones for heads of a size.
func Frequencies(base float64, size int) []float64 {
	frequencies := make([]float64, size/2)
	for i := range frequencies {
		frequencies[i] = math.Pow(base, -2*float64(i)/float64(size))
	}
	return frequencies
}

// llama names its parameters as transformers does, so that they load and save as they are.
func llama(l *layers) *G.Node {
	if l.Llama == nil {
		l.Heads = l.Width / headSize
		l.Llama = &Llama{Inner: 3 * l.Width, KeyHeads: l.Heads / 2, Frequencies: Frequencies(1e4, headSize), Epsilon: 1e-5, Tied: true}
	}
	l.Positions = l.Sample[0]
	l.Tokens = l.integers("input", &l.tokens, l.Batch, l.Positions)
	table := l.normal("model.embed_tokens.weight", 0.02, l.Classes, l.Width)
	x := must(nn.Embedding(l.Tokens, table))
	for i := range l.Depth {
		x = l.block(x, func(x *G.Node) *G.Node { return l.llamaBlock(fmt.Sprint("model.layers.", i, "."), x) })
	}
	x = l.rmsNorm("model.norm", x)
	if l.Llama.Tied {
		return must(nn.Linear(x, table, nil))
	}
	return l.linear("lm_head", x, l.Classes, false)
}

func (l *layers) llamaBlock(name string, x *G.Node) *G.Node {
	s := l.Llama
	h := l.rmsNorm(name+"input_layernorm", x)
	project := func(part string, heads int) *G.Node {
		return must(nn.SplitHeads(l.adapted(name+"self_attn."+part, h, heads*2*len(s.Frequencies), s.AttentionBias), heads))
	}
	queries := must(nn.RotaryWith(project("q_proj", l.Heads), s.Frequencies))
	keys := must(nn.RotaryWith(project("k_proj", s.KeyHeads), s.Frequencies))
	mixed := must(nn.Attention(queries, keys, project("v_proj", s.KeyHeads), nn.AttentionOptions{Causal: true, Dropout: s.Dropout}))
	x = add(x, l.adapted(name+"self_attn.o_proj", must(nn.MergeHeads(mixed)), l.Width, s.AttentionBias))

	h = l.rmsNorm(name+"post_attention_layernorm", x)
	gate := must(nn.SiLU(l.adapted(name+"mlp.gate_proj", h, s.Inner, s.MLPBias)))
	h = must(nn.Mul(gate, l.adapted(name+"mlp.up_proj", h, s.Inner, s.MLPBias)))
	return add(x, l.adapted(name+"mlp.down_proj", h, l.Width, s.MLPBias))
}

func (l *layers) rmsNorm(name string, x *G.Node) *G.Node {
	return must(nn.RMSNorm(x, l.params.Ones(name+".weight", l.Width), l.Llama.Epsilon))
}

// With LoRA, a layer's weight W stays frozen, and it computes with W + loraScale·B·A.
const (
	loraScale    = 2
	loraA, loraB = ".lora_A", ".lora_B"
)

// IsAdapter says whether the named parameter is one of LoRA's.
func IsAdapter(name string) bool {
	return strings.HasSuffix(name, loraA) || strings.HasSuffix(name, loraB)
}

// adapted is a linear layer, with LoRA if that is wanted. B starts at zero, so
// that training starts from the model as it was.
func (l *layers) adapted(name string, x *G.Node, out int, biased bool) *G.Node {
	y := l.linear(name, x, out, biased)
	if l.LoRA == 0 {
		return y
	}
	in := lastSide(x)
	a := l.params.Uniform(name+loraA, 1/math.Sqrt(float64(in)), l.sized(l.LoRA, in)...)
	narrow := must(nn.Scale(must(nn.Linear(x, a, nil)), loraScale))
	return add(y, must(nn.Linear(narrow, l.params.Zeros(name+loraB, l.sized(out, l.LoRA)...), nil)))
}

// Merge adds its adapter, if it has one, to a copy of the named weight.
func (m *Model) Merge(name string, weight []float32) {
	layer, isWeight := strings.CutSuffix(name, ".weight")
	matrices := map[string]blas32.General{}
	for _, param := range m.Params {
		if part, found := strings.CutPrefix(param.Name(), layer); found && isWeight && IsAdapter(part) {
			rows, columns := param.Shape()[0], param.Shape()[1]
			matrices[part] = blas32.General{Rows: rows, Cols: columns, Stride: columns, Data: param.Value().(*tensor.Dense).Float32s()}
		}
	}
	if a, b := matrices[loraA], matrices[loraB]; a.Data != nil {
		blas32.Gemm(blas.NoTrans, blas.NoTrans, loraScale, b, a, 1, blas32.General{Rows: b.Rows, Cols: a.Cols, Stride: a.Cols, Data: weight})
	}
}
