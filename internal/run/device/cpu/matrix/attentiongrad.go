package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// chunkGroups bounds the groups of queries whose weights are in the cache together.
const chunkGroups = 12

// gradTasks is how many tasks a few long heads are cut into, at most.
const gradTasks = 16

// attentionGrad takes a head's queries in chunks. It goes through a chunk by
// query, for the weights and the gradients of the scores and of q, and then by
// key, for the gradients of k and v.
type attentionGrad[T vec.Float] struct {
	heads[T]
	chunk int // queries

	plainKeys, packedValues, packedQueries, packedGrads section
	weights, scoreGrads                                 section
	// A table for gemm, of multiples of pitch.
	chunkRows section
	// partials holds the gradients of k and v from all but the first part of each head.
	partials [2]section
}

func newAttentionGrad[T vec.Float](h heads[T]) *attentionGrad[T] {
	e := h.engine
	k := &attentionGrad[T]{heads: h, chunk: min(h.queries, chunkGroups*h.group)}
	k.plainKeys = k.scratch.add(e.PanelBytes(k.keys, k.keyDepth))
	k.packedValues = k.scratch.add(e.PanelBytes(k.valueDepth, k.keys))
	k.packedQueries = k.scratch.add(e.PanelBytes(k.chunk, k.keyDepth))
	k.packedGrads = k.scratch.add(e.PanelBytes(k.chunk, k.valueDepth))
	k.weights = k.scratch.add(k.chunk * k.pitch)
	k.scoreGrads = k.scratch.add(k.chunk * k.pitch)
	k.chunkRows = k.scratch.add(k.chunk * intSize)
	// The parts decide the order of a sum, so they may not depend on the threads.
	k.parts = max(1, min(gradTasks/k.count, prim.CeilDiv(k.queries, k.chunk)/2))
	for i, depth := range k.depths() {
		k.partials[i] = k.shared.add(k.count * (k.parts - 1) * k.keys * depth * k.size)
	}
	return k
}

func (k *attentionGrad[T]) depths() [2]int { return [2]int{k.keyDepth, k.valueDepth} }

// sumOf returns where a part adds up the gradient of k (0) or v (1).
func (k *attentionGrad[T]) sumOf(which, head, part int) gemm.Matrix {
	if part == 0 {
		return k.output(1+which, head)
	}
	all := gemm.Matrix{At: k.partials[which].at(k.memory), Row: k.depths()[which] * k.size, Col: k.size}
	return all.From((head*(k.parts-1)+part-1)*k.keys, 0)
}

func (k *attentionGrad[T]) Launch(step *program.Step) {
	k.begin(step)
	k.run(k.count*k.parts, int(k.scratch), k)
	if k.parts > 1 {
		k.pool.Run(2*k.count, (*partsTotal[T])(k))
	}
	k.memory = nil
}

// partsTotal is the job that adds the other parts' gradients to the first's.
type partsTotal[T vec.Float] attentionGrad[T]

func (t *partsTotal[T]) Do(task, _ int) {
	k, head, which := (*attentionGrad[T])(t), task/2, task%2
	view := func(m gemm.Matrix) vec.View { return vec.View{At: m.At, RowStep: m.Row, ColStep: m.Col} }
	for part := 1; part < k.parts; part++ {
		k.vectors.Move(view(k.sumOf(which, head, 0)), view(k.sumOf(which, head, part)), k.keys, k.depths()[which], true)
	}
}

// chunkWork is one chunk of one head.
type chunkWork struct {
	headWork
	queries           span
	adds              bool // to the sums of an earlier chunk
	outGrad           gemm.Matrix
	plainKeys, values gemm.Panels
	// The keys that the whole chunk works on, and each of its groups.
	reach        int
	groupReaches [chunkGroups]int
}

func (k *attentionGrad[T]) Do(task, worker int) {
	head, part := task/k.parts, task%k.parts
	w := chunkWork{headWork: k.start(head, worker), outGrad: k.input(len(k.in)-1, head)}
	if head+1 < k.count {
		w.ahead[firstMask] = k.engine.Region(k.input(len(k.in)-1, head+1), k.queries, k.valueDepth)
	}
	gemm.Offsets(k.chunkRows.table(w.scratch), k.pitch)
	w.plainKeys = k.pack(k.plainKeys.of(w.scratch), k.input(1, head), w.seen, k.keyDepth)
	w.values = k.packTransposed(k.packedValues.of(w.scratch), k.input(2, head), k.valueDepth, w.seen)
	for first := part * k.chunk; first < k.queries; first += k.parts * k.chunk {
		w.queries, w.adds = span{first, min(first+k.chunk, k.queries)}, first > part*k.chunk
		w.reach = k.reach(&w.headWork, w.queries)
		k.byQuery(&w)
		k.byKey(&w, k.sumOf(1, head, part), k.weights, w.outGrad, k.packedGrads, k.valueDepth)
		k.byKey(&w, k.sumOf(0, head, part), k.scoreGrads, k.input(0, head), k.packedQueries, k.keyDepth)
	}
}

func (k *attentionGrad[T]) byQuery(w *chunkWork) {
	for first := 0; first < w.queries.len(); first += k.group {
		group := span{w.queries.start + first, min(w.queries.start+first+k.group, w.queries.end)}
		p, grads := k.rowsIn(k.weights, w.scratch).From(first, 0), k.rowsIn(k.scoreGrads, w.scratch).From(first, 0)
		reach := k.reach(&w.headWork, group)
		w.groupReaches[first/k.group] = reach

		k.weigh(&w.headWork, p, group, reach)
		k.multiply(&w.headWork, grads, w.outGrad.From(group.start, 0), group.len(), k.valueDepth, w.values.Columns(0, reach))
		k.drawDropout(&w.headWork, group, reach)
		k.drop(&w.headWork, grads, group.len(), reach)
		for i := range group.len() {
			weights, grad := k.row(p, i, w.reach), k.row(grads, i, w.reach)
			k.rowKernels.SoftmaxGrad(grad[:reach], weights[:reach], T(k.Scale))
			clear(weights[reach:])
			clear(grad[reach:])
		}
		k.drop(&w.headWork, p, group.len(), reach)
		k.gate(w.head, grads, group, reach)
		k.multiply(&w.headWork, k.output(0, w.head).From(group.start, 0), grads, group.len(), reach, w.plainKeys)
	}
}

// byKey adds to out the product of the chunk's weights, transposed, and its rows of m.
func (k *attentionGrad[T]) byKey(w *chunkWork, out gemm.Matrix, weights section, m gemm.Matrix, packed section, cols int) {
	right := k.pack(packed.of(w.scratch), m.From(w.queries.start, 0), w.queries.len(), cols)
	skipped := 0 // the groups of queries that reach none of the remaining keys
	for first := 0; first < w.reach; first += k.group {
		for w.groupReaches[skipped] <= first {
			skipped++
		}
		left := gemm.Left{
			At:    unsafe.Add(weights.at(w.scratch), first*k.size),
			Rows:  k.elements.table(w.scratch)[:min(k.group, w.reach-first)],
			Steps: k.chunkRows.table(w.scratch)[skipped*k.group : w.queries.len()],
		}
		result := rowsOf(out, first)
		result.Add = w.adds
		k.engine.Apply(result, left, right.Below(skipped*k.group), gemm.Once, &w.ahead)
	}
	for key := w.reach; !w.adds && key < k.keys; key++ {
		clear(k.row(out, key, cols))
	}
}
