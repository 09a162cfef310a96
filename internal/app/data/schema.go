package data

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// Schema is what must be kept of training data to apply a model to more.
type Schema struct {
	// Shape is a sample's number of features, or its channels, height and width.
	Shape []int `json:"shape"`
	// Columns names the features of a table that had a header.
	Columns []string `json:"columns,omitempty"`
	// Unused are a table's other columns, the label's among them, counted from 0.
	Unused []int `json:"unused,omitempty"`
	// Categories has an entry for each column of features, if any is text: its
	// sorted values, each of which is a feature, or nil for a column of numbers.
	Categories [][]string `json:"categories,omitempty"`
	// Classes are the label names, unless the label is a Quantity.
	Classes  []string  `json:"classes,omitempty"`
	Quantity *Quantity `json:"quantity,omitempty"`
	// Mean and Deviation have one value for each feature, or for each channel.
	Mean      []float32 `json:"mean"`
	Deviation []float32 `json:"deviation"`
}

// Quantity is the scale of a label that is a number. The model learns the
// label less its Mean, in units of its Deviation.
type Quantity struct {
	Mean      float64 `json:"mean"`
	Deviation float64 `json:"deviation"`
}

// Task returns what the model gives.
func (s *Schema) Task() Task {
	if s.Quantity != nil {
		return Regression
	}
	return Classification
}

// Outputs returns how many numbers the model gives for a sample.
func (s *Schema) Outputs() int { return max(1, len(s.Classes)) }

func (s *Schema) describeLabel() string {
	if s.Quantity != nil {
		return "a number (regression)"
	}
	return fmt.Sprintf("one of %d classes", len(s.Classes))
}

// sources counts the columns that the features come from.
func (s *Schema) sources() int {
	if s.Categories != nil {
		return len(s.Categories)
	}
	return s.size()
}

// encodedSize counts the features that some columns become.
func (s *Schema) encodedSize(columns int) int {
	for _, names := range s.Categories {
		columns += max(1, len(names)) - 1
	}
	return columns
}

// Check reports a schema, read back from a file, whose parts do not fit.
func (s *Schema) Check() error {
	size, err := sampleSize(s.Shape)
	if err != nil {
		return err
	}
	scaled := len(s.Shape) > 0 && len(s.Mean) == s.Shape[0] && len(s.Deviation) == s.Shape[0] && slices.Min(s.Deviation) > 0
	labelled := s.Quantity == nil && len(s.Classes) > 1 || s.Quantity != nil && s.Classes == nil && s.Quantity.Deviation > 0
	columns := s.sources()
	if !scaled || !labelled || s.encodedSize(columns) != size || s.Columns != nil && len(s.Columns) != columns ||
		len(allBut(columns+len(s.Unused), s.Unused...)) != columns ||
		slices.ContainsFunc(s.Categories, func(names []string) bool { return names != nil && len(names) == 0 }) {
		return errors.New("its scaling, columns and classes do not fit its shape")
	}
	return nil
}

// Standardize scales one sample in place, and fills its gaps with the mean.
func (s *Schema) Standardize(sample []float32) {
	span := len(sample) / len(s.Mean)
	for i, mean := range s.Mean {
		group, factor := sample[i*span:][:span], 1/s.Deviation[i]
		for j, value := range group {
			group[j] = (value - mean) * factor
			if isNaN(value) {
				group[j] = 0
			}
		}
	}
}

// fit measures the training part. Sums are taken about the first value, so
// that a large mean does not swamp a small variance.
func (s *Schema) fit(train Part) {
	type moments struct{ origin, count, sum, squares float64 }
	groups, sample := make([]moments, s.Shape[0]), make([]float32, train.values.width)
	span := len(sample) / len(groups)
	for row := range train.Len() {
		train.Read(row, sample)
		for i := range groups {
			group, sum, square := &groups[i], 0.0, 0.0
			for _, value := range sample[i*span:][:span] {
				if isNaN(value) {
					continue
				}
				if group.count == 0 {
					group.origin = float64(value)
				}
				offset := float64(value) - group.origin
				group.count++
				sum += offset
				square += float64(offset * offset) // the conversion forbids a fused multiply-add
			}
			group.sum += sum
			group.squares += square
		}
	}
	s.Mean, s.Deviation = make([]float32, len(groups)), make([]float32, len(groups))
	for i, group := range groups {
		count := max(1, group.count)
		offset := group.sum / count
		s.Mean[i], s.Deviation[i] = float32(group.origin+offset), 1
		if deviation := math.Sqrt(group.squares/count - float64(offset*offset)); deviation > smallestDeviation {
			s.Deviation[i] = float32(deviation)
		}
	}
	// Scaled like a number, a rare category would outweigh all else in its rows.
	next := 0
	for _, names := range s.Categories {
		for i := next; i < next+len(names) && len(s.Shape) == 1; i++ {
			s.Deviation[i] = 1
		}
		next += max(1, len(names))
	}
}

// Below smallestDeviation a feature counts as constant; its inverse would
// come near the end of float32.
const smallestDeviation = 1e-35

func (s *Schema) size() int {
	size, _ := sampleSize(s.Shape) // checked when the schema was made or read
	return size
}

// accepts lets flat features stand for an image, and the other way round.
func (s *Schema) accepts(shape []int) bool {
	size, _ := sampleSize(shape)
	return size == s.size() && (len(shape) != len(s.Shape) || slices.Equal(shape, s.Shape))
}
