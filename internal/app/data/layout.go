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
	names := l.arrange(top, head[l.first+1:])
	l.choice, err = pick(names)
	if texts := top.count(isFilled) - top.count(isNumber); err == nil && l.named || texts == top.count(isFilled) || texts > max(1, len(names)/2) {
		l.first++
	} else if len(top.cells) > 2 && countsUp(top.cells) {
		return l, fmt.Errorf("line %d counts up from 0, so it may be a header or a sample: %s", top.line, headerAdvice)
	} else {
		l.choice, err = pick(l.arrange(record{}, head[l.first:]))
		// With no header to end them, only a lone text is surely no sample.
		for _, r := range above {
			if r.count(isFilled) > 1 || r.count(isNumber) > 0 {
				return l, fmt.Errorf("line %d has %d cells, but line %d has %d: fill in or remove it, and quote any cell that holds the separator", r.line, r.count(isFilled), top.line, top.count(isFilled))
			}
		}
	}
	for _, r := range above {
		l.notes = append(l.notes, fmt.Sprintf("line %d is above the table, and skipped: %s", r.line, abbreviate(r.cells)))
	}
	if l.rowNames >= 0 {
		l.notes = append(l.notes, fmt.Sprintf("column %d has no name, so it is taken for row numbers, and not used", l.rowNames+1))
	}
	return l, err
}

// arrange finds the columns that are not blank, and returns their names.
func (l *layout) arrange(header record, rows []record) (names []string) {
	l.header, l.columns, l.rowNames = header, nil, -1
	width := len(header.cells)
	if header.line == 0 {
		width = commonest(rows, func(r record) int { return len(r.cells) })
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

// where names a cell in an error.
func (l *layout) where(line, column int) string {
	if name := l.header.cell(column); name != "" {
		return fmt.Sprintf("line %d, column %d (%.40q)", line, column+1, name)
	}
	return fmt.Sprintf("line %d, column %d", line, column+1)
}
