package data

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
)

// layout says where a table's header, rows and columns are.
type layout struct {
	header record // its line is 0 if there is none
	// first is the index in the head of the first row of data.
	first int
	// columns are the cells that hold the table; choice counts among them.
	columns []int
	// rowNames is the cell that pandas and R number rows in, or -1.
	rowNames int
	choice
}

const headerAdvice = "put a row of column names first, with the label column called label"

func findLayout(head []record, pick picker) (l layout, err error) {
	if len(head) == 0 {
		return l, errors.New("it is empty")
	}
	width := commonest(head, func(r record) int { return len(r.cells) })
	filled := commonest(head, func(r record) int { return r.count(isFilled) })
	l.first = max(0, slices.IndexFunc(head, func(r record) bool { return len(r.cells) >= width && r.count(isFilled) >= filled-1 }))
	top, above := head[l.first], head[:l.first]
	if len(top.cells) > maxFeatures+1 {
		return l, fmt.Errorf("it has %d columns, past the limit of %d features", len(top.cells), maxFeatures)
	}

	// Try the top row as a header: finding the wanted names in it settles the matter.
	l.choice, err = pick(l.arrange(top, head[l.first+1:]))
	switch {
	case err == nil && l.named || !l.isSample && looksLikeHeader(top, head[l.first+1:]):
		l.first++
	case len(top.cells) > 2 && countsUp(top.cells):
		return l, fmt.Errorf("line %d counts up from 0, so it may be a header or a sample: %s", top.line, headerAdvice)
	default:
		// With no header to end them, only a lone text is surely no sample.
		if first := slices.IndexFunc(above, func(r record) bool { return r.count(isFilled) > 1 || r.count(isNumber) > 0 }); first >= 0 {
			if r := above[first]; r.width < width {
				return l, fmt.Errorf("line %d has %d cells, but line %d has %d: fill in or remove it, and quote any cell that holds the separator", r.line, r.width, top.line, len(top.cells))
			}
			l.first, above = first, above[:first]
		}
		err = l.pickByPosition(head[l.first:], pick)
	}
	for _, r := range above {
		l.notes = append(l.notes, fmt.Sprintf("line %d is above the table, and skipped: %s", r.line, abbreviate(r.cells)))
	}
	if l.rowNames >= 0 {
		l.notes = append(l.notes, fmt.Sprintf("column %d has no name, so it is taken for row numbers, and not used", l.rowNames+1))
	}
	return l, err
}

// looksLikeHeader has each column vote on whether the top row is like the rest.
func looksLikeHeader(top record, rows []record) bool {
	votes := 0
	for column, cell := range top.cells {
		numbers, texts, words := 0, 0, map[string]bool{}
		for _, r := range rows {
			if below := r.cell(column); isNumber(below) {
				numbers++
			} else if !isGap(below) {
				texts, words[below] = texts+1, true
			}
		}
		switch {
		case isGap(cell):
		case isNumber(cell), words[cell]:
			votes--
		case numbers > texts, texts > 0 && 2*len(words) <= texts:
			votes++
		}
	}
	return votes > 0 || votes == 0 && top.count(isNumber) == 0
}

// pickByPosition reads a table with no header. In a file to predict for, a
// blank column may be padding, or a feature that all its rows lack.
func (l *layout) pickByPosition(rows []record, pick picker) (err error) {
	l.choice, err = pick(l.arrange(record{}, rows))
	padded := *l
	padded.columns = allBut(commonest(rows, func(r record) int { return r.width }))
	var paddedErr error
	padded.choice, paddedErr = pick(make([]string, len(padded.columns)))
	switch {
	case paddedErr != nil || padded.label >= 0:
		return err
	case err != nil:
		*l = padded
	case !slices.EqualFunc(l.features, padded.features, func(own, other int) bool { return l.columns[own] == other }):
		return errors.New("it has no header, and a blank column that may be padding or a missing feature: remove it, or write NA in it")
	}
	return nil
}

// arrange finds the columns that are not blank, and returns their names.
func (l *layout) arrange(header record, rows []record) (names []string) {
	l.header, l.columns, l.rowNames = header, nil, -1
	width := len(header.cells)
	if header.line == 0 {
		width = max(commonest(rows, func(r record) int { return r.width }), len(rows[0].cells))
	}
	for column := range width {
		name := header.cell(column)
		switch {
		case name == "" && !slices.ContainsFunc(rows, func(r record) bool { return r.cell(column) != "" }):
		case name == "" && header.line > 0 && column == 0:
			l.rowNames = column
		default:
			l.columns, names = append(l.columns, column), append(names, name)
		}
	}
	return names
}

// commonest returns the measure that most records have, the larger in a tie.
func commonest(records []record, measure func(record) int) (best int) {
	votes := map[int]int{}
	for _, r := range records {
		value := measure(r)
		if votes[value]++; votes[value] > votes[best] || votes[value] == votes[best] && value > best {
			best = value
		}
	}
	return best
}

func countsUp(cells []string) bool {
	if cells[0] == "" {
		cells = cells[1:]
	}
	for i, cell := range cells {
		if cell != strconv.Itoa(i) {
			return false
		}
	}
	return true
}

// title names a column in a message, by its place in the file.
func (l *layout) title(cell int) string {
	if name := l.header.cell(cell); name != "" {
		return fmt.Sprintf("column %d (%.40q)", cell+1, name)
	}
	return fmt.Sprint("column ", cell+1)
}
