package data

import (
	"errors"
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
	// Classes are the label names.
	Classes []string `json:"classes"`
	// Mean and Deviation have one value for each feature, or for each channel.
	Mean      []float32 `json:"mean"`
	Deviation []float32 `json:"deviation"`
}

// Check reports a schema, read back from a file, whose parts do not fit.
func (s *Schema) Check() error {
	size, err := sampleSize(s.Shape)
	if err != nil {
		return err
	}
	if len(s.Shape) == 0 || len(s.Mean) != s.Shape[0] || len(s.Deviation) != s.Shape[0] ||
		len(s.Classes) < 2 || len(allBut(size+len(s.Unused), s.Unused...)) != size || s.Columns != nil && len(s.Columns) != size || slices.Min(s.Deviation) <= 0 {
		return errors.New("its scaling, columns and classes do not fit its shape")
	}
	return nil
}

// Standardize scales one sample in place.
func (s *Schema) Standardize(sample []float32) {
	span := len(sample) / len(s.Mean)
	for i, mean := range s.Mean {
		group, factor := sample[i*span:][:span], 1/s.Deviation[i]
		for j, value := range group {
			group[j] = (value - mean) * factor
		}
	}
}

// fit measures the training part. Sums are taken about the first sample, so
// that a large mean does not swamp a small variance.
func (s *Schema) fit(train Part) {
	groups, size := s.Shape[0], train.values.width
	span := size / groups
	first, sample := make([]float32, size), make([]float32, size)
	sums, squares := make([]float64, groups), make([]float64, groups)
	train.Read(0, first)
	for row := range train.Len() {
		train.Read(row, sample)
		for i := range groups {
			origin, sum, square := float64(first[i*span]), 0.0, 0.0
			for _, value := range sample[i*span:][:span] {
				offset := float64(value) - origin
				sum += offset
				square += float64(offset * offset) // the conversion forbids a fused multiply-add
			}
			sums[i] += sum
			squares[i] += square
		}
	}
	s.Mean, s.Deviation = make([]float32, groups), make([]float32, groups)
	count := float64(train.Len()) * float64(span)
	for i := range groups {
		offset := sums[i] / count
		s.Mean[i], s.Deviation[i] = float32(float64(first[i*span])+offset), 1
		if deviation := math.Sqrt(squares[i]/count - float64(offset*offset)); deviation > smallestDeviation {
			s.Deviation[i] = float32(deviation)
		}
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
