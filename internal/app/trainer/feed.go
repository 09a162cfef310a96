package trainer

import (
	"github.com/lockstep/lockstep/internal/app/data"
	"github.com/lockstep/lockstep/internal/app/models"
)

// feed is one part of the data, as a model reads it.
type feed interface {
	Len() int
	// load puts a sample in a slot of the model's batch, with a weight for its loss.
	load(m *models.Model, slot, sample int, weight float32)
	// score adds the predictions in a slot to the totals.
	score(m *models.Model, slot, sample int, sums *totals)
}

// classes are samples that have a class each.
type classes struct {
	data.Part
	schema *data.Schema
}

func (c classes) load(m *models.Model, slot, sample int, weight float32) {
	c.Read(sample, m.Features(slot))
	c.schema.Standardize(m.Features(slot))
	m.SetTarget(slot, 0, c.Class(sample), weight)
}

func (c classes) score(m *models.Model, slot, sample int, sums *totals) {
	sums.addClass(m.Scores(slot, 0), c.Class(sample))
}

func (c classes) counts() []float64 {
	counts := make([]float64, len(c.schema.Classes))
	for sample := range c.Len() {
		counts[c.Class(sample)]++
	}
	return counts
}

// quantities are samples that have a number each.
type quantities struct {
	data.Part
	schema *data.Schema
}

func (q quantities) load(m *models.Model, slot, sample int, weight float32) {
	q.Read(sample, m.Features(slot))
	q.schema.Standardize(m.Features(slot))
	m.SetNumber(slot, float32(q.Number(sample)), weight)
}

func (q quantities) score(m *models.Model, slot, sample int, sums *totals) {
	miss := float64(m.Scores(slot, 0)[0]) - q.Number(sample)
	sums.loss += miss * miss
	sums.count++
}

// windows cuts a text into samples, in which each token predicts the next.
type windows[T byte | int32] struct {
	text   []T
	length int
	// full moves the last window back, so that it is as long as the others.
	full bool
}

func (w windows[T]) Len() int { return (len(w.text) - 1 + w.length - 1) / w.length }

func (w windows[T]) from(sample int) []T {
	start := sample * w.length
	if w.full {
		start = min(start, len(w.text)-1-w.length)
	}
	return w.text[start:]
}

// answers returns the right prediction at each position that the text reaches.
func (w windows[T]) answers(sample int) []T {
	text := w.from(sample)[1:]
	return text[:min(w.length, len(text))]
}

func (w windows[T]) load(m *models.Model, slot, sample int, weight float32) {
	loadTokens(m, slot, w.from(sample))
	answers := w.answers(sample)
	for position := range w.length {
		if position < len(answers) {
			m.SetTarget(slot, position, int(answers[position]), weight)
		} else {
			m.SetTarget(slot, position, 0, 0)
		}
	}
}

func (w windows[T]) score(m *models.Model, slot, sample int, sums *totals) {
	if m.Pretrained { // its logits are not kept, and measure takes the batch's loss
		sums.count += float64(len(w.answers(sample)))
		return
	}
	for position, token := range w.answers(sample) {
		sums.addClass(m.Scores(slot, position), int(token))
	}
}

func (w windows[T]) counts(vocabulary int) []float64 {
	counts := make([]float64, vocabulary)
	for _, token := range w.text[1:] {
		counts[token]++
	}
	return counts
}

// loadTokens repeats the last token of a short text. What comes after a
// position does not change its prediction.
func loadTokens[T byte | int32](m *models.Model, slot int, text []T) {
	for position := range m.Positions {
		m.SetToken(slot, position, int(text[min(position, len(text)-1)]))
	}
}

// fill loads a batch, and gives each of its predictions the weight. Spare slots
// get weight 0 and real samples, which are sure to be finite.
func fill(m *models.Model, from feed, samples []int, weight float32) {
	for slot := range m.Batch {
		sample := slot % from.Len()
		if len(samples) > 0 {
			sample = samples[slot%len(samples)]
		}
		if slot == len(samples) {
			weight = 0
		}
		from.load(m, slot, sample, weight)
	}
}
