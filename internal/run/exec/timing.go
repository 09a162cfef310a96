package exec

import (
	"iter"
	"time"

	"github.com/lockstep/lockstep/internal/program"
)

// Timing is what the latest run took. Exposed is the part of Total in which
// compute stood waiting for a collective.
type Timing struct{ Total, Comm, Exposed time.Duration }

// Span is a stretch of one stream's time.
type Span struct {
	// Instr is a Start for time on the link, and nil for untraced compute.
	Instr      *program.Instr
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
				span := Span{t.start, t.ready[set].Time(), t.done[set].Time()}
				if span.Start.Before(free) && free.Before(span.End) {
					span.Start = free
				}
				if free = span.End; !yield(span) {
					return
				}
			}
		}
	}
}

// ComputeSpans yields the latest run's instructions if it is traced, and
// otherwise the stretches between its waits.
func (x *Executable) ComputeSpans() iter.Seq[Span] {
	return func(yield func(Span) bool) {
		from := x.begin.Time()
		for _, t := range x.tasks {
			switch {
			case !x.latestKind.includes(t.instr):
			case x.traced:
				if !yield(Span{t.instr, from, t.finished.Time()}) {
					return
				}
				from = t.finished.Time()
			case t.instr.Op == program.Wait:
				if !yield(Span{nil, from, t.transfer.stalled.Time()}) {
					return
				}
				from = t.transfer.resumed.Time()
			}
		}
		if !x.traced {
			yield(Span{nil, from, x.end.Time()})
		}
	}
}
