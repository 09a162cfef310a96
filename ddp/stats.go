package ddp

import (
	"time"

	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Stats is what this rank's training runs have taken so far.
type Stats struct {
	// Steps counts calls of RunAll. The times also cover Accumulate.
	Steps int64
	// Step is Compute plus Exposed, the time spent waiting for collectives.
	// Comm is the time that collectives were under way, hidden or not.
	Step, Compute, Comm, Exposed time.Duration
	// Timeline is the latest run. Compute is one span between each two waits,
	// or with WithTrace one for each instruction.
	Timeline []Span
}

// Span is a stretch of compute or communication, from the beginning of a step.
type Span struct {
	Name       string
	Comm       bool
	Start, End time.Duration
}

// Stats returns the measured times.
func (m *Machine) Stats() Stats {
	stats := m.stats
	if m.latest != nil && m.err == nil {
		m.device.Enter()
		defer m.device.Leave()
		stats.Timeline = timeline(m.latest.Executable)
	}
	return stats
}

func (m *Machine) record(v *variant, doing activity) {
	timing := v.Timing()
	m.latest = v
	m.stats.Step += timing.Total
	m.stats.Compute += timing.Total - timing.Exposed
	m.stats.Comm += timing.Comm
	m.stats.Exposed += timing.Exposed
	if doing == synchronising {
		m.stats.Steps++
	}
	if m.tracer != nil {
		m.tracer.add(v.Executable)
	}
}

func timeline(x *exec.Executable) []Span {
	var spans []Span
	for span := range x.ComputeSpans() {
		if in := span.Instr; span.End.After(span.Start) && (in == nil || in.Collective == nil) {
			spans = append(spans, Span{spanName(in), false, span.Start.Sub(x.Began()), span.End.Sub(x.Began())})
		}
	}
	for span := range x.CommSpans() {
		spans = append(spans, Span{spanName(span.Instr), true, max(0, span.Start.Sub(x.Began())), max(0, span.End.Sub(x.Began()))})
	}
	return spans
}

func spanName(in *program.Instr) string {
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
