package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nlpodyssey/safetensors"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

// These names are the file format, which docs/checkpoints.md describes.
const (
	extension = ".safetensors"

	reservedPrefix = "lockstep."
	versionKey     = reservedPrefix + "format"
	recordKey      = reservedPrefix + "run"
	checksumKey    = reservedPrefix + "crc32c"
	blankChecksum  = "00000000"

	momentPrefix  = "optimizer/"
	scratchPrefix = "scratch/"
	rankPrefix    = "rank/"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

var storedTypes = [...]safetensors.DType{
	prim.Float32: safetensors.F32, prim.Float64: safetensors.F64,
	prim.Float16: safetensors.F16, prim.BFloat16: safetensors.BF16,
	prim.Int64: safetensors.I64, prim.Int32: safetensors.I32, prim.Byte: safetensors.U8,
}

// record is the state of a run apart from its tensors.
type record struct {
	Steps     int64            `json:"steps"`
	Seed      uint64           `json:"seed,string"`
	Draws     uint64           `json:"draws"`
	Optimizer *optimizerRecord `json:"optimizer,omitempty"`
	Sampler   *samplerRecord   `json:"sampler,omitempty"`

	// Format 2 adds these.
	Generation int64             `json:"generation,omitempty"`
	Further    []optimizerRecord `json:"further_optimizers,omitempty"`
	LeftOut    []leftOutRecord   `json:"left_out,omitempty"`
	Unlisted   []string          `json:"unlisted,omitempty"`
	Ranks      int               `json:"ranks,omitempty"` // if each has tensors of its own
}

// version returns the oldest format that holds the record, so that an older
// release reads all that it can read whole.
func (r *record) version() string {
	isOld := r.Generation == 0 && r.Ranks == 0 && len(r.Further)+len(r.LeftOut)+len(r.Unlisted) == 0
	if isOld && (r.Optimizer == nil || r.Optimizer.Order == nil && slices.Contains([]string{"sgd", "momentum", "adam"}, r.Optimizer.Kind)) {
		return "1"
	}
	return "2"
}

func (r *record) optimizers() []optimizerRecord {
	if r.Optimizer == nil {
		return nil
	}
	return append([]optimizerRecord{*r.Optimizer}, r.Further...)
}

// leftOutRecord is an optimizer whose state the file lacks, and the first parameter that it updated.
type leftOutRecord struct {
	Optimizer string `json:"optimizer"`
	Parameter string `json:"parameter"`
}

type optimizerRecord struct {
	Kind  string   `json:"kind"`
	Steps int64    `json:"steps"`
	Rate  *float64 `json:"learning_rate,omitempty"`
	Order []string `json:"parameters,omitempty"`
}

type samplerRecord struct {
	Seed    uint64 `json:"seed,string"`
	Samples int    `json:"samples"`
	Epoch   int    `json:"epoch"`
	Offset  int    `json:"offset"`
}

// momentsOf returns what the names of an optimizer's moments start with.
func momentsOf(optimizer int) string {
	if optimizer == 0 {
		return momentPrefix
	}
	return fmt.Sprintf("%s#%d/", momentPrefix, optimizer+1)
}

// ofRank returns the name of one rank's value of a tensor that each has its own of.
func ofRank(rank int, name string) string {
	if rank == 0 {
		return name
	}
	return fmt.Sprintf("%s%d/%s", rankPrefix, rank, name)
}

// stored gives a machine's tensor, or an optimizer's, its name in a checkpoint.
// Moments and scratch tensors are kept apart, since a reader may ignore them.
func stored(t state.Tensor, optimizer int) state.Tensor {
	switch t.Role {
	case state.Scratch:
		t.Name = scratchPrefix + t.Name
	case state.Moment:
		t.Name = momentsOf(optimizer) + t.Name
	}
	return t
}

// withRecord returns the caller's metadata together with ours.
func withRecord(callers map[string]string, r record) (map[string]string, error) {
	for key, value := range callers {
		if strings.HasPrefix(key, reservedPrefix) {
			return nil, fmt.Errorf("metadata key %q starts with %q, which is reserved", key, reservedPrefix)
		}
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return nil, fmt.Errorf("metadata %q is not UTF-8 text; encode binary data first", key)
		}
	}
	encoded, err := json.Marshal(r)
	metadata := map[string]string{versionKey: r.version(), recordKey: string(encoded), checksumKey: blankChecksum}
	maps.Copy(metadata, callers)
	return metadata, err
}

// ours reports whether Save wrote the file. Any of our keys will do, so that
// damage to one does not make the file pass as another program's.
func (h *header) ours() bool {
	return h.metadata[versionKey] != "" || h.metadata[recordKey] != "" || h.metadata[checksumKey] != ""
}

func (h *header) checkVersion() error {
	if version := h.metadata[versionKey]; version != "1" && version != "2" {
		return fmt.Errorf("it has format %q, and this release reads formats 1 and 2; it is corrupt, or needs a newer Lockstep", version)
	}
	return nil
}

func (h *header) record() (r record, err error) {
	if !h.ours() {
		return r, errors.New("it is a safetensors file but not a checkpoint; LoadWeights reads weights alone")
	}
	if err := h.checkVersion(); err != nil {
		return r, err
	}
	if err := json.Unmarshal([]byte(h.metadata[recordKey]), &r); err != nil {
		return r, fmt.Errorf("it is corrupt: %s: %w", recordKey, err)
	}
	outOfRange := func(o optimizerRecord) bool {
		// Only Barzilai and Borwein's rule can arrive at a negative rate.
		return o.Steps < 0 || o.Steps == math.MaxInt64 || o.Rate != nil && *o.Rate < 0 && o.Order == nil
	}
	if r.Steps < 0 || r.Generation < 0 || r.Generation == math.MaxInt64 || slices.ContainsFunc(r.optimizers(), outOfRange) {
		return r, fmt.Errorf("it is corrupt: %s has a step count or rate out of range", recordKey)
	}
	return r, nil
}

// callersMetadata leaves out our keys.
func (h *header) callersMetadata() map[string]string {
	metadata := map[string]string{}
	for key, value := range h.metadata {
		if !strings.HasPrefix(key, reservedPrefix) {
			metadata[key] = value
		}
	}
	return metadata
}
