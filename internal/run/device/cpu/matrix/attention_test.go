package matrix

import (
	"math"
	"slices"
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

// masking draws a mask, or none. Every query keeps a key.
func (d dice) masking(keys int) masking {
	value, width := []float64{-1e9, math.Inf(-1)}[d.IntN(2)], d.between(1, 30)
	return []masking{
		nil,
		causal,
		hiding(value, func(query, key int) bool { return key > query+width }),
		hiding(value, func(query, key int) bool { return key < query%keys }),
		hiding(value, func(query, key int) bool { return key > query%keys || key <= query%keys-width }),
		hiding(value, func(query, key int) bool { return key != (query*7+width)%keys }),
		hiding(value, func(_, key int) bool { return key >= width }),
		func(query, key int) float64 { return -float64((query+key)%4) / 2 },
	}[d.IntN(8)]
}

// headShape holds B, H, T, S, D and E.
type headShape struct{ batch, heads, queries, keys, keyDepth, valueDepth int }

func (d dice) attention(op program.Op, s headShape, mask masking) *problem {
	operand := func(rows, cols int, input bool) tensor {
		orders := [][]int{{3, 2, 1, 0}, {3, 1, 2, 0}, {3, 2, 0}}
		if !input {
			orders = orders[:2]
		}
		return d.scattered([]int{s.batch, s.heads, rows, cols}, orders[d.IntN(len(orders))]...)
	}
	qkv := func(input bool) []tensor {
		return []tensor{operand(s.queries, s.keyDepth, input), operand(s.keys, s.keyDepth, input), operand(s.keys, s.valueDepth, input)}
	}
	p := &problem{
		instr: program.Instr{Op: program.Attention, Scale: 0.25}, in: qkv(true), reference: referenceAttention,
		out: []tensor{operand(s.queries, s.valueDepth, false), d.contiguous(s.batch, s.heads, s.queries, s.keys)},
	}
	if mask != nil {
		m := d.scattered(p.out[1].shape, []int{3, 2, 1, 0}[:d.between(2, 4)]...)
		for i := range m.values {
			m.values[i] = mask(i/s.keys%s.queries, i%s.keys)
		}
		p.in = append(p.in, m)
	}
	if op == program.AttentionGrad {
		probabilities := p.out[1]
		for i, probability := range referenceAttention(p)[1] {
			probabilities.values[i] = float64(float32(probability.value))
		}
		p.instr.Op, p.reference = op, referenceAttentionGrad
		p.in, p.out = append(p.in[:3], probabilities, operand(s.queries, s.valueDepth, true)), qkv(false)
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

func referenceAttention(p *problem) [][]sum {
	q, k, v := p.in[0], p.in[1], p.in[2]
	queries, keys := q.shape[2], k.shape[2]
	out, probabilities := make([]sum, len(p.out[0].values)), make([]sum, len(p.out[1].values))
	for query := range len(probabilities) / keys {
		firstKey, scores, spread := query/queries*keys, make([]float64, keys), 0.0
		for key := range scores {
			score := dot(q.row(query), k.row(firstKey+key))
			scores[key], spread = p.instr.Scale*score.value, max(spread, p.instr.Scale*score.magnitude)
			if len(p.in) > 3 {
				scores[key] += p.in[3].row(query)[key]
			}
		}
		top, total := slices.Max(scores), 0.0
		for key := range scores {
			scores[key] = math.Exp(scores[key] - top)
			total += scores[key]
		}
		for key, weight := range scores {
			// An error in a score is a relative error in its probability.
			probability := sum{weight / total, weight / total * (1 + spread)}
			probabilities[query*keys+key] = probability
			addScaled(out, query, probability, v.row(firstKey+key))
		}
	}
	return [][]sum{out, probabilities}
}

func referenceAttentionGrad(p *problem) [][]sum {
	q, k, v, probabilities, outGrad := p.in[0], p.in[1], p.in[2], p.in[3], p.in[4]
	queries, keys := q.shape[2], k.shape[2]
	dq, dk, dv := make([]sum, len(q.values)), make([]sum, len(k.values)), make([]sum, len(v.values))
	for query := range len(probabilities.values) / keys {
		firstKey, grads, mean := query/queries*keys, make([]sum, keys), sum{}
		for key, probability := range probabilities.row(query) {
			grads[key] = dot(outGrad.row(query), v.row(firstKey+key))
			mean = sum{mean.value + probability*grads[key].value, mean.magnitude + probability*grads[key].magnitude}
		}
		for key, probability := range probabilities.row(query) {
			weight := p.instr.Scale * probability
			scoreGrad := sum{weight * (grads[key].value - mean.value), weight * (grads[key].magnitude + mean.magnitude)}
			addScaled(dq, query, scoreGrad, k.row(firstKey+key))
			addScaled(dk, firstKey+key, scoreGrad, q.row(query))
			addScaled(dv, firstKey+key, sum{probability, probability}, outGrad.row(query))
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

func TestAttentionOnLongSequences(t *testing.T) {
	skipIfShort(t)
	eachOp(t, attentions, func(t *testing.T, op program.Op) {
		problems := draw(8, func(d dice) *problem {
			s := headShape{1, 1, d.between(200, 230), d.between(250, 300), 9, 18}
			return d.attention(op, s, d.masking(s.keys))
		})
		verify(t, append(problems, newDice(0).attention(op, headShape{1, 2, 128, 128, 64, 64}, causal))...)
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

// A NaN score spoils its row even under a mask, and a NaN probability is not a zero.
func TestAttentionPassesNaNOn(t *testing.T) {
	shape := headShape{1, 1, 40, 40, 8, 8}
	d := newDice(3)
	query, hiddenKey, grad := d.attention(program.Attention, shape, causal), d.attention(program.Attention, shape, causal), d.attention(program.AttentionGrad, shape, causal)
	query.in[0].row(5)[1] = math.NaN()
	hiddenKey.in[1].row(39)[2] = math.NaN()
	for key := range shape.keys {
		grad.in[3].row(3)[key] = math.NaN()
	}
	verify(t, query, hiddenKey, grad)
}
