package trainer

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"math"
	"path/filepath"
	"slices"

	"github.com/gofrs/flock"

	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/app/data"
	"github.com/lockstep/lockstep/internal/app/huggingface"
	"github.com/lockstep/lockstep/internal/app/models"
)

// Fine-tuning takes small steps, and few, so that the model keeps what it knows.
const tuningRate, tuningRateOfLoRA, tuningEpochs, tuningBatch, tuningLength = 5e-5, 3e-4, 3, 4, 256

// loadFolder sets up the fine-tuning of a Hugging Face model.
func (t *task) loadFolder(s Settings) (err error) {
	if t.folder, err = huggingface.Open(s.From); err != nil {
		return err
	}
	if s.Length > t.folder.MaxLength {
		return fmt.Errorf("--length is %d, but the max_position_embeddings of %s is %d", s.Length, s.From, t.folder.MaxLength)
	}
	_, tokens, err := readTokens(t.folder, s.Data)
	if err != nil {
		return err
	}
	const fewest, heldOutEvery = 20, 10
	if len(tokens) < fewest {
		return fmt.Errorf("%s has %d tokens, but training needs at least %d", s.Data, len(tokens), fewest)
	}
	t.config = t.folder.Model
	t.config.Batch, t.config.Sample = cmp.Or(s.Batch, tuningBatch), []int{cmp.Or(s.Length, min(tuningLength, t.folder.MaxLength))}
	t.config.Seed, t.config.LoRA, t.config.Recompute, t.config.Pretrained = s.Seed, s.LoRA, s.Recompute, true
	t.recipe.Epochs, t.recipe.LearningRate = cmp.Or(s.Epochs, tuningEpochs), cmp.Or(s.LearningRate, tuningRate)
	if s.LoRA > 0 {
		t.recipe.LearningRate = cmp.Or(s.LearningRate, tuningRateOfLoRA)
	}

	cut := len(tokens) - len(tokens)/heldOutEvery
	useText(t, tokens[:cut], tokens[cut-1:])
	t.baselineName = "the model before fine-tuning"
	t.scoreOf = func(sums totals) Score {
		loss := sums.loss / sums.count
		return Score{TestLoss: loss, Surprise: &Surprise{min(math.Exp(loss), math.MaxFloat64)}}
	}
	digest := sha256.New()
	_ = binary.Write(digest, binary.LittleEndian, tokens) // a hash takes any write
	t.digest = hex.EncodeToString(digest.Sum(nil))
	t.notes = []string{fmt.Sprintf("the text has %d tokens, in samples of %d", len(tokens), t.config.Sample[0])}
	return nil
}

func readTokens(folder *huggingface.Folder, path string) (text []byte, tokens []int32, err error) {
	if text, err = data.ReadText(path); err != nil {
		return nil, nil, err
	}
	if tokens, err = folder.Encode(text); err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	return text, tokens, nil
}

// checkFolders has rank 0, which alone reads and writes weights, refuse an
// unsuitable export, and note which model a checkpoint will descend from.
func (r *Run) checkFolders() (err error) {
	if r.task.folder == nil || r.group.Rank() > 0 {
		return nil
	}
	s := r.settings
	lock := filepath.Join(s.Export, huggingface.MarkerName)
	// A run that starts again has the lock already.
	if s.Export != "" && !slices.ContainsFunc(r.locks, func(held *flock.Flock) bool { return held.Path() == lock }) {
		if err := r.task.folder.CheckExport(s.Export); err != nil {
			return err
		}
		if err := r.claim(lock, "--export"); err != nil {
			return err
		}
	}
	if s.Checkpoint != "" {
		r.record.Base, err = r.task.folder.Digest()
	}
	return err
}

// withoutAdapters names the tensors that a Hugging Face folder has.
var withoutAdapters = checkpoint.WithNames(func(name string) string {
	if models.IsAdapter(name) {
		return ""
	}
	return name
})

// startFromFolder loads the weights, and scores them as the run's baseline.
func (r *Run) startFromFolder() error {
	if err := checkpoint.LoadWeights(r.settings.From, r.machine, withoutAdapters); err != nil {
		return Agree(r.group, err)
	}
	score, err := r.measure()
	if err == nil && !isFinite(score.TestLoss) {
		err = &SharedError{fmt.Sprintf("the model in %s has the loss %v before any training: its weights are damaged", r.settings.From, score.TestLoss)}
	}
	r.task.baseline, r.record.Baseline = score, &score
	return err
}

// ExportPath returns the file of the exported weights, or "" if there is none.
func (s Settings) ExportPath() string {
	if s.Export == "" {
		return ""
	}
	return filepath.Join(s.Export, "model.safetensors")
}

// Export writes the model that Train has left, with any adapters merged in, as
// a folder that transformers loads. It does nothing if the settings name none.
func (r *Run) Export(result *Result) error {
	s := r.settings
	if s.Export == "" {
		return nil
	}
	merged := checkpoint.WithEdit(func(name string, weight []float32) error {
		r.model.Merge(name, weight)
		return nil
	})
	if err := checkpoint.SaveWeights(s.ExportPath(), r.machine, withoutAdapters, merged, checkpoint.WithType(checkpoint.Type(s.ExportType))); err != nil {
		return Agree(r.group, err)
	}
	var err error
	if r.group.Rank() == 0 {
		err = r.describeExport(result)
	}
	if err := Agree(r.group, err); err != nil {
		return err
	}
	r.lead().Info().Str("folder", s.Export).Msg("exported")
	return nil
}

func (r *Run) describeExport(result *Result) error {
	about, err := json.MarshalIndent(struct {
		Recipe Recipe `json:"recipe"`
		Epoch
	}{r.record.Recipe, result.Last}, "", "  ")
	if err != nil {
		return err
	}
	return r.task.folder.Export(r.settings.Export, r.settings.ExportType, about)
}
