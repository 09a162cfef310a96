package models

import (
	"fmt"
	"math/rand/v2"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp/nn"
)

const encoderVocabulary, encoderDropout = 8000, 0.1

// encoder has BERT's post-norm blocks, and classifies a text by its first
// position. Token 0 is padding.
func encoder(l *layers) *G.Node {
	length := l.Sample[0]
	tokens := l.integers("input", &l.tokens, l.Batch, length)
	l.randomize = func(random *rand.Rand) {
		for row := range l.Batch {
			text := l.tokens[row*length:][:length]
			clear(text)
			for i := range length - random.IntN(max(1, length-7)) {
				text[i] = 1 + random.IntN(encoderVocabulary-1)
			}
		}
	}
	x := must(nn.Embedding(tokens, l.normal("embed.tokens", 1, encoderVocabulary, l.Width)))
	x = add(x, l.normal("embed.positions", 0.02, length, l.Width))
	for i := range l.Depth {
		x = l.block(x, func(x *G.Node) *G.Node { return l.encoderBlock(fmt.Sprint("block", i, "."), x, tokens) })
	}
	return l.linear("head", must(nn.Select(x, 1, 0)), l.Classes, true)
}

func (l *layers) encoderBlock(name string, x, tokens *G.Node) *G.Node {
	project := func(part string) *G.Node {
		return must(nn.SplitHeads(l.linear(name+part, x, l.Width, true), l.Width/headSize))
	}
	join := func(norm string, x, branch *G.Node) *G.Node {
		gain, bias := l.params.Ones(name+norm+".weight", l.Width), l.params.Zeros(name+norm+".bias", l.Width)
		return must(nn.LayerNorm(add(x, must(nn.Dropout(branch, encoderDropout))), gain, bias, 1e-5))
	}
	mixed := must(nn.Attention(project("query"), project("key"), project("value"), nn.AttentionOptions{Mask: tokens, Dropout: encoderDropout}))
	h := join("norm1", x, l.linear(name+"proj", must(nn.MergeHeads(mixed)), l.Width, true))
	return join("norm2", h, l.linear(name+"down", must(nn.GELU(l.linear(name+"up", h, 4*l.Width, true))), l.Width, true))
}
