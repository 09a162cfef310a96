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

// medianRows bounds the ranks that a median is taken over, so that its cost does not grow with the job.
const medianRows = 16

// Medians replaces each number with its median over the ranks, or in a large
// group over a sample of them, evenly spaced.
func Medians(group *comm.Comm, label string, numbers ...*float64) error {
	rows := min(group.WorldSize(), medianRows)
	table := make([]float64, len(numbers)*rows) // zero where another rank's number belongs
	for row := range rows {
		if row*group.WorldSize()/rows != group.Rank() {
			continue
		}
		for i, number := range numbers {
			table[i*rows+row] = *number
		}
	}
	if err := reduce(group, label, comm.Sum, comm.Float64, prim.Bytes(table)); err != nil {
		return err
	}
	for i, number := range numbers {
		*number = median(table[i*rows:][:rows])
	}
	return nil
}

// Largest returns the largest of the ranks' numbers.
func Largest(group *comm.Comm, label string, own float64) (float64, error) {
	largest := []float64{own}
	err := reduce(group, label, comm.Max, comm.Float64, prim.Bytes(largest))
	return largest[0], err
}

func reduce(group *comm.Comm, label string, op comm.Op, elem comm.Elem, data []byte) error {
	return group.Do(context.Background(), &comm.Request{Kind: comm.AllReduce, Op: op, Elem: elem, Data: data, Label: label})
}

// median sorts its argument and returns the middle of it.
func median(numbers []float64) float64 {
	slices.Sort(numbers)
	return (numbers[(len(numbers)-1)/2] + numbers[len(numbers)/2]) / 2
}
