package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// matMul gives each task a run of a batch's products, or a rectangle of them.
type matMul struct {
	base
	instr   *program.Instr
	plan    gemm.Plan
	m, n    int
	a, b    gemm.Matrix
	result  gemm.Output
	flipped bool // a and b are the transposes of the second and first inputs
	batch   []int
	// sparse, if not nil, may compute the columns before firstCol.
	sparse   *sparseProduct
	firstCol int
	// packed, if not nil, computes the product when sparse does not.
	packed *packedProduct
	// The grid has a cell for each thread. A task is a slice of a cell's columns,
	// so that a thread which ends early can help another.
	batchParts, rowParts, colParts, slices int
	// held says which rows of a each worker has copied or listed.
	held lastRows
}

func newMatMul(b base, instr *program.Instr) device.Kernel {
	out := instr.Out[0]
	rank := len(out.Shape)
	k := &matMul{
		base: b, instr: instr, batch: out.Shape[:rank-2], m: out.Shape[rank-2], n: out.Shape[rank-1],
		a: b.matrix(instr.In[0]), b: b.matrix(instr.In[1]),
		result: gemm.Output{Row: out.Strides[rank-2] * b.size, ReLU: instr.ReLU}, held: make(lastRows, b.pool.Threads()),
	}
	// Vectors run along the result's rows, so a single column is better made as a row.
	if k.n == 1 && k.result.Row == b.size && len(instr.In) == 2 {
		k.flipped, k.m, k.n, k.a, k.b = true, 1, k.m, k.b.Transposed(), k.a.Transposed()
	}
	depth := instr.In[0].Shape[rank-1]
	packs := b.weights != nil && prim.Count(k.batch) == 1 && k.a.Col == b.size && !k.flipped
	switch {
	case k.suitsDotProducts(depth) && (k.m == 1 || !packs):
		return &dotProducts{matMul: k, depth: depth, tasks: b.tasksFor(k.n * depth * k.engine.Lanes())}
	case k.suitsPanelProducts():
		return &panelProducts{matMul: k, depth: depth, tasks: min(b.tasksFor(out.Count()*depth/sliceTasks), k.batch[0])}
	case packs:
		k.packed = newPackedProduct(k, depth)
	}
	k.plan = b.engine.Plan(k.m, k.n, depth, k.a, k.b)
	if sparse := b.engine.Sparse(k.m, k.n, depth); sparse != nil && prim.Count(k.batch) == 1 {
		k.sparse = &sparseProduct{matMul: k, sparse: sparse}
	}
	k.divide(b.threadsFor(out.Count() * depth))
	k.slice(b.tasksFor(out.Count() * depth / sliceTasks))
	return k
}

// matrix returns the strides of an operand's last two dimensions, one of which is an element.
func (b *base) matrix(view program.Operand) gemm.Matrix {
	last := len(view.Shape) - 1
	m := gemm.Matrix{Row: view.Strides[last-1] * b.size, Col: view.Strides[last] * b.size}
	if view.Shape[last-1] == 1 {
		m.Row = b.size
	}
	if view.Shape[last] == 1 {
		m.Col = b.size
	}
	return m
}

// divide picks the grid whose largest task costs least. Besides its arithmetic,
// a task pays to read its rows of a and to pack its columns of b.
func (k *matMul) divide(threads int) {
	const readCost, packCost = 8, 16 // in multiply-adds for each element
	products, best := prim.Count(k.batch), 0
	for batchParts := min(products, threads); batchParts >= 1; batchParts-- {
		for rowParts := 1; rowParts <= min(threads/batchParts, prim.CeilDiv(k.m, 2)); rowParts++ {
			colParts := min(threads/batchParts/rowParts, prim.CeilDiv(k.n, k.engine.Lanes()))
			rows, cols := prim.CeilDiv(k.m, rowParts), prim.RoundUp(prim.CeilDiv(k.n, colParts), k.engine.Lanes())
			cost := prim.CeilDiv(products, batchParts) * (rows*cols + readCost*rows + packCost*cols)
			if best == 0 || cost < best {
				best, k.batchParts, k.rowParts, k.colParts = cost, batchParts, rowParts, colParts
			}
		}
	}
}

// sliceTasks is how many times the least work of a task a slice must have, since it sets up tables anew.
const sliceTasks = 8

// slice cuts the cells finer, where that repeats no packing.
func (k *matMul) slice(tasks int) {
	k.slices = 1
	if products := prim.Count(k.batch); k.rowParts*k.colParts == 1 {
		k.batchParts = min(products, max(k.batchParts, tasks))
	} else if width := k.plan.SliceWidth(prim.RoundUp(prim.CeilDiv(k.m, k.rowParts), 2)); products == 1 && width > 0 {
		k.slices = max(1, min(tasks/(k.rowParts*k.colParts), k.n/k.colParts/width))
	}
}

// begin points a, b and result at the first product of an unflipped batch.
func (k *matMul) begin(step *program.Step) {
	k.locate()
	k.a.At, k.b.At, k.result.At = k.in[0].at, k.in[1].at, k.out[0].at
	k.result.Add, k.result.Bias = step.Adds(k.instr.Out[0].Mode), k.bias()
}

func (k *matMul) Launch(step *program.Step) {
	k.begin(step)
	if k.sparse != nil {
		k.firstCol = k.sparse.multiply()
	}
	switch {
	case k.firstCol == 0 && k.packed != nil:
		k.packed.multiply()
	case k.firstCol < k.n:
		k.held.forget()
		k.run(k.batchParts*k.rowParts*k.colParts*k.slices, k.plan.ScratchBytes(), k)
	}
}

func (k *matMul) Do(task, worker int) {
	cell, slice := task/k.slices, task%k.slices
	row, rowEnd := share(k.m, 2, cell/k.colParts%k.rowParts, k.rowParts)
	first, end := share(prim.Count(k.batch), 1, cell/k.colParts/k.rowParts, k.batchParts)
	left, right := share(k.n-k.firstCol, k.engine.Lanes(), cell%k.colParts, k.colParts)
	from, to := share(right-left, k.plan.PanelWidth(), slice, k.slices)
	if from == to {
		return
	}
	col, scratch := k.firstCol+left+from, k.pool.Scratch(worker, k.plan.ScratchBytes())
	part := gemm.Part{Rows: rowEnd - row, Cols: to - from, Following: min(to-from, right-left-to)}
	part.Resumes = k.slices > 1 && k.held.repeats(worker, row)
	a, b, out := k.a, k.b, k.result
	for product := first; product < end; product++ {
		a.At = k.batched(k.in[0].at, k.instr.In[0], product)
		b.At = k.batched(k.in[1].at, k.instr.In[1], product)
		out.At = k.batched(k.out[0].at, k.instr.Out[0], product)
		if k.flipped {
			a.At, b.At = b.At, a.At
		}
		k.plan.Multiply(k.engine.From(out, row, col), a.From(row, 0), b.From(0, col), part, scratch)
	}
}

// lastRows holds one more than the row at which each worker's latest task began.
type lastRows []int

func (l lastRows) forget() { clear(l) }

// repeats notes a worker's new task, and reports whether its last began at the same row.
func (l lastRows) repeats(worker, row int) bool {
	same := l[worker] == row+1
	l[worker] = row + 1
	return same
}

// batched returns one of an operand's matrices, counted in row-major order.
func (b *base) batched(at unsafe.Pointer, view program.Operand, index int) unsafe.Pointer {
	for axis := len(view.Shape) - 3; index > 0; axis-- {
		at = unsafe.Add(at, index%view.Shape[axis]*view.Strides[axis]*b.size)
		index /= view.Shape[axis]
	}
	return at
}
