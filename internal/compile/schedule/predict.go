package schedule

import (
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/program"
)

// Time is what an instruction costs, in seconds. For a Start, Takes is the
// collective's time on the link, and Stolen what that takes from compute.
type Time struct{ Takes, Stolen float64 }

// TimesOf returns the time of each instruction in a step that is not idle, at the
// pace of the slowest rank, for which all others wait.
func TimesOf(p program.Program, model *cost.Model) []Time {
	times := make([]Time, len(p))
	for i, in := range p {
		if in.Op == program.Start {
			takes := model.Collective(in)
			times[i] = Time{takes, takes * model.Links[in.Collective.Scope].Busy}
		} else if in.Op != program.Wait && in.Phase != program.Idle {
			times[i].Takes = (1 + model.Straggle) * model.Instr(in)
		}
	}
	return times
}

// Interval is a stretch of a step, in seconds from its beginning.
type Interval struct{ Start, End float64 }

// Prediction is the timeline of a steady synchronised step.
type Prediction struct {
	// Step is Compute and all that collectives add to it, of which Stalled is spent waiting.
	Step, Compute, Stalled float64
	// Intervals holds, for each instruction, when it runs: for a Start, when its
	// collective is on the link, and for a Wait, when compute is stalled.
	Intervals []Interval
	// Stolen holds, for each Start, when its collective is counted as taking the core.
	Stolen map[*program.Collective]Interval
	// Exposed is what each collective adds to the step, by stalling compute or
	// by taking its core.
	Exposed map[*program.Collective]float64
	// Queued marks those that are ready before the link is free.
	Queued map[*program.Collective]bool
}

// Predict plays a program on one link and one compute stream.
func Predict(p program.Program, times []Time) Prediction {
	var prediction Prediction
	now, linkFree, done := 0.0, 0.0, map[*program.Collective]float64{}
	for range 2 { // the second step meets what the first left in flight
		begin := now
		prediction = Prediction{
			Intervals: make([]Interval, len(p)), Exposed: map[*program.Collective]float64{}, Queued: map[*program.Collective]bool{},
			Stolen: map[*program.Collective]Interval{},
		}
		for i, in := range p {
			at := Interval{now, now + times[i].Takes}
			switch in.Op {
			case program.Start:
				at.Start, prediction.Queued[in.Collective] = max(now, linkFree), linkFree > now
				at.End = at.Start + times[i].Takes
				prediction.Stolen[in.Collective] = Interval{now - begin, now + times[i].Stolen - begin}
				linkFree, done[in.Collective], now = at.End, at.End, now+times[i].Stolen
				prediction.Exposed[in.Collective] += times[i].Stolen
			case program.Wait:
				at.End = max(now, done[in.Collective])
				prediction.Exposed[in.Collective] += at.End - now
				prediction.Stalled += at.End - now
				now = at.End
			default:
				prediction.Compute += times[i].Takes
				now = at.End
			}
			prediction.Intervals[i] = Interval{at.Start - begin, at.End - begin}
		}
		prediction.Step = now - begin
	}
	return prediction
}
