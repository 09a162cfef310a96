package trainer

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/app/data"
)

const (
	recordKey = "ddptrain"
	// A run of version 1 keeps it when it resumes, and with it the way that it
	// read a table: every column a feature, and every label a class.
	recordVersion = 2
)

// record is what the trainer keeps in a checkpoint's metadata.
type record struct {
	Version int          `json:"version"`
	Recipe  Recipe       `json:"recipe"`
	World   int          `json:"world"`
	Digest  string       `json:"data_sha256"`
	Sample  []int        `json:"sample"`
	Schema  *data.Schema `json:"schema,omitempty"`
	History History      `json:"history"`
	// Base is the digest of the model that is being fine-tuned, and Baseline its score.
	Base     string `json:"base_sha256,omitempty"`
	Baseline *Score `json:"baseline,omitempty"`
}

// readRecord returns the text of the record in a checkpoint or a folder of them.
func readRecord(path string) (string, error) {
	metadata, err := checkpoint.ReadMetadata(path)
	if err != nil {
		return "", err
	}
	if metadata[recordKey] == "" {
		return "", fmt.Errorf("the checkpoint in %s was not written by ddptrain: use another folder", path)
	}
	return metadata[recordKey], nil
}

func parseRecord(text, path string) (*record, error) {
	r := new(record)
	err := json.Unmarshal([]byte(text), r)
	switch {
	case r.Version > recordVersion:
		return nil, fmt.Errorf("the checkpoint in %s is from a newer ddptrain: use that one", path)
	case err == nil && r.Schema != nil:
		err = r.Schema.Check()
	}
	if err == nil && (!r.History.valid() || r.Base != "" && (r.Baseline == nil || r.Baseline.Surprise == nil)) {
		err = errors.New("its history is impossible")
	}
	if err != nil {
		return nil, fmt.Errorf("the checkpoint in %s has a damaged record: %w", path, err)
	}
	return r, nil
}

// differences lists what forbids continuing the saved run as this one. The
// number of epochs may change, and so may that of ranks, with the batch. A run
// that diverged may go on with a lower rate or a tighter clip.
func (r *record) differences(saved *record) string {
	var found []string
	differ := func(flag string, then, now any) {
		if then != now {
			found = append(found, fmt.Sprintf("--%s %v (now %v)", flag, then, now))
		}
	}
	then, now := saved.Recipe, r.Recipe
	if differ("model", then.Model, now.Model); found != nil {
		return found[0]
	}
	if r.Schema != nil && saved.Schema != nil {
		differ("task", saved.Schema.Task(), r.Schema.Task())
	}
	differ("width", then.Width, now.Width)
	differ("depth", then.Depth, now.Depth)
	if r.Schema == nil && len(saved.Sample) == 1 {
		differ("length", saved.Sample[0], r.Sample[0])
	}
	differ("lora", then.LoRA, now.LoRA)
	differ("seed", then.Seed, now.Seed)
	differ("optimizer", then.Optimizer, now.Optimizer)
	if now.LearningRate > then.LearningRate {
		differ("lr", then.LearningRate, now.LearningRate)
	}
	differ("weight-decay", then.WeightDecay, now.WeightDecay)
	if then.Clip > 0 && (now.Clip == 0 || now.Clip > then.Clip) {
		differ("clip", then.Clip, now.Clip)
	}
	differ("compress", then.Compression.Method, now.Compression.Method)
	differ("powersgd-rank", then.Compression.Rank, now.Compression.Rank)
	differ("sync-batch-norm", then.SyncBatchNorm, now.SyncBatchNorm)
	if saved.World == r.World {
		differ("batch", then.Batch, now.Batch)
		differ("accumulate", then.Accumulate, now.Accumulate)
	}
	if saved.Digest != r.Digest || r.Schema != nil && saved.Schema != nil && !slices.EqualFunc(r.Schema.Categories, saved.Schema.Categories, slices.Equal) {
		found = append(found, "other data")
	}
	if saved.Base != r.Base {
		found = append(found, "another model in --from")
	}
	return strings.Join(found, ", ")
}
