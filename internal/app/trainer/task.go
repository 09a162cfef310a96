package trainer

import (
	"cmp"
	"math"

	"github.com/lockstep/lockstep/internal/app/data"
	"github.com/lockstep/lockstep/internal/app/huggingface"
	"github.com/lockstep/lockstep/internal/app/models"
)

const usualEpochs, usualRate, usualRateOfSGD, usualDecay = 10, 1e-3, 0.05, 0.01

// task is the data of a run, and the model that fits it.
type task struct {
	config models.Config
	// recipe is that of the settings, with all but the model's sizes chosen.
	recipe      Recipe
	train, test feed
	// baseline is a score to beat: as a rule, that of a model that ignores its input.
	baseline     Score
	baselineName string
	// scoreOf turns the sums over the held-out data into a score.
	scoreOf func(totals) Score
	// folder is the model to fine-tune, if there is one.
	folder *huggingface.Folder
	// schema is nil for text, and prompt is nil for all else.
	schema *data.Schema
	prompt []byte
	digest string
	uses   []data.Use
	notes  []string
}

// loadTask reads the data as a run with that version of the record does.
func loadTask(s Settings, world, version int) (*task, error) {
	t := &task{
		config: models.Config{Name: s.Model, Width: s.Width, Depth: s.Depth, Batch: s.Batch, Seed: s.Seed, Recompute: s.Recompute},
		recipe: s.Recipe, scoreOf: classScore, baselineName: "always the commonest class",
	}
	t.recipe.Epochs, t.recipe.LearningRate = cmp.Or(s.Epochs, usualEpochs), cmp.Or(s.LearningRate, usualRate)
	if s.Optimizer == "sgd" {
		t.recipe.LearningRate = cmp.Or(s.LearningRate, usualRateOfSGD)
	}
	if s.Optimizer == "adamw" && !s.DecayGiven {
		t.recipe.WeightDecay = usualDecay
	}
	if s.From != "" {
		return t, t.loadFolder(s)
	}
	if t.config.Input() == models.Tokens {
		if s.Length > 0 {
			t.config.Sample = []int{s.Length}
		}
		return t, t.loadText(s.Data)
	}
	opts := s.Columns
	opts.Images, opts.Verbatim = t.config.Input() == models.Images, version == 1
	set, err := data.Load(s.Data, opts)
	if err != nil {
		return nil, err
	}
	t.schema, t.digest, t.uses, t.notes = &set.Schema, set.Digest, set.Uses, set.Notes
	t.config.Sample, t.config.Classes = set.Schema.Shape, set.Schema.Outputs()
	if version > 1 && s.Model == "mlp" && s.Width == 0 && s.Depth == 0 && isSmallTable(set) {
		t.sizeForSmallTable(s, set.Train.Len(), world)
	}
	if set.Schema.Task() == data.Classification {
		train, test := classes{set.Train, t.schema}, classes{set.Test, t.schema}
		t.train, t.test, t.baseline = train, test, classBaseline(train.counts(), test.counts())
		return t, nil
	}
	t.train, t.test = quantities{set.Train, t.schema}, quantities{set.Test, t.schema}
	t.baselineName = "always the mean"
	heldOut := set.Test.Scale()
	t.scoreOf = func(sums totals) Score {
		loss := sums.loss / sums.count
		return Score{TestLoss: loss, Fit: &Fit{1 - loss/(heldOut.Deviation*heldOut.Deviation), math.Sqrt(loss) * set.Schema.Quantity.Deviation}}
	}
	// The labels are scaled so that the training part's mean is 0.
	t.baseline = t.scoreOf(totals{loss: heldOut.Mean*heldOut.Mean + heldOut.Deviation*heldOut.Deviation, count: 1})
	return t, nil
}

func isSmallTable(set *data.Set) bool {
	const mostRows, mostCells = 1200, 1 << 16
	return set.Uses != nil && (set.Train.Len() <= mostRows || set.Train.Len()*len(set.Uses) <= mostCells)
}

// sizeForSmallTable replaces the usual sizes, with which a few hundred rows
// would give millions of weights a few dozen steps.
func (t *task) sizeForSmallTable(s Settings, samples, world int) {
	const width, depth, samplesInStep, steps, fewestEpochs, mostEpochs = 64, 2, 32, 1200, 20, 200
	t.config.Width, t.config.Depth = width, depth
	t.config.Batch = cmp.Or(s.Batch, max(1, samplesInStep/world))
	perStep := max(samplesInStep, s.Batch*world) * s.Accumulate
	t.recipe.Epochs = cmp.Or(s.Epochs, min(mostEpochs, max(fewestEpochs, steps/((samples+perStep-1)/perStep))))
	if s.Optimizer != "sgd" {
		t.recipe.LearningRate = cmp.Or(s.LearningRate, 3*usualRate)
	}
	// So many epochs would otherwise learn the rows by heart.
	if !s.DecayGiven {
		t.recipe.WeightDecay = usualDecay
	}
}

func (t *task) loadText(path string) (err error) {
	t.config.Classes = models.Vocabulary
	if t.config, err = t.config.Resolve(); err != nil {
		return err
	}
	text, err := data.LoadText(path)
	if err != nil {
		return err
	}
	useText(t, text.Train, text.Test)
	t.digest, t.prompt = text.Digest, text.Test[1:][:min(promptBytes, len(text.Test)-1)]
	return nil
}

// useText shortens the model's samples if the text cannot fill one.
func useText[T byte | int32](t *task, trainText, testText []T) {
	length := min(t.config.Sample[0], len(trainText)-1)
	train, test := windows[T]{trainText, length, true}, windows[T]{testText, length, false}
	t.config.Sample, t.train, t.test = []int{length}, train, test
	t.baseline = classBaseline(train.counts(t.config.Classes), test.counts(t.config.Classes))
}
