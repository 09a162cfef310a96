package matrix

import (
	"math"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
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

// visible returns the number of keys that are not in a query's future.
func (h *heads[T]) visible(query int) int {
	if !h.Causal {
		return h.keys
	}
	return min(max(query+h.offset+1, 0), h.keys)
}

// mask returns the first columns of some queries' rows in the sum of the masks.
func (h *heads[T]) mask(scratch []byte, head int, queries span, cols int) gemm.Matrix {
	first := 0
	if h.Gated {
		first = 1
	}
	sum := h.input(firstMask+first, head).From(queries.start, 0)
	for i := first + 1; i < h.Masks; i++ {
		next := h.rowsIn(h.spare, scratch)
		h.combine(prim.Add, next, sum, h.input(firstMask+i, head).From(queries.start, 0), queries.len(), cols)
		sum = next
	}
	return sum
}

// gate multiplies some queries' scores, or their gradients, by their rows of the gate.
func (h *heads[T]) gate(head int, scores gemm.Matrix, queries span, cols int) {
	if h.Gated {
		h.combine(prim.Mul, scores, scores, h.input(firstMask, head).From(queries.start, 0), queries.len(), cols)
	}
}

// amplifies reports whether the gate could lift one of a query's scores over scoreLimit.
func (h *heads[T]) amplifies(head, query, length int) bool {
	return h.Gated && slices.ContainsFunc(h.row(h.input(firstMask, head), query, length), func(x T) bool { return x*x > 1 || math.IsNaN(float64(x)) })
}

// maskSearch is the job that finds each query's reach under each distinct mask:
// the number of keys before the hidden ones at the end of its row. A query that
// sees no key has a reach of 0.
type maskSearch[T vec.Float] heads[T]

func (s *maskSearch[T]) Do(task, worker int) {
	h := (*heads[T])(s)
	head, scratch := task/h.distinct[1]*h.perBatch+task%h.distinct[1], h.pool.Scratch(worker, int(h.scratch))
	reaches := h.reachTable.table(h.memory)[task*h.queries:][:h.queries]
	masks, summed, last := gemm.Matrix{}, span{}, 0 // masks has the rows of the queries in summed
	for query := range reaches {
		switch visible := h.visible(query); {
		case visible == 0:
			reaches[query] = 0
		case query > 0 && h.distinct[2] == 1 && visible == h.visible(query-1):
			reaches[query] = last
		default:
			if query >= summed.end {
				summed = span{query, min(query+h.group, h.queries)}
				masks = h.mask(scratch, head, summed, h.visible(summed.end-1))
			}
			reaches[query] = h.reachOf(scratch, h.row(masks, query-summed.start, visible), last+1)
			if reaches[query] > 0 && h.amplifies(head, query, visible) {
				reaches[query] = visible
			}
		}
		last = reaches[query]
	}
}

// reachOf first tries, with vectors, whether all keys from a guess on are hidden.
// Under the usual masks a query reaches at most one further than the one before.
func (h *heads[T]) reachOf(scratch []byte, mask []T, guess int) int {
	reach := len(mask)
	if guess < reach {
		top := prim.As[T](h.constants.of(scratch))
		top[0] = hiddenMask
		h.vectors.Kernel(vec.RowMax, 0)(tileAt(&top[0]), tileAt(&mask[guess]), vec.Tile{}, tileAt(&top[0]), 1, reach-guess)
		if top[0] <= hiddenMask {
			reach = guess
		}
	}
	for reach > 0 && mask[reach-1] <= hiddenMask {
		reach--
	}
	switch {
	case reach > 0 && mask[reach-1] >= shownMask:
		return reach
	case reach == 0 && math.IsInf(float64(slices.Max(mask)), -1):
		return 0
	}
	return len(mask)
}

func (h *heads[T]) readReaches(w *headWork) {
	mask := w.head/h.perBatch%h.distinct[0]*h.distinct[1] + w.head%h.perBatch%h.distinct[1]
	w.reaches = h.reachTable.table(h.memory)[mask*h.queries:][:h.queries]
	if slices.Min(w.reaches) == w.seen {
		return
	}
	query, key := h.longest(w.scratch, h.input(0, w.head), h.queries), h.longest(w.scratch, h.input(1, w.head), w.seen)
	w.bounded = math.Abs(h.Scale)*query*key < scoreLimit
	if w.bounded {
		w.seen = max(slices.Max(w.reaches), 1)
	}
}

// longest returns the greatest length of a query or key, which is NaN if any is.
func (h *heads[T]) longest(scratch []byte, m gemm.Matrix, rows int) float64 {
	squares := prim.As[T](h.spare.of(scratch))[:rows]
	h.dots(squares, m, tileOf(m))
	return math.Sqrt(float64(slices.Max(squares)))
}

// dots multiplies each row of m, a query or a key, by the same row of others.
func (h *heads[T]) dots(out []T, m gemm.Matrix, others vec.Tile) {
	clear(out)
	sums := vec.Tile{At: unsafe.Pointer(&out[0]), Step: h.size}
	h.vectors.Kernel(vec.RowDot, 0)(sums, tileOf(m), others, sums, len(out), h.keyDepth)
}

// reach returns how many keys a group of queries works on: at least one, and
// whole vectors where it can, which cost no more than parts.
func (h *heads[T]) reach(w *headWork, queries span) int {
	reach := h.visible(queries.end - 1)
	if w.bounded {
		reach = slices.Max(w.reaches[queries.start:queries.end])
	}
	return min(prim.RoundUp(max(reach, 1), h.engine.Lanes()), w.seen)
}

// weigh writes the softmax of a group of queries over the first keys to the rows of p.
func (h *heads[T]) weigh(w *headWork, p gemm.Matrix, queries span, reach int) {
	q := h.input(0, w.head).From(queries.start, 0)
	if h.queries > fewQueries {
		h.multiply(w, p, q, queries.len(), h.keyDepth, w.keys.Columns(0, reach))
	} else {
		for i := range queries.len() {
			h.dots(h.row(p, i, reach), h.input(1, w.head), vec.Tile{At: q.From(i, 0).At})
		}
	}
	h.gate(w.head, p, queries, reach)
	var masks gemm.Matrix
	if h.Masks > 0 {
		masks = h.mask(w.scratch, w.head, queries, reach)
	}
	for i := range queries.len() {
		query, row := queries.start+i, h.row(p, i, reach)
		visible := min(h.visible(query), reach)
		switch {
		case visible == 0 || h.Masks > 0 && w.reaches[query] == 0:
			visible = 0
		case h.Masks > 0:
			h.rowKernels.Softmax(row[:visible], h.row(masks, i, visible), T(h.Scale))
		default:
			h.rowKernels.Softmax(row[:visible], nil, T(h.Scale))
		}
		clear(row[visible:])
	}
}

// drawDropout marks which of some queries' first weights are kept, for drop.
func (h *heads[T]) drawDropout(w *headWork, queries span, cols int) {
	if h.Dropout == 0 {
		return
	}
	// The two constants lie in scratch memory, where a kernel can point at them for free.
	kept, constants := tileOf(h.rowsIn(h.spare, w.scratch)), prim.As[T](h.constants.of(w.scratch))
	constants[0], constants[1] = T(1-h.Dropout), T(1/(1-h.Dropout))
	h.vectors.Uniform(kept, queries.len(), cols, h.key, (w.head*h.queries+queries.start)*h.keys, h.keys)
	h.vectors.Kernel(vec.Op(prim.Less), vec.ScalarB)(kept, kept, tileAt(&constants[0]), vec.Tile{}, queries.len(), cols)
}

// drop applies the latest draw to weights, or to their gradients.
func (h *heads[T]) drop(w *headWork, m gemm.Matrix, rows, cols int) {
	if h.Dropout > 0 {
		kept, constants := tileOf(h.rowsIn(h.spare, w.scratch)), prim.As[T](h.constants.of(w.scratch))
		h.vectors.Kernel(vec.MulMul, vec.ScalarB)(tileOf(m), kept, tileAt(&constants[1]), tileOf(m), rows, cols)
	}
}
