package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// panelBytes is the longest row of a contiguous matrix that reads as fast as a packed one.
const panelBytes = 256

// panelProducts multiplies one matrix by each of a batch of narrow ones, which
// it reads in place. A task is a run of the batch.
type panelProducts struct {
	*matMul
	depth, tasks int
}

func (k *matMul) suitsPanelProducts() bool {
	return len(k.batch) == 1 && k.batch[0] > 1 && k.instr.In[0].Strides[0] == 0 && k.a.Col == k.size && !k.flipped &&
		k.b.Col == k.size && k.b.Row == k.n*k.size && k.b.Row <= panelBytes && k.n%k.engine.Lanes() == 0
}

func (k *panelProducts) tableBytes() int { return (k.m + k.depth) * intSize }

func (k *panelProducts) Launch(step *program.Step) {
	k.begin(step)
	k.run(k.tasks, k.tableBytes(), k)
}

func (k *panelProducts) Do(task, worker int) {
	first, end := share(k.batch[0], 1, task, k.tasks)
	tables := prim.As[int](k.pool.Scratch(worker, k.tableBytes()))
	left := gemm.Left{At: k.a.At, Rows: gemm.Offsets(tables[:k.m], k.a.Row), Steps: gemm.Offsets(tables[k.m:], k.size), Stride: k.size}
	batch := gemm.Batch{Count: end - first, Out: k.instr.Out[0].Strides[0] * k.size, Right: k.instr.In[1].Strides[0] * k.size}
	out, right := k.result, k.b
	out.At, right.At = unsafe.Add(out.At, first*batch.Out), unsafe.Add(right.At, first*batch.Right)
	k.engine.Apply(out, left, k.engine.InPlace(right, k.n), batch, nil)
}
