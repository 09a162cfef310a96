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
	// Ignore names or numbers the columns that are not features, and Keep those
	// that are, though they look like identifiers.
	Ignore, Keep []string
	// Verbatim keeps all identifiers, as runs with a record of version 1 did.
	Verbatim bool
	// Task is chosen from the labels if it is empty.
	Task Task
	// Images reads a square number of features as a square image.
	Images bool
}

// Set is labelled data, ready to train on.
type Set struct {
	Schema      Schema
	Train, Test Part
	// Digest changes with any value or class, but not with the file's format.
	Digest string
	// Uses has an entry for each column, if the data is a table.
	Uses []Use
	// Notes say what was left out, such as a title, and what was filled in.
	Notes []string
}

// Part is the training or the held-out part of a Set.
type Part struct {
	values  *matrix
	classes []int32
	numbers []float64
	rows    []int32
}

// Len returns the number of samples.
func (p Part) Len() int { return len(p.rows) }

// Read copies a sample's unscaled features to dst.
func (p Part) Read(sample int, dst []float32) { p.values.read(int(p.rows[sample]), dst) }

// Class returns a sample's index in Schema.Classes.
func (p Part) Class(sample int) int { return int(p.classes[p.rows[sample]]) }

// Number returns a sample's label in a regression, scaled by Schema.Quantity.
func (p Part) Number(sample int) float64 { return p.numbers[p.rows[sample]] }

// samples is what a reader found: the cells of a table, or values of a shape.
// Rows from heldOut on, if it is not zero, are the data's own test part.
type samples struct {
	cells   *cells
	values  *matrix
	shape   []int
	labels  labels
	heldOut int
	notes   []string
}

// Load reads labelled data from a file or a folder. An empty path means the
// embedded digits.
func Load(path string, opts Options) (*Set, error) {
	if opts.Verbatim {
		opts.Task = Classification
	}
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
		if opts.Label != "" || opts.Ignore != nil || opts.Keep != nil {
			return nil, errors.New("it keeps labels in arrays of their own, so it has no columns to name")
		}
		return b.readLabelled()
	})
}

func (s *samples) assemble(opts Options) (set *Set, err error) {
	var kinds []kind
	if s.cells != nil {
		if kinds, err = s.cells.judge(opts); err != nil {
			return nil, err
		}
	}
	set = &Set{Schema: Schema{Shape: s.shape}, Notes: s.notes}
	if s.labels.task(opts.Task) == Regression {
		err = s.takeNumbers(set)
	} else {
		err = s.takeClasses(set)
	}
	if err == nil && s.cells != nil {
		err = s.takeColumns(set, kinds)
	}
	if err != nil {
		return nil, err
	}
	if size := set.Schema.Shape[0]; opts.Images && len(set.Schema.Shape) == 1 {
		side := int(math.Sqrt(float64(size)))
		if side*side != size {
			return nil, fmt.Errorf("its %d features do not form a square image: use the model mlp", size)
		}
		set.Schema.Shape = []int{1, side, side}
	}
	if set.Schema.Shape[0] > maxColumns {
		return nil, fmt.Errorf("it has %d features, past the limit of %d", set.Schema.Shape[0], maxColumns)
	}
	set.Train.values, set.Test.values = s.values, s.values
	set.Schema.fit(set.Train)

	digest := sha256.New()
	fmt.Fprintf(digest, "%v %d", set.Schema.Shape, s.heldOut)
	s.values.writeTo(digest)
	// A hash takes any write.
	_, _ = binary.Write(digest, binary.LittleEndian, set.Train.classes), binary.Write(digest, binary.LittleEndian, set.Train.numbers)
	set.Digest = hex.EncodeToString(digest.Sum(nil))
	return set, nil
}

func (s *samples) takeColumns(set *Set, kinds []kind) error {
	used := s.cells.describe(set, kinds)
	if used == nil {
		return fmt.Errorf("it has no column to learn from: %s", set.Notes[len(set.Notes)-1])
	}
	set.Schema.Shape = []int{set.Schema.encodedSize(len(used))}
	if _, err := sampleSize(set.Schema.Shape); err != nil {
		return err
	}
	values, notes, err := s.cells.encode(used, &set.Schema)
	s.values, set.Notes = values, append(set.Notes, notes...)
	return err
}

func (s *samples) takeClasses(set *Set) error {
	names, classes, err := s.labels.resolve()
	if err != nil {
		return err
	}
	set.Schema.Classes, set.Train.classes, set.Test.classes = names, classes, classes
	set.Train.rows, set.Test.rows = s.split(classes, len(names))
	if set.Test.Len() == 0 {
		return fmt.Errorf("its %d samples are too few to hold some out: a class needs at least %d", len(classes), heldOutEvery)
	}
	if s.labels.numeric() && len(names) > fewValues {
		set.Notes = append(set.Notes, fmt.Sprintf("the labels are taken for %d classes; --task regression takes them for numbers", len(names)))
	}
	if rare := set.rareClasses(); rare != nil {
		set.Notes = append(set.Notes, "classes with too few samples to be both trained on and tested: "+abbreviate(rare))
	}
	return nil
}

func (s *samples) takeNumbers(set *Set) error {
	if !s.labels.numeric() {
		return fmt.Errorf("regression needs labels that are numbers: %s", labelAdvice)
	}
	numbers := s.labels.values
	set.Train.numbers, set.Test.numbers = numbers, numbers
	set.Train.rows, set.Test.rows = s.split(make([]int32, len(numbers)), 1)
	scale := set.Train.Scale()
	if !(scale.Deviation > 0 && set.Test.Scale().Deviation > 0) {
		return fmt.Errorf("its %d samples are too few or too alike for regression: the labels must vary both in the training part and in the part held out", len(numbers))
	}
	for i, number := range numbers {
		numbers[i] = (number - scale.Mean) / scale.Deviation
	}
	set.Schema.Quantity = &scale
	set.Notes = append(set.Notes, "the labels are taken for numbers, so this is regression; --task classification takes them for classes")
	return nil
}

// Scale returns the mean and the deviation of a regression's labels.
func (p Part) Scale() Quantity {
	var mean, squares float64
	for sample := range p.Len() {
		offset := p.Number(sample) - mean
		mean += offset / float64(sample+1)
		squares += float64(offset * (p.Number(sample) - mean))
	}
	return Quantity{mean, math.Sqrt(squares / float64(p.Len()))}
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
		seen[classes[row]]++
		if seen[classes[row]]%heldOutEvery == 0 {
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
	if found.cells != nil {
		values, notes, err := found.cells.forModel(&schema)
		return &Inputs{values, append(found.notes, notes...)}, inFile(path, err)
	}
	if schema.Categories != nil {
		return nil, inFile(path, errors.New("it holds arrays, but the model was trained on a table with text: give such a table"))
	}
	if !schema.accepts(found.shape) {
		return nil, inFile(path, fmt.Errorf("its samples have shape %v, but the model was trained on %v", found.shape, schema.Shape))
	}
	return &Inputs{found.values, found.notes}, nil
}
