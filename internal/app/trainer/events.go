package trainer

import (
	"time"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/app/data"
)

// Observer is told how a run goes.
type Observer interface {
	Started(Start)
	// Stepped is called every so often, not after every step.
	Stepped(Progress)
	EpochEnded(Epoch)
}

// Start describes a run that is about to take its first step.
type Start struct {
	Recipe Recipe
	// Params counts the values that are trained, and Frozen the other weights.
	Params, Frozen            int
	TrainSamples, TestSamples int
	World                     int
	Transport                 string
	// Step is 0 unless the run resumes. It ends at LastStep.
	Step, LastStep int
	Plan           *ddp.Plan
	// Uses says how each column is used, if the data is a table.
	Uses []data.Use
	// Baseline is the score to beat, and BaselineName says whose it is.
	Baseline     Score
	BaselineName string
}

// Progress is the state of a run. Rates cover the steps of this process's run.
type Progress struct {
	Epoch, Step      int
	Loss             float64
	SamplesPerSecond float64
	Left             time.Duration
	// Stats are the machine's own measurements.
	Stats ddp.Stats
}

// Hidden returns the share of communication that computation hid, if there was any.
func Hidden(stats ddp.Stats) (share float64, communicated bool) {
	if stats.Comm <= 0 {
		return 0, false
	}
	return max(0, 1-float64(stats.Exposed)/float64(stats.Comm)), true
}

// Result is the outcome of a run.
type Result struct {
	Start
	// Last is the last epoch, which is partial if the run was told to stop in it.
	Last    Epoch
	History History
	// Final has the rates and measurements at the last step.
	Final         Progress
	Elapsed       time.Duration
	WeightsSHA256 string
	// Sample is text that a language model wrote, on rank 0.
	Sample string
}
