package data

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
)

// parseNumber takes a point or a comma as the decimal mark, and nothing as a
// thousands separator.
func parseNumber(text string) (float64, bool) {
	if comma := strings.IndexByte(text, ','); comma >= 0 && comma < len(text)-1 {
		text = text[:comma] + "." + text[comma+1:]
	}
	value, err := strconv.ParseFloat(text, 64)
	return value, err == nil && usable(value) && !strings.ContainsAny(text, "xX_")
}

func isNumber(text string) bool {
	_, ok := parseNumber(text)
	return ok
}

func notANumber(text string) error {
	if text == "" {
		return errors.New("the value is missing: fill it in or remove the row")
	}
	if value, _ := parseNumber(text); math.Abs(value) > largestValue {
		return fmt.Errorf("%.40q is not a number within ±%g: correct it or remove the row", text, largestValue)
	}
	return fmt.Errorf("%.40q is not a number: write it like -1234.5, with no unit or thousands separator, or leave the column out (--ignore)", text)
}

// marks watches a table's decimal marks, since 1,234 may be a fraction or a
// thousand, and only other cells can tell.
type marks struct{ point, comma mark }

type mark struct {
	first, at string // the first number with this mark, and where it is
	// certain says that some number has it where no thousands separator can be.
	certain bool
}

func (m *marks) observe(number string, where func() string) error {
	index := strings.IndexAny(number, ".,")
	if index < 0 {
		return nil
	}
	this, other := &m.point, &m.comma
	if number[index] == ',' {
		this, other = other, this
	}
	if other.first != "" {
		return fmt.Errorf("%q and %q (%s) use different marks: write all numbers with one decimal mark and no thousands separator", number, other.first, other.at)
	}
	if this.first == "" {
		this.first, this.at = strings.Clone(number), where()
	}
	if !this.certain {
		whole, fraction := strings.TrimLeft(number[:index], "+-"), number[index+1:]
		this.certain = whole == "" || len(whole) > 3 || whole[0] == '0' || len(fraction) != 3 || strings.ContainsAny(fraction, "eE")
	}
	return nil
}

// check refuses a mark that was never certain, unless it is the usual one:
// a comma between semicolons, and a point elsewhere.
func (m *marks) check(separator rune) error {
	unusual := m.comma
	if separator == ';' {
		unusual = m.point
	}
	if unusual.first != "" && !unusual.certain {
		return fmt.Errorf("%s: %q may be a fraction or have a thousands separator: save the file with commas between cells, decimal points and no thousands separators", unusual.at, unusual.first)
	}
	return nil
}
