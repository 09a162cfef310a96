package data

import (
	"archive/zip"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// bundle is a folder or an .npz archive of arrays, whose names say what they are.
type bundle struct {
	train, test pair
	notes       []string
}

type pair struct{ features, labels *member }

type member struct {
	name string
	open func() (io.ReadCloser, error)
}

func word(choices string) *regexp.Regexp {
	return regexp.MustCompile(`(?i)(^|[^a-z])(` + choices + `)([^a-z]|$)`)
}

func folderBundle(folder string) (bundle, error) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return bundle{}, err
	}
	var members []member
	for _, entry := range entries {
		name := entry.Name()
		lower := strings.ToLower(name)
		isArray := strings.Contains(lower, "idx") || strings.Contains(lower, "ubyte") || strings.Contains(lower, ".npy")
		// Downloaders often leave the gzipped file beside the unpacked one.
		isCopy := slices.ContainsFunc(members, func(m member) bool { return m.name+".gz" == name })
		if isArray && !isCopy && !entry.IsDir() && !strings.HasPrefix(name, ".") {
			members = append(members, member{name, func() (io.ReadCloser, error) { return os.Open(filepath.Join(folder, name)) }})
		}
	}
	if members == nil {
		return bundle{}, errors.New("this folder holds no IDX or .npy files: name a folder that does, or one file")
	}
	return sortMembers(members)
}

func zipBundle(file io.ReaderAt, size int64) (bundle, error) {
	archive, err := zip.NewReader(file, size)
	if err != nil {
		return bundle{}, fmt.Errorf("it is a damaged or truncated archive: %w", err)
	}
	var members []member
	for _, entry := range archive.File {
		if path.Ext(entry.Name) != ".npy" {
			continue
		}
		if err := checkExpansion(min(entry.CompressedSize64, uint64(size)), entry.UncompressedSize64); err != nil {
			return bundle{}, inFile(entry.Name, err)
		}
		members = append(members, member{entry.Name, entry.Open})
	}
	if members == nil {
		return bundle{}, errors.New("it is an archive with no NumPy arrays: if it is a spreadsheet, save it as CSV")
	}
	return sortMembers(members)
}

func sortMembers(members []member) (b bundle, err error) {
	var (
		labelName      = word(`y|labels?|targets?|idx1|arr_1|ytrain|ytest|trainy|testy`)
		featureName    = word(`x|images?|features|data|inputs?|idx[234]|arr_0|xtrain|xtest|trainx|testx`)
		testName       = word(`[xy]?test[xy]?|t10k`)
		validationName = word(`val|valid|validation|dev`)
		otherName      = word(`names`)
	)
	hasTest := slices.ContainsFunc(members, func(m member) bool { return testName.MatchString(m.name) })
	for _, m := range members {
		part, isValidation := &b.train, validationName.MatchString(m.name)
		if isValidation || testName.MatchString(m.name) {
			part = &b.test
		}
		slot := &part.features
		if labelName.MatchString(m.name) {
			slot = &part.labels
		}
		switch {
		case isValidation && hasTest, otherName.MatchString(m.name), slot == &part.features && !featureName.MatchString(m.name):
			b.notes = append(b.notes, fmt.Sprintf("the array %q is not used", m.name))
		case *slot != nil:
			return b, fmt.Errorf("%q and %q seem to be the same part of the data: keep one", (*slot).name, m.name)
		default:
			*slot = &m
		}
	}
	return b, nil
}

func (m *member) read(into func(*array) error) error {
	file, err := m.open()
	if err != nil {
		return err
	}
	defer file.Close()
	r, err := unpack(file)
	if err != nil {
		return inFile(m.name, err)
	}
	a, err := openArray(r)
	if err != nil {
		return inFile(m.name, err)
	}
	return inFile(m.name, into(a))
}

const namingAdvice = "name them like x and y, x_train and y_train with x_test and y_test, or train-images-idx3-ubyte and train-labels-idx1-ubyte"

func (b bundle) readLabelled() (*samples, error) {
	s := &samples{notes: b.notes}
	if err := b.train.addTo(s, "training"); err != nil {
		return nil, err
	}
	if b.test == (pair{}) {
		return s, nil
	}
	s.heldOut = s.values.rows
	return s, b.test.addTo(s, "test")
}

func (p pair) addTo(s *samples, part string) error {
	switch {
	case p.features == nil:
		return fmt.Errorf("it has no array of %s features: %s", part, namingAdvice)
	case p.labels == nil:
		return fmt.Errorf("it has no array of %s labels for %s: %s", part, p.features.name, namingAdvice)
	}
	before := len(s.labels.ids)
	if err := p.features.read(s.addFeatures); err != nil {
		return err
	}
	return p.labels.read(func(a *array) error {
		if count := s.values.rows - before; a.shape[0] != count {
			return fmt.Errorf("it has %d labels, but %s has %d samples", a.shape[0], p.features.name, count)
		}
		return s.addLabels(a)
	})
}

func (b bundle) readInputs() (*samples, error) {
	for _, features := range []*member{b.test.features, b.train.features} {
		if features != nil {
			s := &samples{notes: []string{fmt.Sprintf("predicting for the array %q", features.name)}}
			return s, features.read(s.addFeatures)
		}
	}
	return nil, errors.New("it has no array of features: name it like x or x_test")
}
