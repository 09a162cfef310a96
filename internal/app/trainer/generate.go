package trainer

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"unicode"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/app/models"
)

const (
	promptBytes = 24
	sampleBytes = 200
	temperature = 0.7
)

// writeSample continues the start of the held-out text. It uses a model of
// one sample, since a whole batch for every byte would be wasted.
func (r *Run) writeSample() (sample string, err error) {
	config := r.model.Config
	config.Batch = 1
	m, err := models.New(config)
	if err != nil {
		return "", err
	}
	for i, param := range m.Params {
		copy(weightsOf(param), weightsOf(r.model.Params[i]))
	}
	machine, err := ddp.NewMachine(m.Graph, m.Params, baseOptions(m, r.group, r.log)...)
	if err != nil {
		return "", err
	}
	defer machine.Close()
	if r.group.Rank() == 0 {
		sample, err = generate(machine, m, r.task.prompt, sampleBytes)
	}
	return sample, Agree(r.group, err)
}

// generate returns the prompt and count more bytes, safe to show on a terminal.
func generate(machine *ddp.Machine, m *models.Model, prompt []byte, count int) (string, error) {
	text, random := slices.Clone(prompt), rand.New(rand.NewPCG(m.Seed, 1))
	for range count {
		window := text[max(0, len(text)-m.Positions):]
		loadTokens(m, 0, window)
		if err := machine.Evaluate(); err != nil {
			return "", err
		}
		text = append(text, byte(draw(m.Scores(0, len(window)-1), random)))
		machine.Reset()
	}
	return Harmless(string(text)), nil
}

// Harmless replaces the characters that a terminal would obey.
func Harmless(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

// draw samples from the softmax of the scores, by Gumbel's trick.
func draw(scores []float32, random *rand.Rand) (best int) {
	highest := math.Inf(-1)
	for class, score := range scores {
		if noisy := float64(score)/temperature - math.Log(random.ExpFloat64()); noisy > highest {
			best, highest = class, noisy
		}
	}
	return best
}
