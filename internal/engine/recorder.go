package engine

import (
	"time"

	"github.com/lockstep/lockstep/internal/comm"
)

// Stats is what this rank's training runs have taken so far.
type Stats struct {
	Steps               int64
	Step, Comm, Exposed time.Duration
	Timeline            []Span
}

// recorder keeps what training runs measured.
type recorder struct {
	stats    Stats
	gradNorm float64
	latest   *variant
	tracer   *tracer // nil if no trace was asked for
}

func newRecorder(tracePath string, rank int) (r *recorder, err error) {
	r = &recorder{}
	if tracePath != "" {
		r.tracer, err = newTracer(tracePath, rank)
	}
	return r, err
}

func (r *recorder) add(x *variant, doing Activity) {
	timing := x.Timing()
	r.latest = x
	r.stats.Step += timing.Total
	r.stats.Comm += timing.Comm
	r.stats.Exposed += timing.Exposed
	if doing == Synchronising {
		r.stats.Steps++
	}
	if r.tracer != nil {
		r.tracer.add(x.Executable)
	}
}

func (r *recorder) writeTrace(world *comm.Comm) error {
	if r.tracer == nil {
		return nil
	}
	return r.tracer.write(world)
}

// Stats returns the measured times.
func (m *Machine) Stats() Stats {
	stats := m.recorder.stats
	if m.recorder.latest != nil {
		_ = m.do(func() error { // a failed machine has no timeline
			stats.Timeline = m.recorder.latest.timeline()
			return nil
		})
	}
	return stats
}
