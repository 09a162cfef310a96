package matrix

import (
	"math"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

var attentions = []program.Op{program.Attention, program.AttentionGrad}

// masking returns what is added to a query's score for a key.
type masking func(query, key int) float64

func hiding(value float64, hidden func(query, key int) bool) masking {
	return func(query, key int) float64 {
		if hidden(query, key) {
			return value
		}
		return 0
	}
}

var causal = hiding(-1e9, func(query, key int) bool { return key > query })

// masking draws a mask, or none.
func (d dice) masking(keys int) masking {
	value, width := []float64{-1e9, math.Inf(-1)}[d.IntN(2)], d.between(1, 30)
	return []masking{
		nil,
		causal,
		hiding(value, func(query, key int) bool { return key > query+width }),
		hiding(math.Inf(-1), func(query, key int) bool { return key < query }),
		hiding(value, func(query, key int) bool { return key > query%keys || key <= query%keys-width }),
		hiding(value, func(query, key int) bool { return key != (query*7+width)%keys }),
		hiding(value, func(_, key int) bool { return key >= width }),
		func(query, key int) float64 { return -float64((query+key)%4) / 2 },
	}[d.IntN(8)]
}

// headShape holds B, H, T, S, D and E.
type headShape struct{ batch, heads, queries, keys, keyDepth, valueDepth int }

// extras are the settings beyond a shape and masks.
type extras struct {
	sharing int // heads for each group, less one
	causal  bool
	offset  int
	dropout float64
}

func (d dice) attention(op program.Op, s headShape, masks ...masking) *problem {
	return d.attentionWith(op, s, extras{}, masks...)
}

func (d dice) attentionWith(op program.Op, s headShape, e extras, masks ...masking) *problem {
	groups := s.heads
	s.heads *= e.sharing + 1
	operand := func(heads, rows, cols int, input bool) tensor {
		orders := [][]int{{3, 2, 1, 0}, {3, 1, 2, 0}, {3, 2, 0}}
		if !input {
			orders = orders[:2]
		}
		return d.scattered([]int{s.batch, heads, rows, cols}, orders[d.IntN(len(orders))]...)
	}
	qkv := func(groups int, input bool) []tensor {
		return []tensor{
			operand(s.heads, s.queries, s.keyDepth, input), operand(groups, s.keys, s.keyDepth, input), operand(groups, s.keys, s.valueDepth, input),
		}
	}
	p := &problem{
		instr: program.Instr{Op: op, Attention: prim.Attention{Scale: 0.25, Causal: e.causal, Dropout: e.dropout}, Stream: 3},
		in:    qkv(groups, true), out: []tensor{operand(s.heads, s.queries, s.valueDepth, false)}, reference: referenceAttention,
	}
	for _, mask := range masks {
		if mask == nil {
			continue
		}
		m := d.scattered([]int{s.batch, s.heads, s.queries, s.keys}, []int{3, 2, 1, 0}[:d.between(2, 4)]...)
		for i := range m.values {
			m.values[i] = mask(i/s.keys%s.queries, i%s.keys)
		}
		p.in, p.instr.Attention.Masks = append(p.in, m), p.instr.Attention.Masks+1
	}
	if e.causal {
		p.in = append(p.in, tensor{values: []float64{float64(e.offset)}})
	}
	if op == program.AttentionGrad {
		p.in, p.out = append(p.in, operand(s.heads, s.queries, s.valueDepth, true)), qkv(s.heads, false)
		p.reference = referenceAttentionGrad
	}
	return p
}

func (t tensor) row(index int) []float64 { return t.values[index*t.shape[3]:][:t.shape[3]] }

func dot(a, b []float64) (s sum) {
	for i := range a {
		s.add(a[i] * b[i])
	}
	return s
}

// addScaled adds a multiple of a row to the row of that index in out.
func addScaled(out []sum, index int, weight sum, row []float64) {
	for i, x := range row {
		s := &out[index*len(row)+i]
		s.value, s.magnitude = s.value+weight.value*x, s.magnitude+weight.magnitude*math.Abs(x)
	}
}

// weight is one that a query gives to a key. The numbers are those of rows.
type weight struct {
	sum
	gate, dropout float64
	key, ofHead   int // in the group's keys, and in the head's own gradients
}

// weightsOf returns a query's weights for the keys that are not in its future.
func weightsOf(p *problem, query int) []weight {
	q, k, settings := p.in[0], p.in[1], p.instr.Attention
	queries, keys, head := q.shape[2], k.shape[2], query/q.shape[2]
	visible := keys
	if settings.Causal {
		visible = min(max(query%queries+int(p.in[3+settings.Masks].values[0])+1, 0), keys)
	}
	weights, top, spread := make([]weight, visible), math.Inf(-1), 0.0
	for key := range weights {
		w := weight{gate: 1, key: head/(q.shape[1]/k.shape[1])*keys + key, ofHead: head*keys + key}
		score := dot(q.row(query), k.row(w.key))
		w.value, spread = settings.Scale*score.value, max(spread, settings.Scale*score.magnitude)
		for i, mask := range p.in[3:][:settings.Masks] {
			if i == 0 && settings.Gated {
				w.gate = mask.row(query)[key]
				w.value, spread = w.value*w.gate, max(spread, math.Abs(w.value*w.gate))
			} else {
				w.value += mask.row(query)[key]
			}
		}
		if prim.Uniform.Draw(new(program.Step).Key(p.instr.Stream), uint64(query*keys+key)) < 1-settings.Dropout {
			w.dropout = 1 / (1 - settings.Dropout)
		}
		weights[key], top = w, max(top, w.value)
	}
	if math.IsInf(top, -1) && !math.IsNaN(spread) {
		return nil
	}
	total := 0.0
	for key := range weights {
		weights[key].value = math.Exp(weights[key].value - top)
		total += weights[key].value
	}
	for key, w := range weights { // an error in a score is a relative error in its weight
		weights[key].sum = sum{w.value / total, w.value / total * (1 + spread)}
	}
	return weights
}

func (s sum) times(x float64) sum { return sum{s.value * x, s.magnitude * math.Abs(x)} }

func referenceAttention(p *problem) [][]sum {
	out := make([]sum, len(p.out[0].values))
	for query := range prim.Count(p.in[0].shape[:3]) {
		for _, w := range weightsOf(p, query) {
			addScaled(out, query, w.times(w.dropout), p.in[2].row(w.key))
		}
	}
	return [][]sum{out}
}

func referenceAttentionGrad(p *problem) [][]sum {
	q, k, v, outGrad := p.in[0], p.in[1], p.in[2], p.in[len(p.in)-1]
	dq, dk, dv := make([]sum, len(p.out[0].values)), make([]sum, len(p.out[1].values)), make([]sum, len(p.out[2].values))
	for query := range prim.Count(q.shape[:3]) {
		weights := weightsOf(p, query)
		grads, mean := make([]sum, len(weights)), sum{}
		for i, w := range weights {
			grads[i] = dot(outGrad.row(query), v.row(w.key)).times(w.dropout)
			mean = sum{mean.value + w.value*grads[i].value, mean.magnitude + w.magnitude*grads[i].magnitude}
		}
		for i, w := range weights {
			scoreGrad := sum{w.value * (grads[i].value - mean.value), w.magnitude * (grads[i].magnitude + mean.magnitude)}.times(p.instr.Attention.Scale * w.gate)
			addScaled(dq, query, scoreGrad, k.row(w.key))
			addScaled(dk, w.ofHead, scoreGrad, q.row(query))
			addScaled(dv, w.ofHead, w.times(w.dropout), outGrad.row(query))
		}
	}
	return [][]sum{dq, dk, dv}
}

func (d dice) headShape() headShape {
	length := func() int { return d.oneOf(1, d.between(2, 20), d.between(20, 70)) }
	return headShape{d.between(1, 2), d.between(1, 3), length(), length(), d.oneOf(1, 16, d.between(2, 20)), d.between(1, 35)}
}

func TestAttentionAnyMask(t *testing.T) {
	eachOp(t, attentions, func(t *testing.T, op program.Op) {
		verify(t, draw(100, func(d dice) *problem {
			s := d.headShape()
			return d.attention(op, s, d.masking(s.keys))
		})...)
	})
}

func (d dice) extras(s headShape) extras {
	return extras{d.IntN(3), d.coin(), d.oneOf(0, s.keys-s.queries, d.between(-3, s.keys+3)), []float64{0, 0.25}[d.IntN(2)]}
}

func TestAttentionWithGroupsOffsetsDropoutAndTwoMasks(t *testing.T) {
	eachOp(t, attentions, func(t *testing.T, op program.Op) {
		verify(t, draw(60, func(d dice) *problem {
			s := d.headShape()
			length, slope := d.between(0, s.keys), func(query, key int) float64 { return -float64((query+key)%4) / 2 }
			masks := []masking{hiding(math.Inf(-1), func(_, key int) bool { return key >= length }), slope}[:d.IntN(3)]
			p := d.attentionWith(op, s, d.extras(s), masks...)
			if len(masks) > 0 && d.coin() { // padding is the same for every query
				p.in[3].strides[2] = 0
			}
			return p
		})...)
	})
}

func TestAttentionWithAGate(t *testing.T) {
	eachOp(t, attentions, func(t *testing.T, op program.Op) {
		verify(t, draw(20, func(d dice) *problem {
			s := d.headShape()
			p := d.attention(op, s, func(query, key int) float64 { return float64((query+key)%3) / 2 }, causal)
			p.instr.Attention.Gated = true
			return p
		})...)
	})
	shape := headShape{1, 1, 40, 40, 8, 8}
	loud := newDice(0).attention(program.Attention, shape,
		hiding(1<<24, func(_, key int) bool { return key == 39 }), hiding(hiddenMask, func(_, key int) bool { return key > 3 }))
	loud.instr.Attention.Gated = true
	verify(t, loud)
}

func TestAttentionNeverReadsTheRestOfACache(t *testing.T) {
	for _, queries := range []int{1, 5} {
		p := newDice(1).attentionWith(program.Attention, headShape{1, 1, queries, 60, 16, 16}, extras{sharing: 2, causal: true, offset: 20})
		for i := (20 + queries) * 16; i < len(p.in[1].values); i++ {
			p.in[1].values[i], p.in[2].values[i] = math.NaN(), math.NaN()
		}
		verify(t, p)
	}
}

func TestAttentionOnLongSequences(t *testing.T) {
	skipIfShort(t)
	eachOp(t, attentions, func(t *testing.T, op program.Op) {
		problems := draw(8, func(d dice) *problem {
			s := headShape{1, 1, d.between(200, 230), d.between(250, 300), 9, 18}
			if d.coin() {
				return d.attentionWith(op, s, extras{causal: true, offset: d.between(0, 40), dropout: 0.5})
			}
			return d.attention(op, s, d.masking(s.keys))
		})
		verify(t, append(problems, newDice(0).attention(op, headShape{1, 2, 128, 128, 64, 64}, causal))...)
	})
}

func TestOneLongHeadIsCutIntoParts(t *testing.T) {
	eachOp(t, attentions, func(t *testing.T, op program.Op) {
		d, shape := newDice(2), headShape{1, 1, 800, 40, 3, 5}
		verify(t, d.attentionWith(op, shape, extras{sharing: 1, causal: true, offset: -300}), d.attention(op, shape, causal))
	})
}

// Scores may be left out only where the data prove that they do not count.
func TestAttentionDoesNotTrustTheMask(t *testing.T) {
	shape, d := headShape{2, 2, 40, 40, 8, 8}, newDice(5)
	weak := hiding(hiddenMask, func(query, key int) bool { return key > query })
	loud := d.attention(program.Attention, shape, weak)
	for i := range shape.keyDepth {
		loud.in[1].row(39)[i] = 1 << 20
	}
	loud.in[1].strides = prim.RowMajor(loud.in[1].shape)
	faint := d.attention(program.Attention, shape, func(_, key int) float64 { return hiddenMask + 1 - float64(min(key, 2)) })
	clear(faint.in[0].values) // float32 would lose scores beside this mask
	varied := d.attention(program.Attention, shape, causal)
	varied.in[3] = d.contiguous(2, 2, 40, 40)
	for i := range varied.in[3].values {
		if head, key := i/1600, i%40; key > 10*head+3 {
			varied.in[3].values[i] = math.Inf(-1)
		}
	}
	varied.in[3].values[41] = math.NaN()
	verify(t, loud, faint, varied)
}

// A NaN score spoils its row even under a mask.
func TestAttentionPassesNaNOn(t *testing.T) {
	shape := headShape{1, 1, 40, 40, 8, 8}
	d := newDice(3)
	query, hiddenKey := d.attention(program.Attention, shape, causal), d.attention(program.Attention, shape, causal)
	query.in[0].row(5)[1] = math.NaN()
	hiddenKey.in[1].row(39)[2] = math.NaN()
	verify(t, query, hiddenKey)
}
