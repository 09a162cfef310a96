package pointwise

import (
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// blockNorms's items are the blocks.
type blockNorms[T vec.Float] struct {
	site
	kernels vec.Kernels[T]
	width   int
}

func newBlockNorms[T vec.Float](instr *program.Instr, at site, level isa.Level) *blockNorms[T] {
	at.divide(instr.Out[0].Count(), instr.In[0].Count())
	return &blockNorms[T]{at, vec.For[T](level), instr.In[0].Shape[1]}
}

func (k *blockNorms[T]) Launch(*program.Step) { k.pool.Run(k.tasks, k) }

func (k *blockNorms[T]) Do(task, _ int) {
	from, to := k.share(task)
	k.kernels.BlockNorms(prim.As[T](k.memory(1))[from:to], prim.As[T](k.memory(0))[from*k.width:to*k.width])
}
