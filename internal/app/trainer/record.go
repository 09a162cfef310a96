package trainer

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/app/data"
)

const (
	checkpointName = "checkpoint.safetensors"
	recordKey      = "ddptrain"
	recordVersion  = 1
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
	if err == nil && !r.History.valid() {
		err = errors.New("its history is impossible")
	}
	if err != nil {
		return nil, fmt.Errorf("the checkpoint in %s has a damaged record: %w", path, err)
	}
	return r, nil
}

// CheckpointPath returns the file that the run saves to, or "" if it does not save.
func (s Settings) CheckpointPath() string {
	if s.Checkpoint == "" {
		return ""
	}
	return filepath.Join(s.Checkpoint, checkpointName)
}

// openFolder returns the record of the checkpoint in a folder, or "" if it has none.
func openFolder(folder string) (string, error) {
	text, err := readRecord(folder)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return text, err
}

// differences lists what forbids continuing the saved run as this one. The
// number of epochs may change, and so may that of ranks, with the batch.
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
	differ("width", then.Width, now.Width)
	differ("depth", then.Depth, now.Depth)
	differ("seed", then.Seed, now.Seed)
	differ("optimizer", then.Optimizer, now.Optimizer)
	differ("lr", then.LearningRate, now.LearningRate)
	differ("weight-decay", then.WeightDecay, now.WeightDecay)
	differ("clip", then.Clip, now.Clip)
	differ("compress", then.Compression.Method, now.Compression.Method)
	differ("powersgd-rank", then.Compression.Rank, now.Compression.Rank)
	differ("sync-batch-norm", then.SyncBatchNorm, now.SyncBatchNorm)
	if saved.World == r.World {
		differ("batch", then.Batch, now.Batch)
		differ("accumulate", then.Accumulate, now.Accumulate)
	}
	if saved.Digest != r.Digest {
		found = append(found, "other data")
	}
	return strings.Join(found, ", ")
}
