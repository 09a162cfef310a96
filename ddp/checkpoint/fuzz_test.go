package checkpoint

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func framed(header string, dataBytes int) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), make([]byte, dataBytes))
}

var malformed = map[string][]byte{
	"has 3 bytes":        {1, 2, 3},
	"the limit is":       append(binary.LittleEndian.AppendUint64(nil, 1<<40), "{}"...),
	"header alone needs": framed("{}", 0)[:9],
	"header is corrupt":  framed("[1]", 0),
	"F7":                 framed(`{"a":{"dtype":"F7","shape":[1],"data_offsets":[0,4]}}`, 4),
	"bytes 4 to 8":       framed(`{"a":{"dtype":"F32","shape":[1],"data_offsets":[4,8]}}`, 8),
	"bytes 0 to 8":       framed(`{"a":{"dtype":"F32","shape":[1],"data_offsets":[0,8]}}`, 8),
	"bytes 0 to 0":       framed(`{"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`, 0),
	`tensor "b"`:         framed(`{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},"b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}}`, 3),
	"3 of its 4 bytes":   framed(`{"a":{"dtype":"F32","shape":[],"data_offsets":[0,4]}}`, 3),
	"1 bytes follow":     framed("{}", 1),
}

func TestMalformedHeaders(t *testing.T) {
	for want, file := range malformed {
		if _, err := readHeader(bytes.NewReader(file), int64(len(file))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want one with %q", err, want)
		}
	}
}

// Whatever header is accepted, its tensors must lie inside the file.
func FuzzHeader(f *testing.F) {
	for _, file := range malformed {
		f.Add(file)
	}
	fixtures, _ := filepath.Glob("testdata/*" + extension)
	for _, path := range fixtures {
		file, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		h, err := readHeader(bytes.NewReader(file), int64(len(file)))
		if err != nil {
			return
		}
		data := file[len(h.raw):]
		for name, info := range h.tensors {
			want := float64(info.DType.Size())
			for _, n := range info.Shape {
				want *= float64(n)
			}
			if got := len(data[info.DataOffsets[0]:info.DataOffsets[1]:len(data)]); float64(got) != want && !slices.Contains(info.Shape, 0) {
				t.Errorf("tensor %q has %d bytes, want %v", name, got, want)
			}
		}
		if r, err := h.record(); err == nil && h.verify(bytes.NewReader(file)) == nil && r.Steps < 0 {
			t.Errorf("accepted %d steps", r.Steps)
		}
	})
}
