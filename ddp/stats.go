package ddp

import "time"

// Stats is what this rank's training runs have taken so far.
type Stats struct {
	// Steps counts calls of RunAll. The times also cover Accumulate.
	Steps int64
	// Step is Compute plus Exposed, the time spent waiting for collectives.
	// Comm is the time that collectives were under way, hidden or not.
	Step, Compute, Comm, Exposed time.Duration
	// Timeline is the latest run, as measured.
	Timeline []Span
}

// Span is a stretch of compute or communication, from the beginning of a step.
type Span struct {
	// Name is, for compute, "forward", "backward" and the number of a subgraph, or
	// "update". A stage has several spans if it has to wait for a collective.
	Name       string
	Comm       bool
	Start, End time.Duration
	// Subgraph is the one whose backward pass, gradients or weights the span deals
	// with, as an index into Plan.Subgraphs, or -1.
	Subgraph int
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
