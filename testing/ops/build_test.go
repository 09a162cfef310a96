package ops

import (
	"fmt"
	"testing"

	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// The first size is the conformance LSTM. Gorgonia itself takes far longer to
// build these graphs than NewMachine does to compile them.
func BenchmarkNewMachine(b *testing.B) {
	for _, steps := range []int{200, 2000} {
		b.Run(fmt.Sprint("lstm", steps), func(b *testing.B) {
			m := zoo.LSTM(zoo.Config{Dtype: tensor.Float32, Seed: 1, Batch: 3, In: 8, Width: 94, Out: 7, Seq: steps})
			grad(b, m.Loss, m.Params...)
			for b.Loop() {
				vm, err := ddp.NewMachine(m.Graph, m.Params, quiet)
				noError(b, err)
				noError(b, vm.Close())
			}
			b.ReportMetric(float64(len(m.Graph.AllNodes())), "nodes")
		})
	}
}
