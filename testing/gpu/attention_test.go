//go:build gpu

package gpu

import (
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// heads returns [B, H, rows, columns], dense or with its first three axes in any order.
func (b *bench) heads(shape ...int) program.Operand {
	if b.IntN(3) == 0 {
		return b.dense(shape...)
	}
	strides, stride := []int{0, 0, 0, 1}, shape[3]+b.IntN(2)
	for _, axis := range b.Perm(3) {
		strides[axis], stride = stride, stride*shape[axis]
	}
	return b.strided(shape, strides)
}

// mask is shared along random axes, and a third of it is the given value.
func (b *bench) mask(often float64, shape ...int) program.Operand {
	own := slices.Clone(shape)
	for axis := range 3 {
		own[axis] = []int{1, own[axis]}[b.IntN(2)]
	}
	return b.fill(b.dense(own...), func(int) float64 { return []float64{b.Float64(), 0, often}[b.IntN(3)] }).Expand(shape)
}

type attentionShape struct{ samples, heads, groups, queries, keys, depth, values int }

func (b *bench) checkAttention(s attentionShape, settings prim.Attention, offset int) {
	b.Helper()
	inputs := func() []program.Operand {
		in := operands(b.heads(s.samples, s.heads, s.queries, s.depth), b.heads(s.samples, s.groups, s.keys, s.depth), b.heads(s.samples, s.groups, s.keys, s.values))
		for i := range settings.Masks {
			hidden := math.Inf(-1)
			if i == 0 && settings.Gated {
				hidden = 1
			}
			in = append(in, b.mask(hidden, s.samples, s.heads, s.queries, s.keys))
		}
		if settings.Causal {
			in = append(in, b.fill(b.dense(), func(int) float64 { return float64(offset) }))
		}
		return in
	}
	perHead := func(rows, columns int) program.Operand { return b.heads(s.samples, s.heads, rows, columns) }
	step := &program.Step{Seed: b.Uint64()}
	b.check(&program.Instr{Op: program.Attention, Attention: settings, Stream: 3, In: inputs(), Out: operands(perHead(s.queries, s.values))}, step, s.depth)
	b.check(&program.Instr{
		Op: program.AttentionGrad, Attention: settings, Stream: 3, In: append(inputs(), perHead(s.queries, s.values)),
		Out: operands(perHead(s.queries, s.depth), perHead(s.keys, s.depth), perHead(s.keys, s.values)),
	}, step, s.queries*s.values)
}

func TestAttention(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		size := func() int { return []int{1, 2, 5, 19, 40}[b.IntN(5)] }
		for range 40 {
			s := attentionShape{samples: 1 + b.IntN(3), groups: 1 + b.IntN(2), queries: size(), keys: size(), depth: size(), values: size()}
			s.heads = s.groups * (1 + b.IntN(3))
			settings := prim.Attention{Scale: 0.4, Masks: b.IntN(3), Causal: b.IntN(2) == 0, Dropout: 0.25 * float64(b.IntN(2))}
			settings.Gated = settings.Masks > 1 && b.IntN(2) == 0
			b.checkAttention(s, settings, b.IntN(s.keys+2)-2)
		}
	})
}

func TestAttentionInSeveralTiles(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		if b.dtype == prim.Float32 {
			return // it takes twice the scores to fill a tile
		}
		settings := prim.Attention{Scale: 0.7, Causal: true, Dropout: 0.1}
		b.checkAttention(attentionShape{1, 3, 1, 1700, 1700, 2, 3}, settings, 0)  // two heads, then one
		b.checkAttention(attentionShape{1, 1, 1, 2901, 2950, 2, 2}, settings, 49) // half of the queries at a time
	})
}
