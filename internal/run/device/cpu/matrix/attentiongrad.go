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
	return k
}

func (k *attentionGrad[T]) Launch(step *program.Step) {
	k.begin(step)
	k.run(k.count, int(k.scratch), k)
	k.reaches = nil
}

// chunkWork is one chunk of one head.
type chunkWork struct {
	headWork
	queries           span
	outGrad           gemm.Matrix
	plainKeys, values gemm.Panels
	// The keys that the whole chunk works on, and each of its groups.
	reach        int
	groupReaches [chunkGroups]int
}

func (k *attentionGrad[T]) Do(head, worker int) {
	w := chunkWork{headWork: k.start(head, worker), outGrad: k.input(len(k.in)-1, head)}
	if head+1 < k.count {
		w.ahead[firstMask] = k.engine.Region(k.input(len(k.in)-1, head+1), k.queries, k.valueDepth)
	}
	gemm.Offsets(k.chunkRows.table(w.scratch), k.pitch)
	w.plainKeys = k.pack(k.plainKeys.of(w.scratch), k.input(1, head), w.seen, k.keyDepth)
	w.values = k.packTransposed(k.packedValues.of(w.scratch), k.input(2, head), k.valueDepth, w.seen)
	for first := 0; first < k.queries; first += k.chunk {
		w.queries = span{first, min(first+k.chunk, k.queries)}
		w.reach = k.reach(&w.headWork, w.queries)
		k.byQuery(&w)
		k.byKey(&w, k.output(2, head), k.weights, w.outGrad, k.packedGrads, k.valueDepth)
		k.byKey(&w, k.output(1, head), k.scoreGrads, k.input(0, head), k.packedQueries, k.keyDepth)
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
		for i := range group.len() {
			weights, grad := k.row(p, i, w.reach), k.row(grads, i, w.reach)
			k.throughSoftmax(w, group.start+i, weights[:reach], grad[:reach])
			k.gate(w.head, group.start+i, grad[:reach])
			clear(weights[reach:])
			clear(grad[reach:])
		}
		k.multiply(&w.headWork, k.output(0, w.head).From(group.start, 0), grads, group.len(), reach, w.plainKeys)
	}
}

// throughSoftmax turns the gradient of a query's weights into that of its
// scores, and leaves the weights as dropout left them.
func (k *attentionGrad[T]) throughSoftmax(w *chunkWork, query int, weights, grad []T) {
	if k.Dropout == 0 {
		k.rowKernels.SoftmaxGrad(grad, weights, T(k.Scale))
		return
	}
	factors := k.dropout(&w.headWork, query, len(weights))
	k.combine(prim.Mul, grad, grad, factors)
	k.rowKernels.SoftmaxGrad(grad, weights, T(k.Scale))
	k.combine(prim.Mul, weights, weights, factors)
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
		result.Add = w.queries.start > 0
		k.engine.Apply(result, left, right.Below(skipped*k.group), gemm.Once, &w.ahead)
	}
	for key := w.reach; w.queries.start == 0 && key < k.keys; key++ {
		clear(k.row(out, key, cols))
	}
}
