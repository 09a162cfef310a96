package data

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// exactWholeNumbers is where float64 starts to skip whole numbers.
const exactWholeNumbers = 1 << 53

// place is a line of a table or a sample of an array, counted from 1.
type place struct {
	unit   string
	number int
}

func (p place) String() string { return fmt.Sprint(p.unit, " ", p.number) }

// Task is what a model learns to give: one of some classes, or a number.
type Task string

// The empty Task is chosen from the labels.
const (
	Classification Task = "classification"
	Regression     Task = "regression"
)

// labels collects the label of each sample, as an index into spellings and, for
// as long as all are numbers, as a value.
type labels struct {
	ids       []int32
	values    []float64
	spellings []spelling
	index     map[string]int32
	// overflowed says that there were more spellings than classes may have.
	overflowed bool
}

type spelling struct {
	text  string
	first place
	count int
}

func (s *spelling) note(text string, at place) {
	if s.count == 0 {
		s.text, s.first = strings.Clone(text), at
	}
	s.count++
}

const labelAdvice = "check the label column (--label) and the task (--task)"

func (l *labels) add(text string, at place) error {
	if value, ok := parseNumber(text); ok && l.numeric() {
		l.values = append(l.values, value)
	}
	id, seen := l.index[text]
	if !seen {
		switch {
		case len(text) > maxLabel:
			return fmt.Errorf("the label is longer than the limit of %d bytes", maxLabel)
		case !utf8.ValidString(text):
			return fmt.Errorf("the label %q is not UTF-8: save the file as UTF-8", text)
		case isMissing(text):
			return fmt.Errorf("the label is missing (%q): fill it in or remove the sample", text)
		case len(l.spellings) == maxClasses:
			l.overflowed, l.ids = true, append(l.ids, 0)
			return nil
		case l.index == nil:
			l.index = map[string]int32{}
		}
		id, text = int32(len(l.spellings)), strings.Clone(text)
		l.index[text] = id
		l.spellings = append(l.spellings, spelling{text: norm.NFC.String(text), first: at})
	}
	l.spellings[id].count++
	l.ids = append(l.ids, id)
	return nil
}

func (l *labels) numeric() bool { return len(l.values) == len(l.ids) }

// task takes numbers for classes if they are few, or count up from 0 or 1 with
// a fair share of the samples each, as the codes of many classes do.
func (l *labels) task(given Task) Task {
	if given != "" || !l.numeric() {
		return cmp.Or(given, Classification)
	}
	counts, whole := map[float64]int{}, true
	for _, value := range l.values {
		counts[value]++
		whole = whole && value == math.Trunc(value)
		if len(counts) > maxClasses {
			return Regression
		}
	}
	few := min(20, len(l.values)/2)
	if !whole {
		few = 0
	}
	if len(counts) <= max(heldOutEvery, few) {
		return Classification
	}
	low, high, shares := slices.Min(l.values), slices.Max(l.values), slices.Collect(maps.Values(counts))
	if whole && (low == 0 || low == 1) && high-low+1 == float64(len(counts)) && slices.Min(shares) >= max(heldOutEvery, slices.Max(shares)/30) {
		return Classification
	}
	return Regression
}

// isMissing knows the marks that spreadsheets and data tools leave in a gap.
// "NA" and "None" are not among them: both are real names of classes.
func isMissing(text string) bool {
	marks := []string{"", "?", "nan", "n/a", "<na>", "null", "#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!"}
	return slices.Contains(marks, strings.ToLower(text))
}

// resolve sorts the classes, by value if all are numbers, and gives each
// sample's. It takes over l.ids.
func (l *labels) resolve() (names []string, classes []int32, err error) {
	if l.overflowed {
		return nil, nil, fmt.Errorf("there are more labels than the limit of %d classes: %s", maxClasses, labelAdvice)
	}
	compare := func(a, b spelling) int {
		if !l.numeric() {
			return cmp.Compare(a.text, b.text)
		}
		x, _ := parseNumber(a.text)
		y, _ := parseNumber(b.text)
		// 1 and 1.0 are one class, but 1.1 and 1.10 may be two.
		if x != y || x == math.Trunc(x) && math.Abs(x) < exactWholeNumbers {
			return cmp.Compare(x, y)
		}
		return cmp.Compare(a.text, b.text)
	}
	distinct := slices.Clone(l.spellings)
	slices.SortStableFunc(distinct, compare)
	distinct = slices.CompactFunc(distinct, func(a, b spelling) bool { return compare(a, b) == 0 })
	if err := checkClasses(distinct, len(l.ids)); err != nil {
		return nil, nil, err
	}
	classOf := make([]int32, len(l.spellings))
	for id, s := range l.spellings {
		class, _ := slices.BinarySearchFunc(distinct, s, compare)
		classOf[id] = int32(class)
	}
	for i, id := range l.ids {
		l.ids[i] = classOf[id]
	}
	for _, s := range distinct {
		names = append(names, s.text)
	}
	return names, l.ids, nil
}

func checkClasses(distinct []spelling, samples int) error {
	switch {
	case len(distinct) == 0:
		return errors.New("it has no samples")
	case len(distinct) == 1:
		return fmt.Errorf("every sample has the label %q, but training needs two classes or more", distinct[0].text)
	case len(distinct) > max(heldOutEvery, samples/2):
		return fmt.Errorf("its %d samples have %d different labels, such as %q: %s", samples, len(distinct), distinct[0].text, labelAdvice)
	}
	similar := map[string]spelling{}
	for _, s := range distinct {
		// "a" and "A" are two classes to a reader of handwriting.
		if utf8.RuneCountInString(s.text) == 1 {
			continue
		}
		key := fold(strings.TrimRight(s.text, ".\x00"))
		if other, found := similar[key]; found {
			return fmt.Errorf("the labels %q (%v) and %q (%v) look like one class: spell them alike, or rename one", other.text, other.first, s.text, s.first)
		}
		similar[key] = s
	}
	return nil
}

// fold removes differences of case and of Unicode form.
func fold(text string) string { return cases.Fold().String(norm.NFKC.String(text)) }
