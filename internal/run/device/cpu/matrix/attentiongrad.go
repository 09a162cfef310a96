package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// chunkGroups bounds the groups of queries whose probabilities are in the cache together.
const chunkGroups = 12

// attentionGrad takes a head's queries in chunks. It goes through a chunk by
// query, for the gradients of the scores and of q, and then by key, for those
// of k and v.
type attentionGrad[T vec.Float] struct {
	heads[T]
	chunk int // queries
	pitch int // bytes between the rows of probabilities and of scoreGrads

	packedKeys, packedValues, packedQueries, packedGrads section
	probabilities, scoreGrads                            section
	// A table for gemm, of multiples of pitch.
	chunkRows section
}

func newAttentionGrad[T vec.Float](h heads[T]) *attentionGrad[T] {
	e := h.engine
	k := &attentionGrad[T]{heads: h, chunk: min(h.queries, chunkGroups*h.group), pitch: oddLines(h.keys * h.size)}
	k.packedKeys = k.scratch.add(e.PanelBytes(k.keys, k.keyDepth))
	k.packedValues = k.scratch.add(e.PanelBytes(k.valueDepth, k.keys))
	k.packedQueries = k.scratch.add(e.PanelBytes(k.chunk, k.keyDepth))
	k.packedGrads = k.scratch.add(e.PanelBytes(k.chunk, k.valueDepth))
	k.probabilities = k.scratch.add(k.chunk * k.pitch)
	k.scoreGrads = k.scratch.add(k.chunk * k.pitch)
	k.chunkRows = k.scratch.add(k.chunk * intSize)
	return k
}

func (k *attentionGrad[T]) Launch(*program.Step) {
	k.locate()
	k.run(k.count, int(k.scratch), k)
}

// chunkWork is one chunk of one head.
type chunkWork struct {
	scratch      []byte
	head         int
	queries      span
	keys, values gemm.Panels
	ahead        gemm.Queue
	supports     [chunkGroups]span
}

func (k *attentionGrad[T]) Do(head, worker int) {
	w := chunkWork{scratch: k.pool.Scratch(worker, int(k.scratch)), head: head, ahead: k.inputsOf(head+1, len(k.in))}
	gemm.Offsets(k.elements.table(w.scratch), k.size)
	gemm.Offsets(k.chunkRows.table(w.scratch), k.pitch)
	w.keys = k.pack(k.packedKeys.of(w.scratch), k.input(1, head), k.keys, k.keyDepth)
	w.values = k.pack(k.packedValues.of(w.scratch), k.input(2, head).Transposed(), k.valueDepth, k.keys)
	for first := 0; first < k.queries; first += k.chunk {
		w.queries = span{first, min(first+k.chunk, k.queries)}
		k.byQuery(&w)
		k.byKey(&w, k.output(2, head), k.probabilities, k.input(4, head), k.packedGrads, k.valueDepth)
		k.byKey(&w, k.output(1, head), k.scoreGrads, k.input(0, head), k.packedQueries, k.keyDepth)
	}
}

func (k *attentionGrad[T]) byQuery(w *chunkWork) {
	e, all := k.engine, span{0, k.keys}
	source, outGrad := k.input(3, w.head).From(w.queries.start, 0), k.input(4, w.head).From(w.queries.start, 0)
	queryGrad := k.output(0, w.head).From(w.queries.start, 0)
	p := gemm.Matrix{At: k.probabilities.at(w.scratch), Row: k.pitch, Col: k.size}
	scoreGrad := gemm.Matrix{At: k.scoreGrads.at(w.scratch), Row: k.pitch, Col: k.size}
	for first := 0; first < w.queries.len(); first += k.group {
		group := span{first, min(first+k.group, w.queries.len())}
		for query := first; query < group.end; query++ {
			copy(k.row(p, query, all), k.row(source, query, all))
			clear(k.row(scoreGrad, query, all))
		}
		used := k.support(p, group, k.keys)
		w.supports[first/k.group] = used

		// Whole vectors cost no more than parts, and panels can only be entered at their start.
		wide := span{used.start - used.start%w.values.Width(), min(prim.RoundUp(used.end, e.Lanes()), k.keys)}
		left := k.left(w.scratch, outGrad, group, span{0, k.valueDepth})
		e.Apply(e.From(rowsOf(scoreGrad, first), 0, wide.start), left, w.values.Columns(wide.start, wide.len()), gemm.Once, &w.ahead)
		for query := first; query < group.end; query++ {
			k.rowKernels.SoftmaxGrad(k.row(scoreGrad, query, wide), k.row(p, query, wide), T(k.instr.Scale))
		}
		e.Apply(rowsOf(queryGrad, first), k.left(w.scratch, scoreGrad, group, used), w.keys.Below(used.start), gemm.Once, &w.ahead)
	}
}

// byKey adds to out the product of the chunk's weights, transposed, and its rows of m.
func (k *attentionGrad[T]) byKey(w *chunkWork, out gemm.Matrix, weights section, m gemm.Matrix, packed section, cols int) {
	e := k.engine
	right := k.pack(packed.of(w.scratch), m.From(w.queries.start, 0), w.queries.len(), cols)
	for first := 0; first < k.keys; first += k.group {
		group := span{first, min(first+k.group, k.keys)}
		queries := w.queriesUsing(group, k.group)
		left := gemm.Left{
			At:    unsafe.Add(weights.at(w.scratch), first*k.size),
			Rows:  k.elements.table(w.scratch)[:group.len()],
			Steps: k.chunkRows.table(w.scratch)[queries.start:queries.end],
		}
		result := rowsOf(out, first)
		result.Add = w.queries.start > 0
		e.Apply(result, left, right.Below(queries.start), gemm.Once, &w.ahead)
	}
}

// queriesUsing returns the chunk's queries outside which none attends to the
// keys. It holds at least one query.
func (w *chunkWork) queriesUsing(keys span, groupRows int) span {
	ignores := func(group int) bool {
		return w.supports[group].end <= keys.start || w.supports[group].start >= keys.end
	}
	first, end := 0, prim.CeilDiv(w.queries.len(), groupRows)
	for first < end && ignores(first) {
		first++
	}
	if first == end {
		return span{0, 1}
	}
	for ignores(end - 1) {
		end--
	}
	return span{first * groupRows, min(end*groupRows, w.queries.len())}
}
