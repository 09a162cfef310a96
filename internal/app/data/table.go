package data

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
)

// table turns the rows of a CSV or TSV file into samples.
type table struct {
	layout
	samples *samples
	inTable []bool // for each cell of a row
	row     []float32
	// labels sums up the label column; unlabelled and short count such rows.
	labels            column
	unlabelled, short spelling
	last              record
	// blanks counts the blank rows among the others.
	blanks int
}

func readTable(r io.Reader, pick picker) (*samples, error) {
	records, err := openRecords(r)
	if err != nil {
		return nil, err
	}
	head, err := records.head()
	if err != nil {
		return nil, err
	}
	found, err := findLayout(head, pick)
	if err != nil {
		return nil, err
	}
	if found.first == len(head) {
		return nil, errors.New("it has a header, but no rows of data")
	}
	t := newTable(found)
	t.samples.cells.separator = records.csv.Comma
	for _, r := range head[t.first:] {
		if err := t.add(r); err != nil {
			return nil, err
		}
	}
	for {
		r, err := records.next()
		if errors.Is(err, io.EOF) {
			return t.samples, t.finish()
		} else if err != nil {
			return nil, err
		}
		if err := t.add(r); err != nil {
			return nil, err
		}
	}
}

func newTable(l layout) *table {
	t := &table{layout: l, row: make([]float32, len(l.features)), inTable: make([]bool, slices.Max(l.columns)+1)}
	names := make([]string, len(l.columns))
	for i, cell := range l.columns {
		t.inTable[cell], names[i] = true, l.header.cell(cell)
	}
	t.labels.maxWords = l.maxWords()
	t.samples = &samples{cells: newCells(l.choice, names, func(column int) string { return l.title(l.columns[column]) }), notes: l.notes}
	return t
}

func (t *table) add(r record) error {
	at, cells := place{"line", r.line}, t.samples.cells
	for i, cell := range r.cells {
		if cell != "" && i != t.rowNames && (i >= len(t.inTable) || !t.inTable[i]) {
			return fmt.Errorf("%v, %s: %.40q is outside the table's %d columns: remove it, or quote the cell that holds a separator", at, t.title(i), cell, len(t.columns))
		}
	}
	// Some spreadsheets drop the separators after a row's last value.
	if r.width < len(t.inTable) {
		if r.count(isFilled) == 1 {
			return t.notARow(r)
		}
		t.short.note("", at)
	}
	for i, feature := range t.features {
		t.row[i] = cells.columns[i].add(r.cell(t.columns[feature]), at)
	}
	if t.label >= 0 {
		label := r.cell(t.columns[t.label])
		t.labels.add(label, at)
		if isMissing(label) {
			t.unlabelled.note(label, at)
		} else if err := t.samples.labels.add(label, at); err != nil {
			return fmt.Errorf("%v, %s: %w", at, t.title(t.columns[t.label]), err)
		}
	}
	if t.last.line > 0 {
		t.blanks += r.blanks - t.last.blanks
	}
	t.last = record{line: r.line, blanks: r.blanks, cells: append(t.last.cells[:0], r.cells...)}
	return cells.values.add(t.row)
}

func (t *table) notARow(r record) error {
	return fmt.Errorf("line %d has only %.40q, but the table has %d columns: complete or remove it", r.line, r.cells[len(r.cells)-1], len(t.columns))
}

func (t *table) finish() error {
	if t.short.count > 0 {
		t.samples.notes = append(t.samples.notes, fmt.Sprintf("%d rows end early, the first at %v, and their last cells are taken as missing", t.short.count, t.short.first))
	}
	if t.label < 0 {
		if t.blanks > 0 {
			t.samples.notes = append(t.samples.notes, fmt.Sprintf("%d rows are blank, and get no prediction: write NA in a row that needs one", t.blanks))
		}
		return nil
	}
	found := &t.samples.labels
	if id, isLabel := found.index[t.last.cell(0)]; isLabel && len(t.last.cells) == 1 && found.spellings[id].count == 1 && !isNumber(t.last.cell(0)) {
		return t.notARow(t.last) // a footnote
	}
	t.checkLabels()
	return t.checkTopRow()
}

// checkLabels adds the label column's faults to those of the features.
func (t *table) checkLabels() {
	cells, name, contents := t.samples.cells, t.title(t.columns[t.label]), t.labels.contents()
	spellings := t.samples.labels.spellings
	// Beside EU and AS, NA is North America.
	isCode := regexp.MustCompile(`^[A-Z]{2}$`).MatchString
	codes := !slices.ContainsFunc(spellings, func(s spelling) bool { return !isCode(s.text) })
	for _, s := range spellings {
		missing := strings.EqualFold(s.text, "NA") && !codes || contents == numeric && isGapAmongNumbers(s.text)
		if missing && t.task != Classification {
			t.unlabelled.note(s.text, s.first)
			t.unlabelled.count += s.count - 1
		}
	}
	if gaps := t.unlabelled; gaps.count > 0 {
		cells.faults = append(cells.faults, fmt.Sprintf("%v, %s: the label is missing (%q), in %d of the rows: fill it in or remove them", gaps.first, name, gaps.text, gaps.count))
	}
	switch _, strays := t.labels.strays(); {
	case t.task == Classification:
	case strays > 0 && (contents == faulty || t.task == Regression || len(t.labels.values) > fewValues && t.labels.numbers > strays):
		cells.faults = append(cells.faults, t.labels.fault(name)+": correct the label, or give --task classification")
	case contents == numeric && t.samples.labels.task(t.task) == Regression:
		cells.marks.merge(t.labels.marks, name)
	}
}

// checkTopRow tests the guess about the header against all the labels: a
// header's label is no class, and a sample's is.
func (t *table) checkTopRow() error {
	found := t.samples.labels
	if t.named || len(found.spellings) == 0 {
		return nil
	}
	if t.header.line > 0 {
		if _, isClass := found.index[t.header.cell(t.columns[t.label])]; isClass && !isNumber(t.header.cell(t.columns[t.label])) {
			return fmt.Errorf("line %d has a label but no numbers, so it may be a header or a faulty sample: %s", t.header.line, headerAdvice)
		}
	} else if top := found.spellings[0]; top.count == 1 && !isNumber(top.text) && len(found.ids) >= heldOutEvery {
		return fmt.Errorf("only %v has the label %q, so it may be a header or a sample: %s", top.first, top.text, headerAdvice)
	}
	return nil
}
