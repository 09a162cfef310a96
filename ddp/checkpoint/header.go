package checkpoint

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"math/bits"
	"slices"
	"unicode/utf8"

	"github.com/nlpodyssey/safetensors"

	"github.com/lockstep/lockstep/internal/engine/state"
	"github.com/lockstep/lockstep/internal/prim"
)

// The safetensors library decodes the header's JSON. Its reader and writer want
// whole files and tensors in memory, so the framing is done here.
const (
	lengthBytes    = 8
	maxHeaderBytes = 16 << 20 // about 100,000 tensors
	metadataName   = "__metadata__"
)

// header is the start of a safetensors file, up to the tensors' data.
type header struct {
	raw       []byte
	metadata  map[string]string
	tensors   map[string]*safetensors.TensorInfo
	dataBytes uint64
}

// readHeader reads the header of a file, and checks it against the file's size.
func readHeader(file io.ReaderAt, size int64) (*header, error) {
	if size < lengthBytes {
		return nil, fmt.Errorf("it is truncated or not a safetensors file: it has %d bytes", size)
	}
	raw := make([]byte, lengthBytes)
	if _, err := file.ReadAt(raw, 0); err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint64(raw)
	switch {
	case string(raw) == "version ":
		return nil, errors.New("it is a Git LFS pointer and holds no weights; fetch the real file with git lfs pull")
	case bytes.HasPrefix(raw, []byte("PK\x03\x04")):
		return nil, errors.New("it is a zip archive, as torch.save writes, and not a safetensors file; write it with safetensors.torch.save_file")
	case length > maxHeaderBytes:
		return nil, fmt.Errorf("it is corrupt or not a safetensors file: its header claims %d bytes, and the limit is %d", length, maxHeaderBytes)
	case length > uint64(size-lengthBytes):
		return nil, fmt.Errorf("it is truncated: it has %d bytes, and its header alone needs %d", size, lengthBytes+length)
	}
	raw = make([]byte, lengthBytes+length)
	if _, err := file.ReadAt(raw, 0); err != nil {
		return nil, err
	}
	h, err := parseHeader(raw)
	if err != nil {
		return nil, err
	}
	switch have := uint64(size) - uint64(len(raw)); {
	case have < h.dataBytes:
		return nil, fmt.Errorf("it is truncated: it has %d of its %d bytes of data", have, h.dataBytes)
	case have > h.dataBytes:
		return nil, fmt.Errorf("it is corrupt: %d bytes follow its last tensor", have-h.dataBytes)
	}
	return h, nil
}

// parseHeader decodes a header, its length field included, and checks that the
// tensors tile the data with neither gap nor overlap.
func parseHeader(raw []byte) (*header, error) {
	var decoded safetensors.Metadata
	if err := json.Unmarshal(raw[lengthBytes:], &decoded); err != nil {
		return nil, fmt.Errorf("its header is corrupt or unsupported: %.300s", err.Error())
	}
	h := &header{raw: raw, metadata: decoded.Metadata(), tensors: decoded.Tensors()}
	for _, name := range h.names() {
		info := h.tensors[name]
		size, overflow := info.DType.Size(), uint64(0)
		for _, n := range info.Shape {
			var high uint64
			high, size = bits.Mul64(size, n)
			overflow |= high
		}
		start, end := info.DataOffsets[0], info.DataOffsets[1]
		if overflow != 0 || start != h.dataBytes || end < start || end-start != size {
			return nil, fmt.Errorf("its header is corrupt: tensor %q, %v%v, cannot lie at bytes %d to %d", name, info.DType, info.Shape, start, end)
		}
		h.dataBytes = end
	}
	return h, nil
}

// names lists the tensors in the order of their data.
func (h *header) names() []string {
	return slices.SortedFunc(maps.Keys(h.tensors), func(a, b string) int {
		return cmp.Or(slices.Compare(h.tensors[a].DataOffsets[:], h.tensors[b].DataOffsets[:]), cmp.Compare(a, b))
	})
}

// encodeHeader lays out the tensors in the order given.
func encodeHeader(tensors []state.Tensor, metadata map[string]string) ([]byte, error) {
	entries := map[string]any{metadataName: metadata}
	end := uint64(0)
	for _, t := range tensors {
		name := t.Name
		if _, taken := entries[name]; taken || !utf8.ValidString(name) {
			return nil, fmt.Errorf("the name %q is used twice or is not valid; give each parameter its own with gorgonia.WithName", name)
		}
		start := end
		end += uint64(prim.Count(t.Shape) * t.DType.Size())
		entries[name] = safetensors.TensorInfo{DType: storedTypes[t.DType], Shape: storedShape(t.Shape), DataOffsets: [2]uint64{start, end}}
	}
	text, err := json.Marshal(entries)
	if err != nil {
		return nil, err
	}
	length := prim.RoundUp(len(text), lengthBytes)
	if length > maxHeaderBytes {
		return nil, fmt.Errorf("the header would take %d bytes, and the limit is %d; save less metadata", length, maxHeaderBytes)
	}
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(length)), text, bytes.Repeat([]byte{' '}, length-len(text))), nil
}

func storedShape(shape []int) []uint64 {
	stored := make([]uint64, len(shape))
	for i, n := range shape {
		stored[i] = uint64(n)
	}
	return stored
}

// verify checks a file that Save wrote against its checksum, which covers every
// byte, the checksum's own digits read as zeros. Other files have none.
func (h *header) verify(file io.ReaderAt) error {
	if !h.ours() {
		return nil
	}
	if err := h.checkVersion(); err != nil {
		return err
	}
	entry := func(digits string) []byte { return []byte(`"` + checksumKey + `":"` + digits + `"`) }
	want := h.metadata[checksumKey]
	sum := crc32.New(castagnoli)
	sum.Write(bytes.Replace(h.raw, entry(want), entry(blankChecksum), 1))
	if _, err := io.Copy(sum, io.NewSectionReader(file, int64(len(h.raw)), int64(h.dataBytes))); err != nil {
		return err
	}
	if checksumDigits(sum.Sum32()) != want {
		return errors.New("it is corrupt, or was edited: its checksum does not match")
	}
	return nil
}

func checksumDigits(sum uint32) string { return fmt.Sprintf("%08x", sum) }
