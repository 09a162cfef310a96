package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

const (
	// fewRows is the most rows for which dot products beat transposing the right operand.
	fewRows = 3
	// dotVectors is the shortest dot product that repays the sum across its lanes.
	dotVectors = 4
	// dotBytes is how much of the right operand all rows use while it is in L1.
	dotBytes = 16 << 10
)

// dotProducts multiplies a few rows by a matrix whose columns are contiguous,
// as x×Wᵀ in generation. Reading the matrix is all its cost, so it reads it in
// place and in order, and a task is a run of columns.
type dotProducts struct {
	*matMul
	depth, tasks int
}

func (k *matMul) suitsDotProducts(depth int) bool {
	return k.m <= fewRows && prim.Count(k.batch) == 1 && k.a.Col == k.size && k.b.Row == k.size && k.b.Col != k.size &&
		depth >= dotVectors*k.engine.Lanes() && !k.flipped && !k.instr.Reproducible
}

func (k *dotProducts) Launch(step *program.Step) {
	k.begin(step)
	k.pool.Run(k.tasks, k)
}

func (k *dotProducts) Do(task, _ int) {
	first, end := share(k.n, cacheLine/k.size, task, k.tasks)
	dot, block := k.vectors.Kernel(vec.RowDot, 0), max(dotBytes/(k.depth*k.size), 1)
	for col := first; col < end; col += block {
		cols := min(block, end-col)
		for row := range k.m {
			out := k.engine.From(k.result, row, col)
			sums := vec.Tile{At: out.At, Step: k.size}
			initial := sums
			switch {
			case out.Bias != nil:
				initial.At = out.Bias
			case !out.Add:
				initial = vec.Tile{At: unsafe.Pointer(&zero)}
			}
			dot(sums, vec.Tile{At: k.b.From(0, col).At, Step: k.b.Col}, vec.Tile{At: k.a.From(row, 0).At}, initial, cols, k.depth)
			if out.ReLU {
				k.vectors.Kernel(vec.Op(prim.ReLU), 0)(sums, sums, sums, sums, 1, cols)
			}
		}
	}
}

// zero is 0 in either float type.
var zero float64
