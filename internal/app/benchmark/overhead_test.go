package benchmark

import (
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/app/models"
)

// BenchmarkOverhead shows what communication adds to a step on a host whose
// cores drift in speed. Each step is compared with one that the same processes
// have just taken without communication. Run it on all ranks, with -benchtime Nx.
func BenchmarkOverhead(b *testing.B) {
	group, err := allreduce.Default()
	if err != nil {
		b.Fatal(err)
	}
	for _, name := range models.Names() {
		b.Run(name, func(b *testing.B) {
			alone, together := warmStepper(b, name, NoSync, group), warmStepper(b, name, DDP, group)
			var steps, overOwn, overSlowest []float64
			for b.Loop() {
				compute, step := timeStep(b, alone, group), slices.Max(timeStep(b, together, group))
				steps = append(steps, 1e3*step)
				overOwn, overSlowest = append(overOwn, step/compute[0]), append(overSlowest, step/slices.Max(compute))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(steps), "ms/step")
			b.ReportMetric(median(overOwn), "step/rank-0-alone")
			b.ReportMetric(median(overSlowest), "step/slowest-alone")
		})
	}
}

func warmStepper(b *testing.B, model, mode string, group *allreduce.Group) *stepper {
	m, err := models.New(models.Config{Name: model})
	if err != nil {
		b.Fatal(err)
	}
	vm, err := newStepper(m, StepSettings{Mode: mode, Partners: 1, Machine: []ddp.Option{ddp.WithThreads(1)}}, group)
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = vm.Close() })
	if err := vm.run(make([]time.Duration, 3)); err != nil {
		b.Fatal(err)
	}
	return vm
}

// timeStep returns every rank's seconds for one step. Gathering them starts the next step level.
func timeStep(b *testing.B, vm *stepper, group *allreduce.Group) []float64 {
	own, all := make([]time.Duration, 1), make([]float64, group.WorldSize())
	if err := vm.run(own); err != nil {
		b.Fatal(err)
	}
	if err := allreduce.AllGather(b.Context(), group, all, []float64{own[0].Seconds()}); err != nil {
		b.Fatal(err)
	}
	return all
}
