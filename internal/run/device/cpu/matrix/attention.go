package matrix

import (
	"math"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// A score need not be computed if its mask is at most hiddenMask, another in
// its row has a mask of at least shownMask, and no score is larger in size than
// scoreLimit. It then ends up 1000 or more below the other, and the exponential
// of that is exactly zero in both types.
const (
	hiddenMask = -10000
	shownMask  = -1000
	scoreLimit = 4000
)

// attention is the forward kernel.
type attention[T vec.Float] struct {
	heads[T]
	packedKeys, packedValues, norms section
	// masks counts the different masks along the batch and along the heads.
	masks [2]int
	// reaches holds, during a launch, the keys that each query of each mask needs.
	reaches []int
}

func newAttentionForward[T vec.Float](h heads[T]) *attention[T] {
	k := &attention[T]{heads: h}
	k.packedKeys = k.scratch.add(h.engine.PanelBytes(k.keyDepth, k.keys))
	k.packedValues = k.scratch.add(h.engine.PanelBytes(k.keys, k.valueDepth))
	k.norms = k.scratch.add(max(k.queries, k.keys) * k.size)
	if len(k.in) > 3 {
		for axis := range k.masks {
			if k.masks[axis] = 1; k.instr.In[3].Strides[axis] != 0 {
				k.masks[axis] = k.instr.In[3].Shape[axis]
			}
		}
	}
	return k
}

func (k *attention[T]) Launch(*program.Step) {
	k.locate()
	if masks := k.masks[0] * k.masks[1]; masks > 0 {
		k.reaches = prim.As[int](k.pool.Shared(masks * k.queries * intSize))
		k.pool.Run(masks, (*maskSearch[T])(k))
	}
	k.run(k.count, int(k.scratch), k)
	k.reaches = nil
}

// maskSearch is the job that finds the hidden keys at the end of each row of a mask.
type maskSearch[T vec.Float] attention[T]

func (k *maskSearch[T]) Do(task, _ int) {
	mask := k.input(3, task/k.masks[1]*k.instr.In[3].Shape[1]+task%k.masks[1])
	for query := range k.queries {
		row, reach := k.row(mask, query, span{0, k.keys}), k.keys
		for reach > 1 && row[reach-1] <= hiddenMask {
			reach--
		}
		k.reaches[task*k.queries+query] = k.keys
		if row[reach-1] >= shownMask {
			k.reaches[task*k.queries+query] = reach
		}
	}
}

// reachesOf returns the keys that each of a head's queries needs, or nil if all need all.
func (k *attention[T]) reachesOf(head int, scratch []byte) []int {
	if k.reaches == nil {
		return nil
	}
	perBatch := k.instr.In[3].Shape[1]
	mask := head/perBatch%k.masks[0]*k.masks[1] + head%perBatch%k.masks[1]
	reaches := k.reaches[mask*k.queries:][:k.queries]
	if slices.Min(reaches) < k.keys &&
		math.Abs(k.instr.Scale)*k.longest(scratch, k.input(0, head), k.queries)*k.longest(scratch, k.input(1, head), k.keys) < scoreLimit {
		return reaches
	}
	return nil
}

// longest returns the greatest length of a query or key, which is NaN if any is.
func (k *attention[T]) longest(scratch []byte, m gemm.Matrix, rows int) float64 {
	squares := unsafe.Slice((*T)(k.norms.at(scratch)), rows)
	clear(squares)
	sums, vectors := vec.Tile{At: k.norms.at(scratch), Step: k.size}, vec.Tile{At: m.At, Step: m.Row}
	k.vectors.Kernel(vec.RowDot, 0)(sums, vectors, vectors, sums, rows, k.keyDepth)
	return math.Sqrt(float64(slices.Max(squares)))
}

func (k *attention[T]) Do(head, worker int) {
	e, scratch := k.engine, k.pool.Scratch(worker, int(k.scratch))
	gemm.Offsets(k.elements.table(scratch), k.size)
	q, out, p := k.input(0, head), k.output(0, head), k.output(1, head)
	keys := k.pack(k.packedKeys.of(scratch), k.input(1, head).Transposed(), k.keyDepth, k.keys)
	values := k.pack(k.packedValues.of(scratch), k.input(2, head), k.keys, k.valueDepth)
	var mask gemm.Matrix
	if len(k.in) > 3 {
		mask = k.input(3, head)
	}
	reaches, ahead := k.reachesOf(head, scratch), k.inputsOf(head+1, 3)
	for first := 0; first < k.queries; first += k.group {
		group, reach := span{first, min(first+k.group, k.queries)}, k.keys
		if reaches != nil {
			reach = min(prim.RoundUp(slices.Max(reaches[first:group.end]), e.Lanes()), k.keys)
		}
		e.Apply(rowsOf(p, first), k.left(scratch, q, group, span{0, k.keyDepth}), keys.Columns(0, reach), gemm.Once, &ahead)
		for query := first; query < group.end; query++ {
			k.softmax(k.row(p, query, span{0, k.keys}), mask, query, reach)
		}
		used := k.support(p, group, reach)
		nextRows := gemm.Queue{gemm.Run(p.From(group.end-1, k.keys-1).At, k.group*p.Row)}
		e.Apply(rowsOf(out, first), k.left(scratch, p, group, used), values.Below(used.start), gemm.Once, &nextRows)
	}
}

// softmax turns a row, which holds scores up to reach, into probabilities.
func (k *attention[T]) softmax(row []T, mask gemm.Matrix, query, reach int) {
	var offsets []T
	if mask.At != nil {
		offsets = k.row(mask, query, span{0, reach})
	}
	k.rowKernels.Softmax(row[:reach], offsets, T(k.instr.Scale))
	clear(row[reach:])
	if math.IsNaN(float64(row[0])) {
		for key := range row {
			row[key] = row[0]
		}
	}
}
