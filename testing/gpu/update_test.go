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
	regularised := adam
	regularised.L1, regularised.L2, regularised.Batch, regularised.Clip = 0.01, 0.1, 2, 0.3
	rules = append(rules, regularised,
		prim.Rule{Method: prim.Velocity, LearningRate: 0.1, Momentum: 0.9, L2: 0.1, Batch: 4},
		prim.Rule{Method: prim.RMSProp, LearningRate: 0.1, Beta2: 0.9, Epsilon: 1e-3, L2: 0.01, Clip: 0.3})
	inBothTypes(t, func(b *bench) {
		for _, rule := range rules {
			for _, scale := range []float64{0.5, math.NaN()} {
				instr := &program.Instr{Op: program.Update, Group: 1, In: operands(b.dense(1000), b.fill(b.dense(), func(int) float64 { return scale }))}
				for range 1 + rule.Moments() {
					instr.Out = append(instr.Out, b.fill(b.dense(1000), func(int) float64 { return b.Float64() }))
				}
				b.check(instr, &program.Step{Groups: []prim.Rule{rule}}, 1)
			}
		}
	})
}

// The vectors begin and end inside a row, and the list goes on past its end.
func TestUpdateByRows(t *testing.T) {
	rule := prim.Rule{Method: prim.Adam, LearningRate: 0.1, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-3, Step: 3}
	inBothTypes(t, func(b *bench) {
		rows := make([]int64, 700)
		for i, row := range b.Perm(len(rows)) {
			rows[i] = int64(row)
		}
		rows[400] = -1
		instr := &program.Instr{
			Op: program.Update, Rows: program.RowSpan{First: 100, Width: 7},
			In: operands(b.dense(4000), b.fill(b.dense(), func(int) float64 { return 0.5 }), vectorOf(b, prim.Int64, rows)),
		}
		for range 3 {
			instr.Out = append(instr.Out, b.fill(b.dense(4000), func(int) float64 { return b.Float64() }))
		}
		b.check(instr, &program.Step{Rule: rule}, 1)
	})
}
