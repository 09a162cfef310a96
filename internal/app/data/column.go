package data

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
)

// kind is how a column is used, in the words that the user is shown.
type kind string

const (
	numeric     kind = "number"
	categorical kind = "category"
	identifier  kind = "left out: an identifier"
	freeText    kind = "left out: free text"
	blank       kind = "left out: empty"
	ignored     kind = "left out: --ignore"
	// faulty is a column of numbers, some of which cannot be read.
	faulty kind = "faulty"
)

// Up to fewValues different numbers may be codes, as in 2, 3, 4 and "5more".
const fewValues = 12

// A table is stored before its columns' kinds are known, so a cell that is no
// number is a NaN: a gap, or with a payload of i+1, word i of its column.
const quietNaN, payload = 0x7fc00000, 1<<22 - 1

var gap = math.Float32frombits(quietNaN)

func isNaN(value float32) bool { return math.IsNaN(float64(value)) }

// column sums up the cells of one column.
type column struct {
	numbers, texts, gaps int
	// words are the different texts, up to maxWords of them.
	words    []spelling
	ids      map[string]int
	maxWords int
	// values are the first different numbers, up to fewValues+1 of them.
	values []float32
	marks  marks
	// wholes are all the numbers, for as long as they might be identifiers.
	wholes    []float64
	low, high float64
	measured  bool
}

// isGap is true of the marks that always mean a missing feature.
func isGap(text string) bool { return isMissing(text) || strings.EqualFold(text, "NA") }

// isGapAmongNumbers is true of the marks that may also name a category.
func isGapAmongNumbers(text string) bool {
	return slices.Contains([]string{"-", "--", "–", "—", ".", "none"}, strings.ToLower(text))
}

// add returns a cell as the table stores it.
func (c *column) add(text string, at place) float32 {
	if value, ok := parseNumber(text); ok {
		c.marks.observe(text, at)
		return c.addNumber(value)
	}
	if isGap(text) {
		return c.addNumber(math.NaN())
	}
	c.texts++
	id, seen := c.ids[text]
	if !seen {
		if len(c.words) == c.maxWords {
			return math.Float32frombits(quietNaN | payload)
		}
		if c.ids == nil {
			c.ids = map[string]int{}
		}
		id, text = len(c.words), strings.Clone(text)
		c.ids[text], c.words = id, append(c.words, spelling{text: text, first: at})
	}
	c.words[id].count++
	return math.Float32frombits(quietNaN | uint32(id+1))
}

func (c *column) addNumber(value float64) float32 {
	if math.IsNaN(value) {
		c.gaps++
		return gap
	}
	if c.numbers == 0 {
		c.low, c.high = value, value
	}
	c.numbers++
	if len(c.values) <= fewValues && !slices.Contains(c.values, float32(value)) {
		c.values = append(c.values, float32(value))
	}
	if !c.measured {
		c.low, c.high, c.wholes = min(c.low, value), max(c.high, value), append(c.wholes, value)
		if value != math.Trunc(value) || float64(c.numbers) > 2*(c.high-c.low)+fewValues {
			c.measured, c.wholes = true, nil
		}
	}
	return float32(value)
}

// strays returns the words that are not gaps in a column of numbers, and how
// many cells hold them.
func (c *column) strays() (words []spelling, cells int) {
	cells = c.texts
	for _, word := range c.words {
		if isGapAmongNumbers(word.text) {
			cells -= word.count
		} else {
			words = append(words, word)
		}
	}
	return words, cells
}

// dressedNumber matches a number with a currency, a unit or thousands separators.
var dressedNumber = regexp.MustCompile(`^[-−+(]?(\p{Sc}|[A-Z]{3}\pZ)?\pZ?[-−]?(\d{1,3}([.,'’\pZ]\d{3})+|\d+)([.,]\d+)?(\pZ?[%\p{Sc}°\pL][\pL/²³]{0,5})?[-)]?$`)

// contents tells numbers from categories and free text.
func (c *column) contents() kind {
	words, cells := c.strays()
	filled, dressed := c.numbers+c.texts, 0
	different := map[string]bool{}
	for _, word := range words {
		different[categoryOf(word.text)] = true
		if dressedNumber.MatchString(word.text) {
			dressed++
		}
	}
	manyNumbers, manyWords := len(c.values) > fewValues, len(different) > fewValues
	switch {
	case filled == 0:
		return blank
	case c.numbers > 0 && cells == 0:
		return numeric
	case manyWords && 2*dressed > len(words):
		return faulty
	case manyNumbers && manyWords && 10*cells >= filled: // such as ticket numbers
		return freeText
	case manyNumbers, c.numbers >= cells && c.numbers > 0 && (cells < 5 || 50*cells < filled):
		return faulty
	case len(c.words) == c.maxWords, len(different)+len(c.values) > mostCategories(filled),
		slices.ContainsFunc(words, func(word spelling) bool { return len(word.text) > maxLabel }):
		return freeText
	}
	return categorical
}

// mostCategories asks for five cells of each on average, or two if they are few.
func mostCategories(cells int) int {
	return min(maxCategories, max(2, min(fewValues, cells/2), cells/heldOutEvery))
}

var identifierName = regexp.MustCompile(`(?i:(^|[^\pL])(id|index|idx)$|^(#|no\.?|nr\.?|row[ _.]?(names?|num|number)?|unnamed: 0)$)|\p{Ll}I[dD]$`)

// endsInID matches HOUSEID and userid, but not paid, valid or grid.
var endsInID = regexp.MustCompile(`(?i)^.{3,}[^acilmopu]id$`)

// isIdentifier says whether a column of numbers only tells the rows apart.
//
// Measurements repeat: n of them in a range of r whole numbers make about
// n²/2r equal pairs. So 150 values from 1 to 150 should make some 75, and if
// they make next to none, they were handed out and not measured.
func (c *column) isIdentifier(name string, first bool) bool {
	if c.measured || c.numbers < heldOutEvery {
		return false
	}
	n, span := float64(c.numbers), c.high-c.low+1
	repeats := n - float64(len(slices.Compact(slices.Sorted(slices.Values(c.wholes)))))
	const unlikely = 14 // no pair where 14 are expected: one chance in a million
	return identifierName.MatchString(name) && span >= n/2 ||
		n*n/(2*span) > unlikely+10*repeats && repeats < n/10 ||
		repeats == 0 && first && (span == n || endsInID.MatchString(name) || name == "" && n >= 50 && slices.IsSorted(c.wholes))
}

// fault describes the first of the cells that spoil a column of numbers.
func (c *column) fault(name string) string {
	words, cells := c.strays()
	text := fmt.Sprintf("%v, %s: %s", words[0].first, name, notANumber(words[0].text))
	if cells > 1 {
		text += fmt.Sprintf(" (nor are %d more of its cells)", cells-1)
	}
	return text
}
