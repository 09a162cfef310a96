package data

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// choice says which columns are features, in the model's order, and which is
// the label, or -1 if none is wanted.
type choice struct {
	features []int
	label    int
	// named says that the columns were found by name, which proves a header.
	named bool
	notes []string
}

// picker chooses among columns. Those of a table with no header have empty names.
type picker func(names []string) (choice, error)

func allBut(count, excluded int) (columns []int) {
	for column := range count {
		if column != excluded {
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

// labelled picks for training: the given label column, else the one called
// label, else the last.
func labelled(label string) picker {
	return func(names []string) (choice, error) {
		if len(names) < 2 {
			return choice{}, errors.New("it has one column, but needs features and a label, separated by commas, semicolons or tabs; for text, use the model gpt")
		}
		wanted, column := strings.TrimSpace(label), len(names)-1
		if wanted == "" {
			wanted = "label"
		}
		matches := byName(names)[fold(wanted)]
		number, err := strconv.Atoi(wanted)
		switch {
		case len(matches) > 1:
			return choice{}, fmt.Errorf("columns %d and %d are both called %q: give the label column's number (--label)", matches[0]+1, matches[1]+1, wanted)
		case len(matches) == 1:
			column = matches[0]
		case err == nil && number >= 1 && number <= len(names):
			column = number - 1
		case label != "" && slices.ContainsFunc(names, isFilled):
			return choice{}, fmt.Errorf("it has no column %q: its columns are %s", label, abbreviate(names))
		case label != "":
			return choice{}, fmt.Errorf("it has no header, and so no column %q: give the label column's number, from 1 to %d", label, len(names))
		}
		return choice{features: allBut(len(names), column), label: column, named: len(matches) == 1 && err != nil}, nil
	}
}

// pickColumns picks for prediction: by name if both tables have a header, and
// otherwise by position.
func (s *Schema) pickColumns(names []string) (choice, error) {
	size, index := s.size(), byName(names)
	if s.Columns == nil || len(index) == 0 {
		switch len(names) {
		case size:
			return choice{features: allBut(size, -1), label: -1}, nil
		case size + 1:
			label := s.LabelColumn
			if matches := index["label"]; len(matches) == 1 {
				label = matches[0]
			}
			note := fmt.Sprintf("column %d is taken for the label, and not used", label+1)
			return choice{features: allBut(size+1, label), label: -1, notes: []string{note}}, nil
		}
		return choice{}, fmt.Errorf("it has %d columns, but the model was trained on %d features", len(names), size)
	}
	picked, used := choice{label: -1, named: true}, make([]bool, len(names))
	for _, name := range s.Columns {
		key := fold(name)
		if len(index[key]) == 0 {
			return choice{}, fmt.Errorf("it has no column %q, which the model was trained on: its columns are %s", name, abbreviate(names))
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

func abbreviate(names []string) string {
	const shown = 12
	if len(names) <= shown {
		return fmt.Sprintf("%.40q", names)
	}
	return fmt.Sprintf("%.40q and %d more", names[:shown], len(names)-shown)
}
