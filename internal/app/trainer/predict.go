package trainer

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"strconv"
	"strings"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/app/data"
	"github.com/lockstep/lockstep/internal/app/models"
)

// Prediction describes one call of Predict.
type Prediction struct {
	// The model is in Checkpoint, or in the Hugging Face folder From.
	Checkpoint, From, Data string
	// Tokens is how many to add to a text, or 0 for the usual number.
	Tokens  int
	Machine []ddp.Option
}

// Predict applies a saved model in a group of one. A language model continues
// the text, and any other writes a CSV row for each sample.
func Predict(p Prediction, group *allreduce.Group, log zerolog.Logger, out io.Writer) error {
	text, err := readRecord(p.Checkpoint)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("there is no checkpoint in %s: make one with ddptrain train --checkpoint", p.Checkpoint)
	} else if err != nil {
		return err
	}
	saved, err := parseRecord(text, p.Checkpoint)
	if err != nil {
		return err
	}
	m, err := saved.model()
	if err != nil {
		return fmt.Errorf("the checkpoint in %s: %w", p.Checkpoint, err)
	}
	machine, err := ddp.NewMachine(m.Graph, m.Params, append(baseOptions(m, group, log), p.Machine...)...)
	if err != nil {
		return err
	}
	defer machine.Close()
	if err := checkpoint.LoadWeights(p.Checkpoint, machine); err != nil {
		return err
	}
	if m.Input() == models.Tokens {
		return continueText(machine, m, p.Data, cmp.Or(p.Tokens, sampleBytes), out)
	}
	if p.Tokens > 0 {
		return fmt.Errorf("the model in %s writes no text, so --tokens does not apply", p.Checkpoint)
	}
	inputs, err := data.LoadInputs(p.Data, *saved.Schema)
	if err != nil {
		return err
	}
	for _, note := range inputs.Notes {
		log.Info().Msg(note)
	}
	return predictRows(machine, m, saved.Schema, inputs, out)
}

func (r *record) model() (*models.Model, error) {
	config := models.Config{Name: r.Recipe.Model, Width: r.Recipe.Width, Depth: r.Recipe.Depth, Seed: r.Recipe.Seed}
	switch tokens := config.Input() == models.Tokens; {
	case r.Base != "":
		return nil, errors.New("it is of a fine-tuning: repeat the train command with --export DIR, and then use predict --from DIR")
	case tokens && len(r.Sample) == 1 && r.Sample[0] > 1:
		config.Sample, config.Classes, config.Batch = r.Sample, models.Vocabulary, 1
	case !tokens && r.Schema != nil:
		config.Sample, config.Classes, config.Batch = r.Schema.Shape, r.Schema.Outputs(), r.Recipe.Batch
	default:
		return nil, errors.New("its record does not say what the model reads")
	}
	return models.New(config)
}

func continueText(machine *ddp.Machine, m *models.Model, path string, count int, out io.Writer) error {
	prompt, err := data.ReadText(path)
	if err != nil {
		return err
	}
	if len(prompt) == 0 {
		return fmt.Errorf("%s is empty, so there is no text to continue", path)
	}
	text, err := generate(machine, m, prompt[max(0, len(prompt)-m.Positions):], count)
	if err == nil {
		_, err = fmt.Fprintln(out, text)
	}
	return err
}

func predictRows(machine *ddp.Machine, m *models.Model, schema *data.Schema, inputs *data.Inputs, out io.Writer) error {
	rows := csv.NewWriter(out)
	header := []string{"label", "probability"}
	if schema.Task() == data.Regression {
		header = []string{"value"}
	}
	_ = rows.Write(header) // rows.Error has any failure
	for first := 0; first < inputs.Len() && rows.Error() == nil; first += m.Batch {
		count := min(m.Batch, inputs.Len()-first)
		for slot := range count {
			inputs.Read(first+slot, m.Features(slot))
			schema.Standardize(m.Features(slot))
		}
		if err := machine.Evaluate(); err != nil {
			return err
		}
		for slot := range count {
			scores := m.Scores(slot, 0)
			best, logTotal := softmax(scores)
			if !isFinite(logTotal) {
				return fmt.Errorf("sample %d is so far from the training data that its scores overflow", first+slot+1)
			}
			if scale := schema.Quantity; scale != nil {
				_ = rows.Write([]string{formatValue(scale.Mean+scale.Deviation*float64(scores[0]), scale.Deviation)})
				continue
			}
			probability := strconv.FormatFloat(math.Exp(float64(scores[best])-logTotal), 'f', 4, 64)
			_ = rows.Write([]string{asText(schema.Classes[best]), probability})
		}
		machine.Reset()
	}
	rows.Flush()
	return rows.Error()
}

// formatValue shows five digits of the labels' spread, wherever their mean lies.
func formatValue(value, deviation float64) string {
	return strconv.FormatFloat(value, 'f', max(0, 4-int(math.Floor(math.Log10(deviation)))), 64)
}

// asText keeps a spreadsheet from running a label as a formula.
func asText(label string) string {
	if strings.IndexAny(label, "=+-@\t\r") != 0 {
		return label
	}
	if value, err := strconv.ParseFloat(label, 64); err == nil && isFinite(value) {
		return label
	}
	return "'" + label
}
