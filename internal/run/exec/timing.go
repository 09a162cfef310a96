package exec

import (
	"iter"
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/program"
)

// Timing is what the latest run took. Exposed is the part of Total in which
// compute stood waiting for a collective.
type Timing struct{ Total, Comm, Exposed time.Duration }

// Span is a stretch of one stream's time.
type Span struct {
	// Instr is a Start for time on the link, and nil for untraced compute.
	Instr *program.Instr
	// Index is the place in the program at which the stretch begins.
	Index      int
	Start, End time.Time
}

// Timing reads the latest run's events. It allocates nothing.
func (x *Executable) Timing() Timing {
	timing := Timing{Total: x.end.Time().Sub(x.begin.Time())}
	for span := range x.CommSpans() {
		timing.Comm += span.End.Sub(span.Start)
	}
	for _, t := range x.transfers {
		if t.outlasts || x.latestKind.includes(t.start) {
			timing.Exposed += t.resumed.Time().Sub(t.stalled.Time())
		}
	}
	return timing
}

// Began returns when the latest run began.
func (x *Executable) Began() time.Time { return x.begin.Time() }

// CommSpans yields the collectives that ended in the latest run. Each begins
// when its data was ready and the one before it had ended.
func (x *Executable) CommSpans() iter.Seq[Span] {
	return func(yield func(Span) bool) {
		var free time.Time
		for _, outlasting := range [...]bool{true, false} {
			for _, t := range x.transfers {
				set := t.current
				if t.outlasts != outlasting || !x.latestKind.includes(t.start) || outlasting && t.launches < 2 {
					continue
				}
				if outlasting {
					set ^= 1
				}
				span := Span{t.start, t.index, t.ready[set].Time(), t.done[set].Time()}
				if span.Start.Before(free) && free.Before(span.End) {
					span.Start = free
				}
				free = span.End
				if !yield(span) {
					return
				}
			}
		}
	}
}

// Mark makes later runs record when they reach each of the program's
// instructions that are listed, even one that they skip.
func (x *Executable) Mark(indices []int) error {
	for _, index := range indices {
		at, _ := slices.BinarySearchFunc(x.tasks, index, func(t task, index int) int { return t.index - index })
		if at == len(x.tasks) || x.tasks[at].marked != nil {
			continue
		}
		event, err := x.Device.NewEvent()
		if err != nil {
			return err
		}
		x.tasks[at].marked = event
	}
	return nil
}

// ComputeSpans yields the latest run's instructions if it is traced, and
// otherwise the stretches between its waits and marks.
func (x *Executable) ComputeSpans() iter.Seq[Span] {
	if x.traced {
		return x.instructionSpans
	}
	return x.stretches
}

func (x *Executable) instructionSpans(yield func(Span) bool) {
	from := x.begin.Time()
	for i := range x.tasks {
		t := &x.tasks[i]
		if !x.latestKind.includes(t.instr) {
			continue
		}
		if !yield(Span{t.instr, t.index, from, t.finished.Time()}) {
			return
		}
		from = t.finished.Time()
	}
}

func (x *Executable) stretches(yield func(Span) bool) {
	index, from := 0, x.begin.Time()
	for i := range x.tasks {
		t := &x.tasks[i]
		if t.marked != nil && t.index > index {
			if !yield(Span{nil, index, from, t.marked.Time()}) {
				return
			}
			index, from = t.index, t.marked.Time()
		}
		if t.instr.Op == program.Wait && x.latestKind.includes(t.instr) {
			if !yield(Span{nil, index, from, t.transfer.stalled.Time()}) {
				return
			}
			index, from = t.index+1, t.transfer.resumed.Time()
		}
	}
	yield(Span{nil, index, from, x.end.Time()})
}
