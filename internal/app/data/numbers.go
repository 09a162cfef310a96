package data

import (
	"cmp"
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

func notANumber(text string) string {
	if value, _ := parseNumber(text); math.Abs(value) > largestValue {
		return fmt.Sprintf("%.40q is not a number within ±%g", text, largestValue)
	}
	return fmt.Sprintf("%.40q is not a number", text)
}

// marks watches decimal marks, since 1,234 may be a fraction or a thousand,
// and only other cells can tell.
type marks struct{ point, comma mark }

type mark struct {
	first, at string // the first number with this mark, and where it is
	// certain says that some number has it where no thousands separator can be.
	certain bool
}

func (m *marks) observe(number string, at place) {
	index := strings.IndexAny(number, ".,")
	if index < 0 {
		return
	}
	this := &m.point
	if number[index] == ',' {
		this = &m.comma
	}
	if this.first == "" {
		this.first, this.at = strings.Clone(number), at.String()
	}
	if !this.certain {
		whole, fraction := strings.TrimLeft(number[:index], "+-"), number[index+1:]
		this.certain = whole == "" || len(whole) > 3 || whole[0] == '0' || len(fraction) != 3 || strings.ContainsAny(fraction, "eE")
	}
}

// merge adds the marks of the named column to those of its table.
func (m *marks) merge(column marks, name string) {
	for this, other := range map[*mark]mark{&m.point: column.point, &m.comma: column.comma} {
		if other.first != "" {
			*this = mark{cmp.Or(this.first, other.first), cmp.Or(this.at, other.at+", "+name), this.certain || other.certain}
		}
	}
}

// check refuses two marks, and one that was never certain unless it is the
// usual one: a comma between semicolons, and a point elsewhere.
func (m *marks) check(separator rune) error {
	if m.point.first != "" && m.comma.first != "" {
		return fmt.Errorf("%s: %q and %q (%s) use different marks: write all numbers with one decimal mark and no thousands separator", m.comma.at, m.comma.first, m.point.first, m.point.at)
	}
	unusual := m.comma
	if separator == ';' {
		unusual = m.point
	}
	if unusual.first != "" && !unusual.certain {
		return fmt.Errorf("%s: %q may be a fraction or have a thousands separator: save the file with commas between cells, decimal points and no thousands separators", unusual.at, unusual.first)
	}
	return nil
}
