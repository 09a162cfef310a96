package pointwise

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	rules "github.com/lockstep/lockstep/internal/kernels/update"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

type update[T vec.Float] struct {
	vectorSite
	kernels vec.Kernels[T]
	group   int
	inputs  int
	table   program.RowSpan
	listed  int // the length of the list of rows

	// Set for each launch.
	rule     prim.Rule
	scale    T
	vectors  rules.Vectors[T]
	rows     []int64
	rowTasks int
}

func newUpdate[T vec.Float](instr *program.Instr, at site, level isa.Level) *update[T] {
	k := &update[T]{
		vectorSite: newVectorSite(instr, at, 4), kernels: vec.For[T](level),
		group: instr.Group, inputs: len(instr.In), table: instr.Rows,
	}
	if k.byRows() {
		k.listed = instr.In[2].Count()
	}
	k.pool.Reserve(rules.ScratchBytes)
	return k
}

func (k *update[T]) byRows() bool { return k.inputs > 2 }

func (k *update[T]) Launch(step *program.Step) {
	k.rule, k.scale = *step.RuleOf(k.group), prim.As[T](k.memory(1))[0]
	if math.IsNaN(float64(k.scale)) {
		return
	}
	var state [3][]T // the weights, then the moments
	for i := range len(k.args) - k.inputs {
		state[i] = prim.As[T](k.memory(k.inputs + i))
	}
	k.vectors = rules.Vectors[T]{Weights: state[0], Gradient: prim.As[T](k.memory(0)), First: state[1], Second: state[2]}
	if !k.byRows() {
		k.pool.Run(k.tasks, k)
		return
	}
	k.rule, k.rows = k.rule.ForRows(), prim.As[int64](k.memory(2))[:k.listed]
	if end := slices.IndexFunc(k.rows, func(row int64) bool { return row < 0 }); end >= 0 {
		k.rows = k.rows[:end]
	}
	// A row is a cache miss in each of the vectors, so a few are worth a task.
	const rowsPerTask = 64
	k.rowTasks = k.pool.Tasks(prim.CeilDiv(len(k.rows), rowsPerTask))
	k.pool.Run(k.rowTasks, k)
}

func (k *update[T]) Do(task, worker int) {
	scratch := prim.As[T](k.pool.Scratch(worker, rules.ScratchBytes))
	if !k.byRows() {
		from, to := k.span(task)
		rules.Apply(k.kernels, &k.rule, k.scale, k.vectors.Part(from, from, to-from), scratch)
		return
	}
	for i := len(k.rows) * task / k.rowTasks; i < len(k.rows)*(task+1)/k.rowTasks; i++ {
		// A shard or a bucket's piece may begin and end inside a row.
		start := int(k.rows[i])*k.table.Width - k.table.First
		from, to := max(start, 0), min(start+k.table.Width, k.length)
		gradientFrom := from
		if k.table.Packed {
			gradientFrom = i * k.table.Width
		}
		if from < to {
			rules.Apply(k.kernels, &k.rule, k.scale, k.vectors.Part(from, gradientFrom, to-from), scratch)
		}
	}
}
