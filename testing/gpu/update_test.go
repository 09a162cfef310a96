//go:build gpu

package gpu

import (
	"math"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

func TestUpdate(t *testing.T) {
	adam := prim.Rule{Method: prim.Adam, LearningRate: 0.1, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-3, WeightDecay: 0.2, Step: 3}
	adamW := adam
	adamW.Decoupled = true
	rules := []prim.Rule{{LearningRate: 0.1}, {LearningRate: 0.1, Momentum: 0.9, WeightDecay: 0.2}, {LearningRate: 0.1, Momentum: 0.9, Nesterov: true}, adam, adamW}
	inBothTypes(t, func(b *bench) {
		for _, rule := range rules {
			for _, scale := range []float64{0.5, math.NaN()} {
				instr := &program.Instr{Op: program.Update, In: operands(b.dense(1000), b.fill(b.dense(), func(int) float64 { return scale }))}
				for range 1 + rule.Moments() {
					instr.Out = append(instr.Out, b.fill(b.dense(1000), func(int) float64 { return b.Float64() }))
				}
				b.check(instr, &program.Step{Rule: rule}, 1)
			}
		}
	})
}
