// Package data reads the trainer's inputs: tables, NumPy and IDX arrays, and
// text. It refuses what it cannot read exactly, and says where and why.
package data

import (
	"crypto/sha256"
	_ "embed" // for the digits
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
)

// digits is the test part of "Optical Recognition of Handwritten Digits" by
// E. Alpaydin and C. Kaynak (Bogazici University, 1998; UCI Machine Learning
// Repository).
//
//go:embed digits/digits.csv
var digits string

// heldOutEvery is the share of samples held out when the data has no test part.
const heldOutEvery = 5

// Options says how to read labelled data.
type Options struct {
	// Label is the name, or the number from 1, of a table's label column.
	Label string
	// Ignore names or numbers the columns that are not features.
	Ignore []string
	// Images reads a square number of features as a square image.
	Images bool
}

// Set is labelled data, ready to train on.
type Set struct {
	Schema      Schema
	Train, Test Part
	// Digest changes with any value or class, but not with the file's format.
	Digest string
	// Notes say what was left out, such as a title.
	Notes []string
}

// Part is the training or the held-out part of a Set.
type Part struct {
	values  *matrix
	classes []int32
	rows    []int32
}

// Len returns the number of samples.
func (p Part) Len() int { return len(p.rows) }

// Read copies a sample's unscaled features to dst.
func (p Part) Read(sample int, dst []float32) { p.values.read(int(p.rows[sample]), dst) }

// Class returns a sample's index in Schema.Classes.
func (p Part) Class(sample int) int { return int(p.classes[p.rows[sample]]) }

// samples is what a reader found. Rows from heldOut on, if it is not zero, are
// the data's own test part.
type samples struct {
	values  *matrix
	shape   []int
	columns []string
	labels  labels
	unused  []int
	heldOut int
	notes   []string
}

// Load reads labelled data from a file or a folder. An empty path means the
// embedded digits.
func Load(path string, opts Options) (*Set, error) {
	found, err := readLabelled(path, opts)
	if err != nil {
		return nil, inFile(path, err)
	}
	set, err := found.assemble(opts)
	return set, inFile(path, err)
}

func readLabelled(path string, opts Options) (*samples, error) {
	if path == "" {
		return readTable(strings.NewReader(digits), opts.pickColumns)
	}
	return readPath(path, opts.pickColumns, func(b bundle) (*samples, error) {
		if opts.Label != "" || opts.Ignore != nil {
			return nil, errors.New("it keeps labels in arrays of their own, so it has no columns to name")
		}
		return b.readLabelled()
	})
}

func (s *samples) assemble(opts Options) (*Set, error) {
	names, classes, err := s.labels.resolve()
	if err != nil {
		return nil, err
	}
	set := &Set{Schema: Schema{Shape: s.shape, Columns: s.columns, Unused: s.unused, Classes: names}, Notes: s.notes}
	if opts.Images && len(s.shape) == 1 {
		side := int(math.Sqrt(float64(s.shape[0])))
		if side*side != s.shape[0] {
			return nil, fmt.Errorf("its %d features do not form a square image: use the model mlp", s.shape[0])
		}
		set.Schema.Shape = []int{1, side, side}
	}
	if set.Schema.Shape[0] > maxColumns {
		return nil, fmt.Errorf("it has %d features, past the limit of %d", set.Schema.Shape[0], maxColumns)
	}
	set.Train, set.Test = Part{values: s.values, classes: classes}, Part{values: s.values, classes: classes}
	if set.Train.rows, set.Test.rows = s.split(classes, len(names)); set.Test.Len() == 0 {
		return nil, fmt.Errorf("its %d samples are too few to hold some out: a class needs at least %d", len(classes), heldOutEvery)
	}
	set.Schema.fit(set.Train)
	if rare := set.rareClasses(); rare != nil {
		set.Notes = append(set.Notes, "classes with too few samples to be both trained on and tested: "+abbreviate(rare))
	}

	digest := sha256.New()
	fmt.Fprintf(digest, "%v %d", set.Schema.Shape, s.heldOut)
	s.values.writeTo(digest)
	_ = binary.Write(digest, binary.LittleEndian, classes) // a hash takes any write
	set.Digest = hex.EncodeToString(digest.Sum(nil))
	return set, nil
}

// rareClasses may be slips of spelling.
func (set *Set) rareClasses() (names []string) {
	seen := make([][2]bool, len(set.Schema.Classes))
	for i, part := range []Part{set.Train, set.Test} {
		for sample := range part.Len() {
			seen[part.Class(sample)][i] = true
		}
	}
	for class, in := range seen {
		if !in[0] || !in[1] {
			names = append(names, set.Schema.Classes[class])
		}
	}
	return names
}

// split holds out a share of each class. The choice is the same in every run,
// so that runs with different seeds can be compared.
func (s *samples) split(classes []int32, count int) (train, test []int32) {
	rows := make([]int32, len(classes))
	for i := range rows {
		rows[i] = int32(i)
	}
	if s.heldOut > 0 {
		return rows[:s.heldOut], rows[s.heldOut:]
	}
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(rows), func(i, j int) { rows[i], rows[j] = rows[j], rows[i] })
	seen := make([]int, count)
	train = rows[:0]
	for _, row := range rows {
		if seen[classes[row]]++; seen[classes[row]]%heldOutEvery == 0 {
			test = append(test, row)
		} else {
			train = append(train, row)
		}
	}
	return train, test
}

// Inputs is unlabelled data, arranged as a model was trained to see it.
type Inputs struct {
	values *matrix
	// Notes say what was left out, such as a column that the model never saw.
	Notes []string
}

// Len returns the number of samples.
func (in *Inputs) Len() int { return in.values.rows }

// Read copies a sample's unscaled features to dst.
func (in *Inputs) Read(sample int, dst []float32) { in.values.read(sample, dst) }

// LoadInputs reads samples for a model that was trained on data of the given
// schema. Of a folder or archive it reads the test part, if there is one.
func LoadInputs(path string, schema Schema) (*Inputs, error) {
	found, err := readPath(path, schema.pickColumns, bundle.readInputs)
	if err != nil {
		return nil, inFile(path, err)
	}
	if !schema.accepts(found.shape) {
		return nil, inFile(path, fmt.Errorf("its samples have shape %v, but the model was trained on %v", found.shape, schema.Shape))
	}
	return &Inputs{found.values, found.notes}, nil
}
