package ddp

import "time"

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
	measured := m.inside().Stats()
	stats := Stats{Steps: measured.Steps, Step: measured.Step, Compute: measured.Step - measured.Exposed, Comm: measured.Comm, Exposed: measured.Exposed}
	for _, span := range measured.Timeline {
		stats.Timeline = append(stats.Timeline, Span(span))
	}
	return stats
}
