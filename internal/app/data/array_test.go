package data

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"gorgonia.org/tensor"
)

func idx(values []byte, shape ...uint32) string {
	head, _ := binary.Append([]byte{0, 0, 8, byte(len(shape))}, binary.BigEndian, shape)
	return string(head) + string(values)
}

// The samples that testdata/make.py saves.
func fixture() (x, y []byte) {
	for i := range 20 * 12 {
		x = append(x, byte(i%251))
	}
	return x, bytes.Repeat([]byte{0, 1}, 10)
}

func TestEveryArrayFormReadsAlike(t *testing.T) {
	x, y := fixture()
	var table strings.Builder
	for i, label := range y {
		for _, value := range x[12*i:][:12] {
			fmt.Fprint(&table, value, ",")
		}
		fmt.Fprintln(&table, label)
	}
	folder := t.TempDir()
	write(t, folder, "train-images-idx2-ubyte.gz", gzipped(idx(x, 20, 12)))
	write(t, folder, "train-labels-idx1-ubyte", idx(y, 20))
	write(t, folder, "train-labels-idx1-ubyte.gz", gzipped(idx(y, 20)))
	paths, _ := filepath.Glob("testdata/table*.npy")
	paths = append(paths, folder, "testdata/named.npz", "testdata/unnamed.npz", "testdata/one_hot.npz", "testdata/strings.npz")
	var values []float32
	for i, label := range y {
		for _, value := range append(x[12*i:12*i+12:12*i+12], label) {
			values = append(values, float32(value))
		}
	}
	var gorgonias bytes.Buffer
	if err := tensor.New(tensor.WithShape(20, 13), tensor.WithBacking(values)).WriteNpy(&gorgonias); err != nil {
		t.Fatal(err)
	}
	const head = `{"shape":(20,13),"fortran_order":False,"descr":"<f4"}` + "\n"
	third, _ := binary.Append(binary.LittleEndian.AppendUint32([]byte("\x93NUMPY\x03\x00"), uint32(len(head))), binary.LittleEndian, []byte(head))
	third, _ = binary.Append(third, binary.LittleEndian, values)
	paths = append(paths, file(t, gorgonias.String()), file(t, string(third)))
	want := load(t, file(t, table.String()), Options{})
	for _, path := range paths {
		if got := load(t, path, Options{}); got.Digest != want.Digest {
			t.Errorf("%s is read as %+v, want %+v", path, got.Schema, want.Schema)
		}
	}
}

func TestChannelsComeFirst(t *testing.T) {
	set := load(t, "testdata/channels_last.npz", Options{})
	if !slices.Equal(set.Schema.Shape, []int{2, 6, 3}) || set.Train.Len() != 14 || set.Test.Len() != 6 {
		t.Fatalf("shape %v, %d and %d samples", set.Schema.Shape, set.Train.Len(), set.Test.Len())
	}
	inputs, err := LoadInputs("testdata/channels_last.npz", set.Schema)
	if err != nil {
		t.Fatal(err)
	}
	got := make([]float32, 36)
	for first, read := range map[int]func(int, []float32){0: set.Train.Read, 14: inputs.Read} {
		read(1, got)
		for i, value := range got {
			channel, row, column := i/18, i/3%6, i%3
			if want := 12*(first+1) + 6*(row/3) + 2*column + channel; value != float32(want) {
				t.Fatalf("sample %d, value %d is %v, want %d", first+1, i, value, want)
			}
		}
	}
}

func TestFaultyIDXFilesAreNamed(t *testing.T) {
	x, y := fixture()
	zeros := gzipped(string(make([]byte, 1<<20)))
	for want, images := range map[string]string{
		"images.idx: it is truncated (unexpected EOF at sample 20 of 20)": idx(x[:239], 20, 3, 4),
		"images.idx: it is truncated (unexpected EOF in its header)":      idx(nil, 20, 3, 4)[:9],
		"images.idx: it is truncated (unexpected EOF at sample 1 of":      idx(nil, 60_000_000, 28, 28),
		"images.idx: it goes on past":                                     idx(x, 19, 3, 4),
		"labels.idx: it has 20 labels, but images.idx has 10":             idx(x, 10, 6, 4),
		"header claims shape [4000000000 28 28]":                          idx(x, 4e9, 28, 28),
		"a sample has shape [4000000000 4000000000]":                      idx(x, 1, 4e9, 4e9),
		"expands to more than 250 times":                                  gzipped(idx(nil, 10_000_000, 28, 28)) + strings.Repeat(zeros, 100),
		"not an IDX or NumPy file":                                        "<html>404</html>",
	} {
		folder := t.TempDir()
		write(t, folder, "images.idx", images)
		write(t, folder, "labels.idx", idx(y, 20))
		_, err := Load(folder, Options{})
		wantError(t, err, want)
	}
}

func TestFaultyNumPyFilesAreNamed(t *testing.T) {
	table, err := os.ReadFile("testdata/table.npy")
	if err != nil {
		t.Fatal(err)
	}
	var bomb bytes.Buffer
	archive := zip.NewWriter(&bomb)
	if _, err := archive.CreateRaw(&zip.FileHeader{Name: "x.npy", Method: zip.Deflate, UncompressedSize64: 1 << 40}); err != nil {
		t.Fatal(err)
	}
	archive.Close()
	for want, path := range map[string]string{
		"truncated (unexpected EOF at sample 20": file(t, string(table[:len(table)-8])),
		"the label of sample 20 is NaN":          file(t, string(table[:len(table)-16])+strings.Repeat("\xff", 16)),
		"past the limit of 500000000 samples":    file(t, strings.Replace(string(table), "(20, 13), }          ", "(900000000000, 13), }", 1)),
		"header claims 4294967295 bytes":         file(t, "\x93NUMPY\x02\x00\xff\xff\xff\xff"),
		"malformed":                              file(t, "\x93NUMPY\x01\x00\x04\x00abcd"),
		"x.npy: it expands":                      file(t, bomb.String()),
		"y.npy: its type is |O":                  "testdata/objects.npz",
		"give the folder":                        file(t, idx(make([]byte, 8), 2, 2, 2)),
		"holds no IDX or .npy files":             t.TempDir(),
	} {
		_, err := Load(path, Options{})
		wantError(t, err, want)
	}
}

// A damaged file may still be readable, but must never cause a panic.
func TestDamageGivesErrorsOnly(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	originals := [][]byte{[]byte(header + rows())}
	for _, name := range []string{"table.npy", "table_fortran.npy", "unnamed.npz", "strings.npz"} {
		content, err := os.ReadFile(filepath.Join("testdata", name))
		if err != nil {
			t.Fatal(err)
		}
		originals = append(originals, content)
	}
	folder, refused := t.TempDir(), 0
	for i := range 400 {
		content := slices.Clone(originals[i%len(originals)])
		for range 1 + random.IntN(3) {
			const likely = "0,;\"\n()' -\x00\xff"
			content[random.IntN(140)] = likely[random.IntN(len(likely))]
		}
		if _, err := Load(write(t, folder, "data", string(content)), Options{}); err != nil {
			refused++
		}
	}
	if refused < 200 {
		t.Errorf("only %d of 400 damaged files were refused", refused)
	}
}

func TestBytesStayBytes(t *testing.T) {
	m, row := newMatrix(blockValues/2), make([]float32, blockValues/2)
	firsts := []float32{0, 255, 3, 256, 1, 0.5, -1, 2, 7}
	for _, row[0] = range firsts {
		if err := m.add(row); err != nil {
			t.Fatal(err)
		}
	}
	for i, want := range firsts {
		if m.read(i, row); row[0] != want {
			t.Errorf("row %d starts with %v, want %v", i, row[0], want)
		}
	}
	if want := int64(blockValues * (1 + 4 + 4 + 4)); m.stored != want {
		t.Errorf("four blocks take %d bytes, want %d", m.stored, want)
	}
}
