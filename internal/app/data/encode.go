package data

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Use says how one column of a table is used.
type Use struct {
	Column, As string
	// Gaps counts the cells that were filled in.
	Gaps int
}

// cells is a table as it was read, with a column for each candidate feature.
type cells struct {
	choice
	// names has all the table's columns, and title words one for a message.
	names   []string
	title   func(column int) string
	columns []column
	values  *matrix
	// faults are reported together, so that one attempt shows them all.
	faults    []string
	separator rune
	marks     marks
}

func newCells(picked choice, names []string, title func(int) string) *cells {
	c := &cells{choice: picked, names: names, title: title, columns: make([]column, len(picked.features)), values: newMatrix(len(picked.features))}
	for i := range c.columns {
		c.columns[i].maxWords = picked.maxWords()
	}
	return c
}

// categoryOf ignores case, which spreadsheets change in True and False, and a
// final period. A single letter keeps its case.
func categoryOf(word string) string {
	word = cmp.Or(strings.TrimRight(word, "."), word)
	if utf8.RuneCountInString(word) == 1 {
		return word
	}
	return fold(word)
}

// categories returns a function that gives a row's category in a column, or
// "" for a gap.
func (c *cells) categories(i int) func(row int) string {
	words := make([]string, len(c.columns[i].words))
	for id, word := range c.columns[i].words {
		words[id] = categoryOf(word.text)
	}
	return func(row int) string {
		value := c.values.at(row, i)
		if !isNaN(value) {
			return strconv.FormatFloat(float64(value), 'f', -1, 32)
		}
		if id := int(math.Float32bits(value)&payload) - 1; id >= 0 && id < len(words) {
			return words[id]
		}
		return ""
	}
}

// judge decides how to use each column, and refuses a table with faults.
func (c *cells) judge(opts Options) ([]kind, error) {
	kinds := make([]kind, len(c.columns))
	for i := range c.columns {
		column, at := &c.columns[i], c.features[i]
		kinds[i] = column.contents()
		if kinds[i] == numeric && !opts.Verbatim && !slices.Contains(c.kept, at) && column.isIdentifier(c.names[at], at == 0) {
			kinds[i] = identifier
		}
		if kinds[i] == categorical {
			c.checkEncoding(i)
		}
	}
	return kinds, c.check(kinds)
}

func (c *cells) checkEncoding(i int) {
	for _, word := range c.columns[i].words {
		if !utf8.ValidString(word.text) {
			c.faults = append(c.faults, fmt.Sprintf("%v, %s: %.40q is not UTF-8: save the file as UTF-8", word.first, c.title(c.features[i]), word.text))
			return
		}
	}
}

func (c *cells) check(kinds []kind) error {
	const shown = 50
	advice := ""
	for i, kind := range kinds {
		switch name := c.title(c.features[i]); kind {
		case numeric:
			c.marks.merge(c.columns[i].marks, name)
		case faulty:
			c.faults = append(c.faults, c.columns[i].fault(name))
			advice = "\nwrite numbers like -1234.5, with no unit or thousands separator, and leave a missing one empty"
			if c.label >= 0 {
				advice += "; --ignore leaves a column out"
			}
		}
	}
	if err := c.marks.check(c.separator); err != nil {
		c.faults = append(c.faults, err.Error())
	}
	if len(c.faults) > shown {
		c.faults = append(c.faults[:shown], fmt.Sprintf("and %d more columns", len(c.faults)-shown))
	}
	if c.faults == nil {
		return nil
	}
	return errors.New(strings.Join(c.faults, "\n") + advice)
}

// describe puts the columns that are used in the set's schema, and returns
// them. Categories come from the training rows alone.
func (c *cells) describe(set *Set, kinds []kind) (used []int) {
	schema := &set.Schema
	schema.Unused = slices.Clone(c.unused)
	set.Uses = make([]Use, len(c.names))
	for at, name := range c.names {
		if name == "" {
			name = strconv.Itoa(at + 1)
		}
		set.Uses[at] = Use{Column: name, As: string(ignored)}
	}
	set.Uses[c.label].As = "label: " + schema.describeLabel()
	byKind := map[kind][]string{}
	for i, kind := range kinds {
		use, found := &set.Uses[c.features[i]], map[string]bool{}
		if kind == categorical {
			category := c.categories(i)
			for _, row := range set.Train.rows {
				found[category(int(row))] = true
			}
			delete(found, "")
			if len(found) == 0 {
				kind = blank
			}
		}
		use.As, byKind[kind] = string(kind), append(byKind[kind], use.Column)
		switch kind {
		case categorical:
			use.As, use.Gaps = fmt.Sprintf("category, one of %d", len(found)), c.columns[i].gaps
		case numeric:
			use.Gaps = c.values.rows - c.columns[i].numbers
		default:
			schema.Unused = append(schema.Unused, c.features[i])
			continue
		}
		used, schema.Columns = append(used, i), append(schema.Columns, c.names[c.features[i]])
		schema.Categories = append(schema.Categories, slices.Sorted(maps.Keys(found)))
	}
	slices.Sort(schema.Unused)
	if slices.Contains(schema.Columns, "") {
		schema.Columns = nil
	}
	if !slices.ContainsFunc(schema.Categories, func(names []string) bool { return names != nil }) {
		schema.Categories = nil
	}
	for _, why := range []struct {
		kind kind
		note string
	}{
		{categorical, "columns used as categories: "},
		{identifier, "columns left out as identifiers (--keep uses one all the same): "},
		{freeText, fmt.Sprintf("columns left out as free text, since a category must repeat, and be one of at most %d: ", maxCategories)},
		{blank, "columns left out as empty: "},
	} {
		if byKind[why.kind] != nil {
			set.Notes = append(set.Notes, why.note+abbreviate(byKind[why.kind]))
		}
	}
	return used
}

// encode returns the features of the used columns: a number as it is, and a
// category as one feature for each of its values. A gap stays NaN until
// Standardize fills it, and so does a category that the schema lacks.
func (c *cells) encode(used []int, schema *Schema) (features *matrix, notes []string, err error) {
	var gaps, unseen tally
	for j, i := range used {
		count := c.columns[i].gaps
		if schema.Categories == nil || schema.Categories[j] == nil {
			count += c.columns[i].texts
		}
		gaps.add(c.title(c.features[i]), count)
	}
	notes = gaps.note("missing cells, filled with the mean of the training part")
	if len(used) == len(c.columns) && schema.Categories == nil && gaps.total == 0 {
		return c.values, notes, nil
	}
	categories, strangers := make([]func(int) string, len(used)), make([]int, len(used))
	for j, names := range schema.Categories {
		if names != nil {
			categories[j] = c.categories(used[j])
		}
	}
	features = newMatrix(schema.size())
	var sample []float32
	for row := range c.values.rows {
		sample = sample[:0]
		for j, i := range used {
			if value := c.values.at(row, i); categories[j] == nil && isNaN(value) {
				sample = append(sample, gap)
			} else if categories[j] == nil {
				sample = append(sample, value)
			} else {
				category := categories[j](row)
				hot, known := slices.BinarySearch(schema.Categories[j], category)
				if !known && category != "" {
					strangers[j]++
				}
				sample = appendOneHot(sample, len(schema.Categories[j]), hot, known)
			}
		}
		if err := features.add(sample); err != nil {
			return nil, nil, err
		}
	}
	for j, count := range strangers {
		unseen.add(c.title(c.features[used[j]]), count)
	}
	return features, append(notes, unseen.note("cells with a category not seen in training, and taken as missing")...), nil
}

func appendOneHot(sample []float32, size, hot int, known bool) []float32 {
	for i := range size {
		switch {
		case !known:
			sample = append(sample, gap)
		case i == hot:
			sample = append(sample, 1)
		default:
			sample = append(sample, 0)
		}
	}
	return sample
}

// forModel encodes the columns as a model was trained to see them.
func (c *cells) forModel(schema *Schema) (*matrix, []string, error) {
	kinds := make([]kind, len(c.columns))
	for i := range kinds {
		_, strays := c.columns[i].strays()
		switch {
		case schema.Categories != nil && schema.Categories[i] != nil:
			kinds[i] = categorical
			c.checkEncoding(i)
		case strays > 0:
			kinds[i] = faulty
		default:
			kinds[i] = numeric
		}
	}
	if err := c.check(kinds); err != nil {
		return nil, nil, err
	}
	return c.encode(allBut(len(kinds)), schema)
}

// tally counts cells by column, for the log.
type tally struct {
	total int
	parts []string
}

func (t *tally) add(column string, count int) {
	const shown = 12
	t.total += count
	if count > 0 && len(t.parts) < shown {
		t.parts = append(t.parts, fmt.Sprintf("%d in %s", count, column))
	} else if count > 0 && len(t.parts) == shown {
		t.parts = append(t.parts, "and others")
	}
}

func (t *tally) note(what string) []string {
	if t.total == 0 {
		return nil
	}
	return []string{fmt.Sprintf("%d %s: %s", t.total, what, strings.Join(t.parts, ", "))}
}
