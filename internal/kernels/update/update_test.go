package update

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
)

func TestFollowsTheRuleWithTheSameBitsAtEveryLevel(t *testing.T) {
	t.Run("float32", func(t *testing.T) { testRules[float32](t, 1e-5) })
	t.Run("float64", func(t *testing.T) { testRules[float64](t, 1e-13) })
}

func testRules[T vec.Float](t *testing.T, tolerance float64) {
	random := rand.New(rand.NewPCG(1, 2))
	maybe := func(x float64) float64 { return x * float64(random.IntN(2)) }
	for trial := range 60 {
		rule := prim.Rule{
			Method: prim.Method(trial % 4), LearningRate: 0.1, Momentum: maybe(0.9), Beta1: 0.8, Beta2: 0.9, Epsilon: 0.01,
			L2: maybe(0.05), Clip: maybe(0.4), Step: 3,
		}
		if rule.Method != prim.RMSProp {
			rule.L1, rule.Batch = maybe(0.02), maybe(3)
		}
		if rule.Method == prim.Adam {
			rule.Decoupled, rule.WeightDecay = true, maybe(0.1)
		}
		n := 1 + random.IntN(3*tile)
		draw := func(from float64) []T {
			values := make([]T, n)
			for i := range values {
				values[i] = T(from + random.Float64())
			}
			return values
		}
		before := Vectors[T]{draw(-0.5), draw(-0.5), draw(0), draw(0)}
		before.Weights[0] = 0
		var first []T
		for _, level := range isa.Available() {
			v := Vectors[T]{slices.Clone(before.Weights), slices.Clone(before.Gradient), slices.Clone(before.First), slices.Clone(before.Second)}
			Apply(vec.For[T](level), &rule, 2, v, prim.As[T](make([]byte, ScratchBytes)))
			for i := range n {
				w, m, s := rule.Apply(float64(before.Weights[i]), 2*float64(before.Gradient[i]), float64(before.First[i]), float64(before.Second[i]))
				if math.Abs(w-float64(v.Weights[i]))+math.Abs(m-float64(v.First[i]))+math.Abs(s-float64(v.Second[i])) > tolerance {
					t.Fatalf("%+v at %v: element %d is %v, %v, %v; want %v, %v, %v", rule, level, i, v.Weights[i], v.First[i], v.Second[i], w, m, s)
				}
			}
			if first == nil {
				first = v.Weights
			}
			if !slices.Equal(v.Weights, first) || !slices.Equal(v.Gradient, before.Gradient) {
				t.Fatalf("%+v at %v gives other bits, or changes the gradient", rule, level)
			}
		}
	}
}
