package data

import (
	"errors"
	"fmt"
	"io"
	"slices"
)

// table turns the rows of a CSV or TSV file into samples.
type table struct {
	layout
	samples *samples
	inTable []bool // for each cell of a row
	marks   marks
	row     []float32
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
	for _, r := range head[t.first:] {
		if err := t.add(r); err != nil {
			return nil, err
		}
	}
	for {
		r, err := records.next()
		if errors.Is(err, io.EOF) {
			return t.samples, errors.Join(t.marks.check(records.csv.Comma), t.checkTopRow())
		} else if err != nil {
			return nil, err
		}
		if err := t.add(r); err != nil {
			return nil, err
		}
	}
}

func newTable(l layout) *table {
	size := len(l.features)
	t := &table{layout: l, row: make([]float32, size), inTable: make([]bool, slices.Max(l.columns)+1)}
	t.samples = &samples{values: newMatrix(size), shape: []int{size}, unused: l.unused, notes: l.notes}
	for _, column := range l.columns {
		t.inTable[column] = true
	}
	for _, feature := range l.features {
		t.samples.columns = append(t.samples.columns, l.header.cell(l.columns[feature]))
	}
	if slices.Contains(t.samples.columns, "") {
		t.samples.columns = nil
	}
	return t
}

func (t *table) add(r record) error {
	var column int
	where := func() string { return t.where(r.line, column) }
	for column = range r.cells {
		if r.cells[column] != "" && column != t.rowNames && (column >= len(t.inTable) || !t.inTable[column]) {
			return fmt.Errorf("%s: %.40q is outside the table's %d columns: remove it, or quote the cell that holds a separator", where(), r.cells[column], len(t.columns))
		}
	}
	for i, feature := range t.features {
		column = t.columns[feature]
		value, ok := parseNumber(r.cell(column))
		if !ok {
			return fmt.Errorf("%s: %w", where(), notANumber(r.cell(column)))
		}
		if err := t.marks.observe(r.cell(column), where); err != nil {
			return fmt.Errorf("%s: %w", where(), err)
		}
		t.row[i] = float32(value)
	}
	if t.label >= 0 {
		column = t.columns[t.label]
		if err := t.samples.labels.add(r.cell(column), place{"line", r.line}); err != nil {
			return fmt.Errorf("%s: %w", where(), err)
		}
	}
	return t.samples.values.add(t.row)
}

// checkTopRow tests the guess about the header against all the labels: a
// header's label is no class, and a sample's is.
func (t *table) checkTopRow() error {
	if t.label < 0 || t.named {
		return nil
	}
	found := t.samples.labels
	if t.header.line > 0 {
		if _, isClass := found.index[t.header.cell(t.columns[t.label])]; isClass && !isNumber(t.header.cell(t.columns[t.label])) {
			return fmt.Errorf("line %d has a label but no numbers, so it may be a header or a faulty sample: %s", t.header.line, headerAdvice)
		}
	} else if top := found.spellings[0]; top.count == 1 && !isNumber(top.text) && len(found.ids) >= heldOutEvery {
		return fmt.Errorf("only %v has the label %q, so it may be a header or a sample: %s", top.first, top.text, headerAdvice)
	}
	return nil
}
