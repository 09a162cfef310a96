// Package agree holds the small collectives by which ranks come to one view:
// of their models, of their measurements, of a step. All ranks call each together.
package agree

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
)

// Table holds a row of numbers from every rank. Reusing one allocates nothing.
type Table struct {
	group   *comm.Comm
	width   int
	cells   []float64
	request comm.Request
}

// NewTable makes a table with rows of the given width; label names it in errors.
func NewTable(group *comm.Comm, label string, width int) *Table {
	t := &Table{group: group, width: width, cells: make([]float64, width*group.WorldSize())}
	t.request = comm.Request{Kind: comm.AllGather, Elem: comm.Float64, Data: prim.Bytes(t.cells), Label: label}
	return t
}

// Exchange gives this rank's row and fills in the others'.
func (t *Table) Exchange(own ...float64) error {
	copy(t.Row(t.group.Rank()), own)
	return t.group.Do(context.Background(), &t.request)
}

// Row returns a rank's numbers.
func (t *Table) Row(rank int) []float64 { return t.cells[rank*t.width:][:t.width] }

// Medians replaces each number with its median over the ranks.
func Medians(group *comm.Comm, label string, numbers ...*float64) error {
	own := make([]float64, len(numbers))
	for i, number := range numbers {
		own[i] = *number
	}
	t := NewTable(group, label, len(own))
	if err := t.Exchange(own...); err != nil {
		return err
	}
	column := make([]float64, group.WorldSize())
	for i, number := range numbers {
		for rank := range column {
			column[rank] = t.Row(rank)[i]
		}
		*number = median(column)
	}
	return nil
}

// Largest returns the largest of the ranks' numbers.
func Largest(group *comm.Comm, label string, own float64) (float64, error) {
	t := NewTable(group, label, 1)
	err := t.Exchange(own)
	return slices.Max(t.cells), err
}

// median sorts its argument and returns the middle of it.
func median(numbers []float64) float64 {
	slices.Sort(numbers)
	return (numbers[(len(numbers)-1)/2] + numbers[len(numbers)/2]) / 2
}
