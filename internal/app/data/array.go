package data

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"

	"codeberg.org/sbinet/npyio/npy"
)

// array is an IDX or NumPy array whose header has been read. Its first axis
// counts samples.
type array struct {
	r       io.Reader
	shape   []int
	element element
	// readText is set instead of element's decode in an array of strings.
	readText    func() (string, error)
	columnMajor bool
}

// element is a type of number as a file stores it.
type element struct {
	size   int
	decode func(raw []byte, dst []float64)
}

type number interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64 | float32 | float64
}

func elementOf[T number](order binary.ByteOrder) element {
	var typed []T
	return element{binary.Size(T(0)), func(raw []byte, dst []float64) {
		if len(typed) != len(dst) {
			typed = make([]T, len(dst))
		}
		_, _ = binary.Decode(raw, order, typed) // raw has the right length
		for i, value := range typed {
			dst[i] = float64(value)
		}
	}}
}

func openArray(r *bufio.Reader) (a *array, err error) {
	if startsWith(r, npy.Magic[:]) {
		a, err = openNumPy(r)
	} else {
		a, err = openIDX(r)
	}
	if err != nil {
		return nil, err
	}
	if len(a.shape) == 0 || a.shape[0] < 1 {
		return nil, fmt.Errorf("it has shape %v, and so no samples", a.shape)
	}
	size, err := sampleSize(a.shape[1:])
	if err != nil {
		return nil, err
	}
	if a.shape[0] > maxSamples || int64(a.shape[0])*int64(size) > maxBytes/int64(a.element.size) {
		return nil, fmt.Errorf("its header claims shape %v, past the limit of %d samples or %s", a.shape, maxSamples, byteCount(maxBytes))
	}
	return a, nil
}

// each calls visit with every sample's values, in row-major order, and then
// checks that the data ends where the header said.
func (a *array) each(visit func(sample int, values []float64) error) error {
	if a.element.decode == nil {
		return errors.New("it holds text, but features must be numbers")
	}
	size, _ := sampleSize(a.shape[1:]) // openArray checked it
	raw, values := make([]byte, size*a.element.size), make([]float64, size)
	next := func(int) error {
		_, err := io.ReadFull(a.r, raw)
		return err
	}
	if a.columnMajor {
		next = a.transposer(raw)
	}
	for sample := range a.shape[0] {
		if err := next(sample); err != nil {
			return a.shortAt(sample, err)
		}
		a.element.decode(raw, values)
		if err := visit(sample, values); err != nil {
			return err
		}
	}
	return a.checkEnd()
}

// transposer gathers samples from an array in Fortran order, as pandas saves
// them. It has to hold the whole array.
func (a *array) transposer(raw []byte) func(sample int) error {
	var whole bytes.Buffer
	_, err := io.CopyN(&whole, a.r, int64(a.shape[0])*int64(len(raw)))
	offsets, stride := []int{0}, a.shape[0]
	for _, side := range a.shape[1:] {
		var longer []int
		for _, offset := range offsets {
			for i := range side {
				longer = append(longer, offset+i*stride)
			}
		}
		offsets, stride = longer, stride*side
	}
	return func(sample int) error {
		if err != nil {
			return err
		}
		size := a.element.size
		for i, offset := range offsets {
			copy(raw[i*size:][:size], whole.Bytes()[(sample+offset)*size:])
		}
		return nil
	}
}

func (a *array) shortAt(sample int, err error) error {
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("%w at sample %d of %d", err, sample+1, a.shape[0])
}

// checkEnd also makes gzip and zip verify their checksums.
func (a *array) checkEnd() error {
	switch _, err := io.ReadFull(a.r, make([]byte, 1)); {
	case err == nil:
		return fmt.Errorf("it goes on past the shape %v that its header gives", a.shape)
	case !errors.Is(err, io.EOF):
		return err
	}
	return nil
}

// imageShape returns a sample's shape, with channels first if it is an image.
func (a *array) imageShape() (shape []int, channelsLast bool, err error) {
	switch s := a.shape[1:]; {
	case len(s) == 0:
		return []int{1}, false, nil
	case len(s) == 2:
		return []int{1, s[0], s[1]}, false, nil
	case len(s) == 3 && s[2] <= 4 && s[2] < s[0]:
		return []int{s[2], s[0], s[1]}, true, nil
	case len(s) <= 3:
		return s, false, nil
	}
	return nil, false, fmt.Errorf("it has shape %v, but features may have at most four axes", a.shape)
}

// addFeatures appends the array's samples to s.
func (s *samples) addFeatures(a *array) error {
	shape, channelsLast, err := a.imageShape()
	if err != nil {
		return err
	}
	size, _ := sampleSize(shape) // openArray checked it
	if s.values == nil {
		s.values, s.shape = newMatrix(size), shape
	} else if !slices.Equal(shape, s.shape) {
		return fmt.Errorf("its samples have shape %v, but the training samples have %v", shape, s.shape)
	}
	channels := 1
	if channelsLast {
		channels = shape[0]
	}
	row := make([]float32, size)
	return a.each(func(sample int, values []float64) error {
		for channel := range channels {
			plane := row[channel*size/channels:][:size/channels]
			for i := range plane {
				value := values[i*channels+channel]
				if !usable(value) {
					return unusableAt(sample, i*channels+channel, value)
				}
				plane[i] = float32(value)
			}
		}
		return s.values.add(row)
	})
}

// largestValue leaves room to subtract a mean in float32.
const largestValue = 1e37

func usable(value float64) bool { return math.Abs(value) <= largestValue }

func unusableAt(sample, index int, value float64) error {
	return fmt.Errorf("sample %d, value %d is %v: fill in or remove missing and infinite values", sample+1, index+1, value)
}

// addLabels appends an array of numbers, of strings or of one-hot rows to s.
func (s *samples) addLabels(a *array) error {
	if len(a.shape) > 2 || a.readText != nil && len(a.shape) == 2 && a.shape[1] > 1 {
		return fmt.Errorf("it has shape %v, but a sample has one label", a.shape)
	}
	if a.readText == nil {
		return a.each(s.addNumericLabel)
	}
	for sample := range a.shape[0] {
		text, err := a.readText()
		if err != nil {
			return a.shortAt(sample, err)
		}
		if err := s.labels.add(text, place{"sample", sample + 1}); err != nil {
			return fmt.Errorf("sample %d: %w", sample+1, err)
		}
	}
	return a.checkEnd()
}

func (s *samples) addNumericLabel(sample int, values []float64) error {
	label := values[0]
	if len(values) > 1 {
		hot := slices.Index(values, 1)
		nonZero := func(value float64) bool { return value != 0 }
		if hot < 0 || slices.ContainsFunc(values[:hot], nonZero) || slices.ContainsFunc(values[hot+1:], nonZero) {
			return fmt.Errorf("sample %d has %d labels that are not one-hot: give each sample one label", sample+1, len(values))
		}
		label = float64(hot)
	}
	if !(math.Abs(label) < exactWholeNumbers) {
		return fmt.Errorf("the label of sample %d is %v, which is missing or too large", sample+1, label)
	}
	return s.labels.add(strconv.FormatFloat(label, 'f', -1, 64), place{"sample", sample + 1})
}

// readLoneArray reads a file of one array. A matrix is a table with no header.
func readLoneArray(r *bufio.Reader, pick picker) (*samples, error) {
	a, err := openArray(r)
	if err != nil {
		return nil, err
	}
	size, _ := sampleSize(a.shape[1:]) // openArray checked it
	choice, err := pick(make([]string, size))
	s := &samples{notes: choice.notes}
	switch {
	case len(a.shape) != 2 && (err != nil || choice.label >= 0):
		return nil, fmt.Errorf("its shape %v does not fit: to train, give the folder or .npz file that holds both features and labels; to predict, give samples shaped as in training", a.shape)
	case err != nil:
		return nil, err
	case len(a.shape) != 2:
		return s, s.addFeatures(a)
	}
	s.cells = newCells(choice, make([]string, size), func(column int) string { return fmt.Sprint("column ", column+1) })
	row := make([]float32, len(choice.features))
	return s, a.each(func(sample int, values []float64) error {
		for i, column := range choice.features {
			if !usable(values[column]) && !math.IsNaN(values[column]) {
				return unusableAt(sample, column, values[column])
			}
			row[i] = s.cells.columns[i].addNumber(values[column])
		}
		if choice.label >= 0 {
			if err := s.addNumericLabel(sample, values[choice.label:][:1]); err != nil {
				return err
			}
		}
		return s.cells.values.add(row)
	})
}
