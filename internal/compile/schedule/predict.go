package schedule

import (
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/program"
)

// Interval is a stretch of a step, in seconds from its beginning.
type Interval struct{ Start, End float64 }

// Prediction is the course of a steady synchronised step.
type Prediction struct {
	// Step is Compute and all that collectives add to it.
	Step, Compute float64
	// Intervals holds, for each instruction, when it runs: for a Start, when its
	// collective is on the link, and for a Wait, when compute is stalled.
	Intervals []Interval
	// Exposed is what each collective adds to the step, by stalling compute or
	// by taking its core.
	Exposed map[*program.Collective]float64
	// Queued marks those that are ready before the link is free.
	Queued map[*program.Collective]bool
}

// Predict plays a program on one link and on the compute stream of the slowest
// rank, for which all others wait.
func Predict(p program.Program, model *cost.Model) Prediction {
	durations := make([]float64, len(p))
	for i, in := range p {
		if in.Op == program.Start {
			durations[i] = model.Collective(in)
		} else if in.Op != program.Wait && in.Phase != program.Idle {
			durations[i] = (1 + model.Straggle) * model.Instr(in)
		}
	}
	var prediction Prediction
	now, linkFree, done := 0.0, 0.0, map[*program.Collective]float64{}
	for range 2 { // the second step meets what the first left in flight
		begin := now
		prediction = Prediction{
			Intervals: make([]Interval, len(p)), Exposed: map[*program.Collective]float64{}, Queued: map[*program.Collective]bool{},
		}
		for i, in := range p {
			at := Interval{now, now + durations[i]}
			switch in.Op {
			case program.Start:
				at.Start, prediction.Queued[in.Collective] = max(now, linkFree), linkFree > now
				at.End = at.Start + durations[i]
				stolen := durations[i] * model.Links[in.Collective.Scope].Busy
				linkFree, done[in.Collective], now = at.End, at.End, now+stolen
				prediction.Exposed[in.Collective] += stolen
			case program.Wait:
				at.End = max(now, done[in.Collective])
				prediction.Exposed[in.Collective] += at.End - now
				now = at.End
			default:
				prediction.Compute += durations[i]
				now = at.End
			}
			prediction.Intervals[i] = Interval{at.Start - begin, at.End - begin}
		}
		prediction.Step = now - begin
	}
	return prediction
}
