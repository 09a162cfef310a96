package engine

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"time"

	"github.com/google/renameio/v2/maybe"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/engine/writable"
	"github.com/lockstep/lockstep/internal/run/exec"
)

const tracedRuns = 16

// tracer collects one rank's part of a Chrome trace.
type tracer struct {
	path string
	runs []tracedRun
}

type tracedRun struct {
	began time.Time
	spans []Span
}

// traceEvent is an event of the Chrome trace format; times are in microseconds.
type traceEvent struct {
	Name     string            `json:"name"`
	Phase    string            `json:"ph"`
	Time     float64           `json:"ts"`
	Duration float64           `json:"dur"`
	Process  int               `json:"pid"`
	Thread   int               `json:"tid"`
	Args     map[string]string `json:"args,omitempty"`
}

// newTracer refuses a path that cannot be written now, not after the training.
func newTracer(path string, rank int) (*tracer, error) {
	if rank == 0 {
		if err := writable.Check(path); err != nil {
			return nil, fmt.Errorf("the trace cannot be written: %w", err)
		}
	}
	return &tracer{path: path}, nil
}

func (t *tracer) add(x *exec.Executable) {
	if len(t.runs) < tracedRuns {
		t.runs = append(t.runs, tracedRun{x.Began(), timeline(x)})
	}
}

// write aligns the ranks' clocks at the end of a barrier, which all leave
// at nearly the same moment, and has rank 0 write all ranks' events.
func (t *tracer) write(world *comm.Comm) error {
	if err := world.Do(context.Background(), &comm.Request{Kind: comm.Barrier, Label: "the trace"}); err != nil {
		return err
	}
	own, err := json.Marshal(t.events(world.Rank(), time.Now()))
	if err != nil {
		return err
	}
	parts, err := agree.Gather(world, "the trace", own)
	if err != nil || world.Rank() != 0 {
		return err
	}
	var trace struct {
		Events []traceEvent `json:"traceEvents"`
	}
	for _, part := range parts {
		var events []traceEvent
		if err := json.Unmarshal(part, &events); err != nil {
			return err
		}
		trace.Events = append(trace.Events, events...)
	}
	startAtZero(trace.Events)
	text, err := json.Marshal(trace)
	if err != nil {
		return err
	}
	return maybe.WriteFile(t.path, text, 0o644)
}

func (t *tracer) events(rank int, origin time.Time) []traceEvent {
	label := func(kind string, thread int, name string) traceEvent {
		return traceEvent{Name: kind, Phase: "M", Process: rank, Thread: thread, Args: map[string]string{"name": name}}
	}
	events := []traceEvent{
		label("process_name", 0, fmt.Sprint("rank ", rank)), label("thread_name", 0, "compute"), label("thread_name", 1, "communication"),
	}
	for _, run := range t.runs {
		for _, span := range run.spans {
			event := traceEvent{
				Name: span.Name, Phase: "X", Process: rank,
				Time: float64(run.began.Add(span.Start).Sub(origin)) / 1e3, Duration: float64(span.End-span.Start) / 1e3,
			}
			if span.Comm {
				event.Thread = 1
			}
			events = append(events, event)
		}
	}
	return events
}

func startAtZero(events []traceEvent) {
	earliest := math.Inf(1)
	for _, event := range events {
		if event.Phase == "X" {
			earliest = min(earliest, event.Time)
		}
	}
	for i := range events {
		if events[i].Phase == "X" {
			events[i].Time -= earliest
		}
	}
}
