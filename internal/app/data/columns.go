package data

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// choice says which columns are features, in the model's order, and which is
// the label, or -1 if none is wanted.
type choice struct {
	features, unused []int
	label            int
	// kept are features even if they look like identifiers.
	kept []int
	task Task
	// named says that the columns were found by name, which proves a header, and
	// isSample that the names are values that the model knows.
	named, isSample bool
	notes           []string
}

// maxWords bounds the different texts to remember of a column. In training, a
// few spellings of each category are enough.
func (c choice) maxWords() int {
	if c.label < 0 {
		return payload - 1
	}
	return 4 * maxCategories
}

// picker chooses among columns. Those of a table with no header have empty names.
type picker func(names []string) (choice, error)

func allBut(count int, excluded ...int) (columns []int) {
	for column := range count {
		if !slices.Contains(excluded, column) {
			columns = append(columns, column)
		}
	}
	return columns
}

// byName maps each folded name to the columns that have it.
func byName(names []string) map[string][]int {
	index := map[string][]int{}
	for column, name := range names {
		if name != "" {
			key := fold(name)
			index[key] = append(index[key], column)
		}
	}
	return index
}

// findColumn takes a column's name or, failing that, its number from 1.
func findColumn(names []string, wanted string) (column int, err error) {
	wanted = strings.TrimSpace(wanted)
	matches := byName(names)[fold(wanted)]
	number, err := strconv.Atoi(wanted)
	switch {
	case len(matches) > 1:
		return 0, fmt.Errorf("columns %d and %d are both called %q: give the number of one", matches[0]+1, matches[1]+1, wanted)
	case len(matches) == 1:
		return matches[0], nil
	case err == nil && number >= 1 && number <= len(names):
		return number - 1, nil
	case slices.ContainsFunc(names, isFilled):
		return 0, fmt.Errorf("it has no column %q: its columns are %s", wanted, abbreviate(names))
	}
	return 0, fmt.Errorf("it has no header, and so no column %q: give a column's number, from 1 to %d", wanted, len(names))
}

func findColumns(names, wanted []string) (columns []int, err error) {
	for _, name := range wanted {
		column, err := findColumn(names, name)
		if err != nil {
			return nil, err
		}
		columns = append(columns, column)
	}
	return columns, nil
}

// pickColumns picks for training. The label is the given column, else the one
// called label, else the last that is not ignored.
func (o Options) pickColumns(names []string) (picked choice, err error) {
	picked.task = o.Task
	if picked.unused, err = findColumns(names, o.Ignore); err != nil {
		return picked, err
	}
	if picked.kept, err = findColumns(names, o.Keep); err != nil {
		return picked, err
	}
	kept := allBut(len(names), picked.unused...)
	if len(kept) < 2 {
		return picked, errors.New("it has one column, but needs features and a label, separated by commas, semicolons or tabs; for text, use the model gpt")
	}
	if o.Label == "" && byName(names)["label"] == nil {
		picked.label = kept[len(kept)-1]
		picked.notes = []string{fmt.Sprintf("the label is the last column, %.40q", cmp.Or(names[picked.label], strconv.Itoa(picked.label+1)))}
	} else {
		wanted := cmp.Or(o.Label, "label")
		if picked.label, err = findColumn(names, wanted); err != nil {
			return picked, err
		}
		picked.named = !isNumber(wanted)
	}
	picked.unused = slices.Compact(slices.Sorted(slices.Values(append(picked.unused, picked.label))))
	picked.features = allBut(len(names), picked.unused...)
	return picked, nil
}

// pickColumns picks for prediction: by name if both tables have a header, and
// otherwise by position.
func (s *Schema) pickColumns(names []string) (choice, error) {
	index := byName(names)
	if s.Columns == nil || len(index) == 0 {
		return s.pickByPosition(names, index["label"])
	}
	picked, used := choice{label: -1, named: true}, make([]bool, len(names))
	for _, name := range s.Columns {
		key := fold(name)
		if len(index[key]) == 0 {
			return choice{isSample: s.knows(names)}, fmt.Errorf("it has no column %q, which the model was trained on: its columns are %s", name, abbreviate(names))
		}
		picked.features = append(picked.features, index[key][0])
		used[index[key][0]], index[key] = true, index[key][1:]
	}
	var unused []string
	for column, name := range names {
		if !used[column] {
			unused = append(unused, name)
		}
	}
	if unused != nil {
		picked.notes = []string{"columns that are not features of the model, and not used: " + abbreviate(unused)}
	}
	return picked, nil
}

// pickByPosition takes the features alone, or all the training table's columns.
// With any count between, nothing says which columns were taken away.
func (s *Schema) pickByPosition(names []string, labelled []int) (choice, error) {
	size := s.sources()
	for _, unused := range [][]int{nil, labelled, s.Unused} {
		if len(names) == size+len(unused) {
			picked := choice{features: allBut(len(names), unused...), label: -1, isSample: s.knows(names)}
			for _, column := range unused {
				picked.notes = append(picked.notes, fmt.Sprintf("column %d is taken not to be a feature, and is not used", column+1))
			}
			return picked, nil
		}
	}
	cure := "give those alone"
	if s.Unused != nil {
		cure += fmt.Sprintf(", or all %d columns of the training table, where the label may be any value", size+len(s.Unused))
	}
	return choice{}, fmt.Errorf("it has %d columns, but the model was trained on %d features, and with no header to match it is ambiguous which they are: %s", len(names), size, cure)
}

// knows says whether a row has a value of about half of the category columns, or more.
func (s *Schema) knows(row []string) bool {
	cells, votes := map[string]bool{}, 0
	for _, cell := range row {
		cells[categoryOf(cell)] = true
	}
	for _, names := range s.Categories {
		if slices.ContainsFunc(names, func(name string) bool { return cells[name] }) {
			votes += 3
		} else if names != nil {
			votes -= 2
		}
	}
	return votes > 0
}

func abbreviate(names []string) string {
	const shown = 12
	if len(names) <= shown {
		return fmt.Sprintf("%.40q", names)
	}
	return fmt.Sprintf("%.40q and %d more", names[:shown], len(names)-shown)
}
