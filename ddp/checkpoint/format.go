package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"strings"
	"unicode/utf8"

	"github.com/nlpodyssey/safetensors"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

// These names are the file format, which docs/checkpoints.md describes.
const (
	formatVersion = "1"
	extension     = ".safetensors"

	reservedPrefix = "lockstep."
	versionKey     = reservedPrefix + "format"
	recordKey      = reservedPrefix + "run"
	checksumKey    = reservedPrefix + "crc32c"
	blankChecksum  = "00000000"

	momentPrefix  = "optimizer/"
	scratchPrefix = "scratch/"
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
}

type optimizerRecord struct {
	Kind  string   `json:"kind"`
	Steps int64    `json:"steps"`
	Rate  *float64 `json:"learning_rate,omitempty"`
}

type samplerRecord struct {
	Seed    uint64 `json:"seed,string"`
	Samples int    `json:"samples"`
	Epoch   int    `json:"epoch"`
	Offset  int    `json:"offset"`
}

// kindOf tells apart the optimizers whose moments mean different things.
func kindOf(rule prim.Rule) string { return [...]string{"sgd", "momentum", "adam"}[rule.Moments()] }

// storedName keeps scratch tensors apart, since a reader may ignore them.
func storedName(t state.Tensor) string {
	if t.Role == state.Scratch {
		return scratchPrefix + t.Name
	}
	return t.Name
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
	metadata := map[string]string{versionKey: formatVersion, recordKey: string(encoded), checksumKey: blankChecksum}
	maps.Copy(metadata, callers)
	return metadata, err
}

// ours reports whether Save wrote the file. Any of our keys will do, so that
// damage to one does not make the file pass as another program's.
func (h *header) ours() bool {
	return h.metadata[versionKey] != "" || h.metadata[recordKey] != "" || h.metadata[checksumKey] != ""
}

func (h *header) checkVersion() error {
	if version := h.metadata[versionKey]; version != formatVersion {
		return fmt.Errorf("it has format %q, and this release reads %q; it is corrupt, or needs a newer Lockstep", version, formatVersion)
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
	o := r.Optimizer
	if r.Steps < 0 || o != nil && (o.Steps < 0 || o.Steps == math.MaxInt64 || o.Rate != nil && *o.Rate < 0) {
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
