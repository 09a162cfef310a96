// Package benchmark times training steps and all-reduces as the peers'
// scripts in bench/ do.
package benchmark

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"time"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/app/models"
)

// The ways to take a step.
const (
	DDP    = "ddp"    // the library's default plan
	Serial = "serial" // one all-reduce after the backward pass
	NoSync = "nosync" // no communication
	Stock  = "stock"  // Gorgonia's TapeMachine and Adam, with no communication
)

const learningRate = 1e-3

// StepSettings describe one call of Step.
type StepSettings struct {
	Model         models.Config
	Mode          string
	Warmup, Steps int
	// Lengths are further lengths of text, which the steps take in turn with the model's own.
	Lengths []int
	// Partners is how many ranks divide each pair of layers, and share a batch.
	Partners int
	Machine  []ddp.Option
	// Profile, if set, is called before the timed steps, and its result after them.
	Profile func() (stop func(), err error)
}

// StepResult is one rank's measurement. Times of steps are medians, and those
// of their parts are means.
type StepResult struct {
	Model     string `json:"model"`
	Mode      string `json:"mode"`
	World     int    `json:"world"`
	Transport string `json:"transport"`
	Params    int    `json:"params"`
	Width     int    `json:"width"`
	Depth     int    `json:"depth"`
	Batch     int    `json:"batch"`

	StepMS      float64 `json:"step_ms"`
	MinStepMS   float64 `json:"min_step_ms"`
	FirstStepMS float64 `json:"first_step_ms"`
	StartupMS   float64 `json:"startup_ms"`
	*Breakdown

	SamplesPerSecond float64 `json:"samples_per_s"`
	AllocsPerStep    float64 `json:"allocs_per_step"`
	PeakRSSMB        int64   `json:"peak_rss_mb,omitempty"`
	Loss             float64 `json:"loss"`
}

// Breakdown is what a ddp.Machine says of its own step.
type Breakdown struct {
	ComputeMS       float64 `json:"compute_ms"`
	CommMS          float64 `json:"comm_ms"`
	ExposedMS       float64 `json:"exposed_ms"`
	PredictedStepMS float64 `json:"predicted_step_ms"`
	Buckets         int     `json:"buckets"`
}

// Milliseconds returns a duration as the JSON lines give it.
func Milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1e3 }

// Rate rounds samples per second as they are shown. A large model takes less than one.
func Rate(perSecond float64) float64 {
	if perSecond < 100 {
		return math.Round(100*perSecond) / 100
	}
	return math.Round(perSecond)
}

// stepper is a machine, and the solver that follows it unless it updates by itself.
type stepper struct {
	gorgonia.VM
	// model is the one in use, of the shapes that the machine has.
	model  *models.Model
	shapes []*models.Model
	solver gorgonia.Solver
	random *rand.Rand
}

// Step times whole training steps with Adam. It is collective.
func Step(s StepSettings, group *allreduce.Group) (*StepResult, error) {
	m, err := models.New(s.Model)
	if err != nil {
		return nil, err
	}
	if err := group.Barrier(context.Background()); err != nil {
		return nil, err
	}
	began := time.Now()
	vm, err := newStepper(m, s, group)
	if err != nil {
		return nil, err
	}
	defer vm.Close()
	result := &StepResult{
		Model: m.Name, Mode: s.Mode, World: group.WorldSize(), Transport: group.Transport(), Params: m.ParamCount(),
		Width: m.Width, Depth: m.Depth, Batch: m.Batch, StartupMS: Milliseconds(time.Since(began)),
	}
	if err := vm.measure(s, group, result); err != nil {
		return nil, err
	}
	result.Loss = vm.model.LastLoss()
	if math.IsNaN(result.Loss) || math.IsInf(result.Loss, 0) {
		return nil, fmt.Errorf("the loss became %v, so the timing means nothing", result.Loss)
	}
	result.PeakRSSMB = peakRSS() >> 20
	return result, group.Barrier(context.Background())
}

// Optimizer returns the one with which a model is timed and planned.
func Optimizer(m *models.Model) (*optim.Optimizer, error) {
	if m.Name == "recsys" {
		return optim.LazyAdam(learningRate)
	}
	return optim.Adam(learningRate)
}

func newStepper(m *models.Model, s StepSettings, group *allreduce.Group) (*stepper, error) {
	vm := &stepper{model: m, random: rand.New(rand.NewPCG(1, uint64(group.Rank()/s.Partners)))}
	if s.Mode == Stock {
		if _, err := gorgonia.Grad(m.Loss, m.Params...); err != nil {
			return nil, fmt.Errorf("the TapeMachine cannot train %s: %w", m.Name, err)
		}
		vm.VM = gorgonia.NewTapeMachine(m.Graph, gorgonia.BindDualValues(m.Params...))
		vm.solver = gorgonia.NewAdamSolver(gorgonia.WithLearnRate(learningRate))
		return vm, nil
	}
	adam, err := Optimizer(m)
	if err != nil {
		return nil, err
	}
	opts := append(m.Options(), ddp.WithOptimizer(adam))
	switch s.Mode {
	case Serial:
		opts = append(opts, ddp.WithoutOverlap())
	case NoSync:
		opts = append(opts, ddp.WithThreads(max(1, runtime.NumCPU()/group.LocalWorldSize())))
		if group, err = joinAlone(); err != nil {
			return nil, err
		}
	}
	opts = append(append(opts, s.Machine...), ddp.WithGroup(group))
	if s.Partners > 1 {
		if m.Columns == nil {
			return nil, fmt.Errorf("%s of depth %d has no pair of layers to divide: use gpt, or mlp of depth 2 or more", m.Name, m.Depth)
		}
		opts = append(opts, ddp.WithTensorParallel(s.Partners, m.Columns, m.Rows))
	}
	machine, err := ddp.NewMachine(m.Graph, m.Params, opts...)
	if err != nil {
		return nil, err
	}
	vm.VM, vm.shapes = machine, []*models.Model{m}
	for _, length := range s.Lengths {
		other, err := m.Resized(m.Batch, []int{length})
		if err == nil {
			err = machine.AddGraph(other.Graph, other.Params, other.Options()...)
		}
		if err != nil {
			return nil, errors.Join(err, machine.Close())
		}
		vm.shapes = append(vm.shapes, other)
	}
	return vm, nil
}

// turn moves on to the next shape, if there are several.
func (vm *stepper) turn() error {
	if len(vm.shapes) < 2 {
		return nil
	}
	vm.model = vm.shapes[(slices.Index(vm.shapes, vm.model)+1)%len(vm.shapes)]
	return vm.VM.(*ddp.Machine).Use(vm.model.Graph)
}

// joinAlone returns a group of this process only, and leaves the environment
// saying so. Ignoring all parameters is not enough: ranks would still share
// BatchNorm's statistics, and agree on whether gradients are finite.
func joinAlone() (*allreduce.Group, error) {
	if err := errors.Join(os.Setenv("RANK", "0"), os.Setenv("WORLD_SIZE", "1")); err != nil {
		return nil, err
	}
	return allreduce.Join(context.Background(), allreduce.WithBackend(allreduce.Auto))
}

func (vm *stepper) measure(s StepSettings, group *allreduce.Group, result *StepResult) error {
	times := make([]time.Duration, s.Warmup+s.Steps)
	machine, ours := vm.VM.(*ddp.Machine)
	if ours {
		machine.Plan() // times the instructions before the first step, as the trainer does
	}
	if err := group.Barrier(context.Background()); err != nil {
		return err
	}
	if err := vm.run(times[:s.Warmup]); err != nil {
		return err
	}
	var plan *ddp.Plan
	if ours {
		plan = machine.Plan() // corrected by the warm-up, but not by the steps that it predicts
	}
	if s.Profile != nil {
		stop, err := s.Profile()
		if err != nil {
			return err
		}
		defer stop()
	}
	var before ddp.Stats
	if ours {
		before = machine.Stats()
	}
	timed, allocs := times[s.Warmup:], allocations()
	if err := vm.run(timed); err != nil {
		return err
	}
	result.AllocsPerStep = float64(allocations()-allocs) / float64(s.Steps)
	result.FirstStepMS, result.MinStepMS = Milliseconds(times[0]), Milliseconds(slices.Min(timed))
	step := median(timed)
	result.StepMS = Milliseconds(step)
	result.SamplesPerSecond = Rate(float64(vm.model.Batch*group.WorldSize()/s.Partners) / step.Seconds())
	if ours {
		after := machine.Stats()
		perStep := func(total time.Duration) float64 { return Milliseconds(total / time.Duration(s.Steps)) }
		result.Breakdown = &Breakdown{
			perStep(after.Compute - before.Compute), perStep(after.Comm - before.Comm), perStep(after.Exposed - before.Exposed),
			Milliseconds(plan.Step), len(plan.Buckets),
		}
	}
	return nil
}

// run takes a step for each element of times. The data is fresh, and made
// outside the timing: learning one batch by heart would bring slow denormals.
func (vm *stepper) run(times []time.Duration) error {
	for i := range times {
		if err := vm.turn(); err != nil {
			return err
		}
		vm.model.Randomize(vm.random)
		began := time.Now()
		if err := vm.RunAll(); err != nil {
			return err
		}
		if vm.solver != nil {
			if err := vm.solver.Step(gorgonia.NodesToValueGrads(vm.model.Params)); err != nil {
				return err
			}
		}
		vm.Reset()
		times[i] = time.Since(began)
	}
	return nil
}

func allocations() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

// median sorts its argument.
func median[T ~int64 | float64](values []T) T {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
