package trainer

import (
	"github.com/lockstep/lockstep/internal/app/data"
	"github.com/lockstep/lockstep/internal/app/models"
)

// feed is one part of the data, as a model reads it.
type feed interface {
	Len() int
	// load puts a sample's input in a slot of the model's batch.
	load(m *models.Model, slot, sample int)
	// answer returns the right prediction, unless the sample ends before position.
	answer(sample, position int) (class int, found bool)
}

// task is the data of a run, and the model that fits it.
type task struct {
	config      models.Config
	train, test feed
	// schema is nil for text, and prompt is nil for all else.
	schema *data.Schema
	prompt []byte
	digest string
	notes  []string
}

func loadTask(s Settings) (*task, error) {
	config := models.Config{Name: s.Model, Width: s.Width, Depth: s.Depth, Batch: s.Batch, Seed: s.Seed}
	if config.Input() == models.Tokens {
		return loadText(config, s.Data)
	}
	set, err := data.Load(s.Data, data.Options{Label: s.Label, Ignore: s.Ignore, Images: config.Input() == models.Images})
	if err != nil {
		return nil, err
	}
	config.Sample, config.Classes = set.Schema.Shape, len(set.Schema.Classes)
	return &task{
		config: config, train: labelled{set.Train, &set.Schema}, test: labelled{set.Test, &set.Schema},
		schema: &set.Schema, digest: set.Digest, notes: set.Notes,
	}, nil
}

func loadText(config models.Config, path string) (*task, error) {
	config, err := config.Resolve()
	if err != nil {
		return nil, err
	}
	text, err := data.LoadText(path)
	if err != nil {
		return nil, err
	}
	length := min(config.Sample[0], len(text.Train)-1)
	config.Sample = []int{length}
	t := &task{config: config, train: windows{text.Train, length, true}, test: windows{text.Test, length, false}, digest: text.Digest}
	t.prompt = text.Test[1:][:min(promptBytes, len(text.Test)-1)]
	return t, nil
}

type labelled struct {
	data.Part
	schema *data.Schema
}

func (l labelled) load(m *models.Model, slot, sample int) {
	l.Read(sample, m.Features(slot))
	l.schema.Standardize(m.Features(slot))
}

func (l labelled) answer(sample, _ int) (int, bool) { return l.Class(sample), true }

// windows cuts a text into samples, in which each byte predicts the next.
type windows struct {
	text   []byte
	length int
	// full moves the last window back, so that it is as long as the others.
	full bool
}

func (w windows) Len() int { return (len(w.text) - 1 + w.length - 1) / w.length }

func (w windows) from(sample int) []byte {
	start := sample * w.length
	if w.full {
		start = min(start, len(w.text)-1-w.length)
	}
	return w.text[start:]
}

func (w windows) load(m *models.Model, slot, sample int) { loadTokens(m, slot, w.from(sample)) }

func (w windows) answer(sample, position int) (int, bool) {
	if text := w.from(sample); position+1 < len(text) {
		return int(text[position+1]), true
	}
	return 0, false
}

// loadTokens repeats the last byte of a short text. What comes after a
// position does not change its prediction.
func loadTokens(m *models.Model, slot int, text []byte) {
	for position := range m.Positions {
		m.SetToken(slot, position, int(text[min(position, len(text)-1)]))
	}
}

// fill loads a batch, and gives each of its predictions the weight. Spare slots
// get weight 0 and real samples, since BatchNorm's statistics do see them.
func fill(m *models.Model, from feed, samples []int, weight float32) {
	for slot := range m.Batch {
		sample := slot % from.Len()
		if len(samples) > 0 {
			sample = samples[slot%len(samples)]
		}
		if slot == len(samples) {
			weight = 0
		}
		from.load(m, slot, sample)
		for position := range m.Positions {
			class, _ := from.answer(sample, position)
			m.SetTarget(slot, position, class, weight)
		}
	}
}
