package engine

import (
	"time"

	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Span is a stretch of compute or communication, from the beginning of a step.
type Span struct {
	Name       string
	Comm       bool
	Start, End time.Duration
}

func timeline(x *exec.Executable) []Span {
	var spans []Span
	for span := range x.ComputeSpans() {
		if in := span.Instr; span.End.After(span.Start) && (in == nil || in.Collective == nil) {
			spans = append(spans, Span{SpanName(in), false, span.Start.Sub(x.Began()), span.End.Sub(x.Began())})
		}
	}
	for span := range x.CommSpans() {
		spans = append(spans, Span{SpanName(span.Instr), true, max(0, span.Start.Sub(x.Began())), max(0, span.End.Sub(x.Began()))})
	}
	return spans
}

// SpanName says what an instruction does, for a timeline.
func SpanName(in *program.Instr) string {
	switch {
	case in == nil:
		return "compute"
	case in.Collective != nil:
		return in.Collective.Kind.String() + " " + in.Collective.Name
	case in.Phase == program.Forward:
		return "forward " + in.Op.String() + " " + in.Label
	case in.Phase == program.Backward:
		return "backward " + in.Op.String() + " " + in.Label
	}
	return in.Op.String() + " " + in.Label
}
