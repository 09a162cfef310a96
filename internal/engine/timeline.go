package engine

import (
	"time"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Span is a stretch of compute or communication, from the beginning of a step.
type Span struct {
	Name       string
	Comm       bool
	Start, End time.Duration
	// Subgraph is the one whose backward pass, gradients or weights it deals with, or -1.
	Subgraph int
}

// stageTimeline has a span for each collective, and one for each stage of a
// program or for as much of it as runs without waiting.
type stageTimeline struct {
	program       *compile.Program
	compute, comm []Span
}

func (t *stageTimeline) addCompute(instr int, start, end time.Duration) {
	// A wait for a collective that has long landed is no gap worth drawing.
	const noWait = 20 * time.Microsecond
	stage, last := t.program.Stages[t.program.StageAt(instr)], len(t.compute)-1
	switch {
	case end <= start:
	case last >= 0 && t.compute[last].Name == stage.Name && start-t.compute[last].End <= noWait:
		t.compute[last].End = end
	default:
		t.compute = append(t.compute, Span{stage.Name, false, start, end, stage.Subgraph})
	}
}

func (t *stageTimeline) addComm(in *program.Instr, start, end time.Duration) {
	span := Span{compile.Describe(in), true, max(0, start), max(0, end), -1}
	if bucket := t.program.Carries[in.Collective]; bucket != nil {
		span.Subgraph = bucket.Subgraph
	}
	t.comm = append(t.comm, span)
}

// timeline returns a variant's latest run by stages.
func (v *variant) timeline() []Span {
	t := stageTimeline{program: v.program}
	for span := range v.ComputeSpans() {
		if span.Instr == nil || span.Instr.Op != program.Wait {
			t.addCompute(span.Index, span.Start.Sub(v.Began()), span.End.Sub(v.Began()))
		}
	}
	for span := range v.CommSpans() {
		t.addComm(span.Instr, span.Start.Sub(v.Began()), span.End.Sub(v.Began()))
	}
	return append(t.compute, t.comm...)
}

// Timeline returns a prediction of the first training step by stages.
func (p *Planning) Timeline(predicted schedule.Prediction) []Span {
	t := stageTimeline{program: p.First}
	for i, in := range p.First.Program {
		at := predicted.Intervals[i]
		switch in.Op {
		case program.Start:
			t.addComm(in, Duration(at.Start), Duration(at.End))
			stolen := predicted.Stolen[in.Collective]
			t.addCompute(i, Duration(stolen.Start), Duration(stolen.End))
		case program.Wait:
		default:
			t.addCompute(i, Duration(at.Start), Duration(at.End))
		}
	}
	return append(t.compute, t.comm...)
}

// Duration converts the compiler's times.
func Duration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

// timeline returns the latest run of a traced program, instruction by instruction.
func timeline(x *exec.Executable) []Span {
	var spans []Span
	for span := range x.ComputeSpans() {
		if span.End.After(span.Start) && span.Instr.Collective == nil {
			spans = append(spans, Span{compile.Describe(span.Instr), false, span.Start.Sub(x.Began()), span.End.Sub(x.Began()), -1})
		}
	}
	for span := range x.CommSpans() {
		spans = append(spans, Span{compile.Describe(span.Instr), true, max(0, span.Start.Sub(x.Began())), max(0, span.End.Sub(x.Began())), -1})
	}
	return spans
}
