package pointwise

import (
	"math"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

type update[T vec.Float] struct {
	vectorSite
	kernels vec.Kernels[T]
	rule    prim.Rule
	scale   T
}

func newUpdate[T vec.Float](instr *program.Instr, at site, level isa.Level) *update[T] {
	return &update[T]{vectorSite: newVectorSite(instr, at, 4), kernels: vec.For[T](level)}
}

func (k *update[T]) Launch(step *program.Step) {
	k.rule, k.scale = step.Rule, prim.As[T](k.memory(1))[0]
	if !math.IsNaN(float64(k.scale)) {
		k.pool.Run(k.tasks, k)
	}
}

func (k *update[T]) Do(task, _ int) {
	from, to := k.span(task)
	var state [3][]T // the weights, then the moments
	for i := range len(k.args) - 2 {
		state[i] = prim.As[T](k.memory(2 + i))[from:to]
	}
	k.kernels.Update(&k.rule, k.scale, state[0], prim.As[T](k.memory(0))[from:to], state[1], state[2], false)
}
