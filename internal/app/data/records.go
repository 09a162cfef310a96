package data

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
)

// A table's layout is judged from its start.
const (
	headBytes   = 4 << 20
	headRecords = 50
)

// record is a row that is not blank, with its cells trimmed and the empty
// ones at its end removed.
type record struct {
	line  int
	cells []string
	// width counts the empty cells at the end too.
	width int
	// blanks counts the rows before it that had separators or quotes, but no value.
	blanks int
}

func (r record) cell(column int) string {
	if column < len(r.cells) {
		return r.cells[column]
	}
	return ""
}

func (r record) count(holds func(string) bool) (count int) {
	for _, cell := range r.cells {
		if holds(cell) {
			count++
		}
	}
	return count
}

func isFilled(cell string) bool { return cell != "" }

// records reads the rows of a table.
type records struct {
	csv    *csv.Reader
	source *counter
	blanks int
}

func newRecords(r io.Reader, separator rune) *records {
	source := &counter{r: r, check: func(count uint64) error {
		if count > maxRecord {
			return fmt.Errorf("a row, or a run of blank lines, is longer than the limit of %s: look for an unclosed quote", byteCount(maxRecord))
		}
		return nil
	}}
	reader := csv.NewReader(source)
	reader.Comma, reader.FieldsPerRecord, reader.ReuseRecord = separator, -1, true
	reader.TrimLeadingSpace = separator != '\t' // which would swallow empty cells
	return &records{csv: reader, source: source}
}

// next returns a record that is valid until the next call, or io.EOF.
func (r *records) next() (record, error) {
	r.source.count = 0
	for {
		cells, err := r.csv.Read()
		if broken, ok := errors.AsType[*csv.ParseError](err); ok {
			return record{}, fmt.Errorf("line %d: %w: put the whole cell in quotes, and double any quote inside it", broken.StartLine, broken.Err)
		} else if err != nil {
			return record{}, err
		}
		end := 0
		for i, cell := range cells {
			cells[i] = strings.TrimSpace(cell)
			if cells[i] != "" {
				end = i + 1
			}
		}
		if end > 0 {
			line, _ := r.csv.FieldPos(0)
			return record{line, cells[:end], len(cells), r.blanks}, nil
		}
		r.blanks++
	}
}

// head returns copies of the first records, and the error that cut them short.
func (r *records) head() (head []record, err error) {
	for len(head) < headRecords {
		next, err := r.next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return head, err
		}
		next.cells = slices.Clone(next.cells)
		head = append(head, next)
	}
	return head, nil
}

// openRecords finds the separator of a table.
func openRecords(r io.Reader) (*records, error) {
	text := bufio.NewReaderSize(trimAfterQuotes(asText(r)), headBytes)
	start, err := text.Peek(headBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if firstLine, _, _ := bytes.Cut(start, []byte("\n")); bytes.IndexByte(firstLine, 0) >= 0 {
		return nil, errors.New("it is not a CSV, TSV, NumPy or IDX file")
	}
	// Excel's way to name the separator. The line end stays, to keep the count.
	if hint := regexp.MustCompile(`^sep=([\t;,|])\n`).FindSubmatch(start); hint != nil {
		separator := rune(hint[1][0])
		_, err := text.Discard(len(hint[0]) - 1)
		return newRecords(text, separator), err
	}
	return newRecords(text, bestSeparator(start)), nil
}

// bestSeparator returns the one that yields most numbers or, failing that, most
// cells. A comma wins no tie, because it may be a decimal mark.
func bestSeparator(start []byte) (best rune) {
	mostNumbers, mostCells := -1, 0
	for _, separator := range "\t;|," {
		numbers, cells := 0, 0
		trial := newRecords(bytes.NewReader(start), separator)
		trial.csv.LazyQuotes = true
		head, _ := trial.head() // the real reading reports any error
		for _, r := range head {
			numbers, cells = numbers+r.count(isNumber), cells+len(r.cells)
		}
		if numbers > mostNumbers || mostNumbers == 0 && cells > mostCells {
			best, mostNumbers, mostCells = separator, numbers, cells
		}
	}
	return best
}

// trimAfterQuotes drops the padding after a quoted cell, which package csv refuses.
func trimAfterQuotes(r io.Reader) io.Reader {
	var inside, closed bool
	return filter{r, func(b byte) (byte, bool) {
		if b == '"' {
			inside, closed = !inside, inside
		} else if b != ' ' {
			closed = false
		}
		return b, b != ' ' || !closed
	}}
}
