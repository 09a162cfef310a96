package compile

import (
	"math"

	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/program"
)

// Observed is what real steps of a program took, in seconds.
type Observed struct {
	// Stages has the time of each stage, apart from Stalled, in which compute waited for collectives.
	Stages  []float64
	Stalled float64
}

// Predict plays a steady step under a cost model, which it first corrects by what
// was observed, if that is not nil.
//
// Instructions are timed alone, on dense scratch data. In a real step they meet
// other caches, zeros that they skip, and a network that shares their core. So
// each stage is stretched to the time that it really took, and then the link
// until compute waits for it as long as it really did.
func (p *Program) Predict(costs *cost.Model, observed *Observed) schedule.Prediction {
	times := schedule.TimesOf(p.Program, costs)
	if observed != nil {
		p.fitCompute(times, observed.Stages)
		times = p.fitLink(times, observed.Stalled)
	}
	return schedule.Predict(p.Program, times)
}

func (p *Program) fitCompute(times []schedule.Time, observed []float64) {
	predicted := make([]float64, len(p.Stages))
	var total, stolen float64
	for i, in := range p.Program {
		stolen += times[i].Stolen
		if in.Op != program.Start {
			predicted[p.StageAt(i)] += times[i].Takes
		}
	}
	for _, seconds := range observed {
		total += seconds
	}
	// What the link took of the core is in the observed times, and must not count twice.
	kept := min(stolen, total/2)
	for i, in := range p.Program {
		switch stage := p.StageAt(i); {
		case times[i].Stolen > 0:
			times[i].Stolen *= kept / stolen
		case in.Op != program.Start && predicted[stage] > 0 && total > 0:
			times[i].Takes *= observed[stage] / predicted[stage] * (1 - kept/total)
		}
	}
}

// fitLink bisects for the factor on the collectives' times that gives the
// stall. Where a range of factors does, it takes the one nearest to 1.
func (p *Program) fitLink(times []schedule.Time, stalled float64) []schedule.Time {
	const furthest, rounds = 16, 12
	fitted := make([]schedule.Time, len(times))
	stallAt := func(factor float64) float64 {
		for i, in := range p.Program {
			fitted[i] = times[i]
			if in.Op == program.Start {
				fitted[i].Takes *= factor
			}
		}
		return schedule.Predict(p.Program, fitted).Stalled
	}
	near, far, tooShort := 1.0, 1.0/furthest, stallAt(1) < stalled
	if tooShort {
		far = furthest
	}
	for range rounds {
		middle := math.Sqrt(near * far)
		if stall := stallAt(middle); tooShort && stall < stalled || !tooShort && stall > stalled {
			near = middle
		} else {
			far = middle
		}
	}
	stallAt(math.Sqrt(near * far))
	return fitted
}
