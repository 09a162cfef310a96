package engine

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/compile/schedule"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// observedSteps is how many real steps correct the plan's costs. The very first,
// which also pays for fresh pages, is not among them.
const observedSteps = 16

// observer keeps the times of a program's first synchronised steps.
type observer struct {
	program *compile.Program
	steps   []compile.Observed
	runs    int
	// addSpan is made once, since the body of a loop over the spans would be allocated in every step.
	addSpan func(exec.Span) bool
}

func newObserver(p *compile.Program) *observer {
	o := &observer{program: p, steps: make([]compile.Observed, observedSteps)}
	times, stages := make([]float64, observedSteps*len(p.Stages)), len(p.Stages)
	for i := range o.steps {
		o.steps[i].Stages = times[i*stages:][:stages]
	}
	o.addSpan = func(span exec.Span) bool {
		if span.Instr == nil || span.Instr.Op != program.Wait {
			o.steps[o.runs-2].Stages[p.StageAt(span.Index)] += span.End.Sub(span.Start).Seconds()
		}
		return true
	}
	return o
}

// add reads the times of the latest run.
func (o *observer) add(x *exec.Executable) {
	o.runs++
	if o.runs < 2 || o.runs > 1+observedSteps {
		return
	}
	o.steps[o.runs-2].Stalled = x.Timing().Exposed.Seconds()
	x.ComputeSpans()(o.addSpan)
}

// typical returns the mean of the middle half of the steps so far, by their
// length, and how many steps there were.
func (o *observer) typical() (*compile.Observed, int) {
	steps := slices.Clone(o.steps[:min(max(0, o.runs-1), observedSteps)])
	if len(steps) == 0 {
		return nil, 0
	}
	length := func(step compile.Observed) float64 {
		total := step.Stalled
		for _, seconds := range step.Stages {
			total += seconds
		}
		return total
	}
	slices.SortFunc(steps, func(a, b compile.Observed) int { return cmp.Compare(length(a), length(b)) })
	middle, mean := steps[len(steps)/4:len(steps)-(len(steps)+1)/4], &compile.Observed{Stages: make([]float64, len(o.program.Stages))}
	for _, step := range middle {
		mean.Stalled += step.Stalled / float64(len(middle))
		for i, seconds := range step.Stages {
			mean.Stages[i] += seconds / float64(len(middle))
		}
	}
	return mean, len(steps)
}

// Predict plays the first training step, and says how many real ones have corrected its costs.
func (p *Planning) Predict() (schedule.Prediction, int) {
	observed, steps := p.observer.typical()
	return p.First.Predict(&p.Costs, observed), steps
}
