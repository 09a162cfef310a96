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

// mask returns the start of a query's row in the sum of the masks, or nil.
func (h *heads[T]) mask(scratch []byte, head, query, length int) []T {
	if h.Masks == 0 {
		return nil
	}
	first := 0
	if h.Gated {
		first = 1
	}
	sum := h.row(h.input(firstMask+first, head), query, length)
	for i := first + 1; i < h.Masks; i++ {
		next := prim.As[T](h.spare.of(scratch))[:length]
		h.combine(prim.Add, next, sum, h.row(h.input(firstMask+i, head), query, length))
		sum = next
	}
	return sum
}

// gate multiplies a query's scores, or their gradient, by its row of the gate.
func (h *heads[T]) gate(head, query int, row []T) {
	if h.Gated {
		h.combine(prim.Mul, row, row, h.row(h.input(firstMask, head), query, len(row)))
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
	for query := range reaches {
		switch visible := h.visible(query); {
		case visible == 0:
			reaches[query] = 0
		case query > 0 && h.distinct[2] == 1 && visible == h.visible(query-1):
			reaches[query] = reaches[query-1]
		default:
			reaches[query] = reachOf(h.mask(scratch, head, query, visible))
			if reaches[query] > 0 && h.amplifies(head, query, visible) {
				reaches[query] = visible
			}
		}
	}
}

func reachOf[T vec.Float](mask []T) int {
	reach := len(mask)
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
	h.dots(squares, m, vec.Tile{At: m.At, Step: m.Row})
	return math.Sqrt(float64(slices.Max(squares)))
}

// dots multiplies each row of m, a query or a key, by the same row of others.
func (h *heads[T]) dots(out []T, m gemm.Matrix, others vec.Tile) {
	clear(out)
	sums := vec.Tile{At: unsafe.Pointer(&out[0]), Step: h.size}
	h.vectors.Kernel(vec.RowDot, 0)(sums, vec.Tile{At: m.At, Step: m.Row}, others, sums, len(out), h.keyDepth)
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
	}
	for i := range queries.len() {
		query, row := queries.start+i, h.row(p, i, reach)
		if h.queries <= fewQueries {
			h.dots(row, h.input(1, w.head), vec.Tile{At: q.From(i, 0).At})
		}
		visible := min(h.visible(query), reach)
		if w.reaches != nil && w.reaches[query] == 0 {
			visible = 0
		}
		if visible > 0 {
			h.gate(w.head, query, row[:visible])
			h.rowKernels.Softmax(row[:visible], h.mask(w.scratch, w.head, query, visible), T(h.Scale))
		}
		clear(row[visible:])
	}
}

// dropout returns what a query's first weights are multiplied by.
func (h *heads[T]) dropout(w *headWork, query, length int) []T {
	factors, keep := prim.As[T](h.spare.of(w.scratch))[:length], 1-h.Dropout
	prim.FillUniform(factors, h.key, uint64((w.head*h.queries+query)*h.keys))
	// The two constants lie in scratch memory, where a kernel can point at them for free.
	constants := prim.As[T](h.constants.of(w.scratch))
	constants[0], constants[1] = T(keep), T(1/keep)
	row := tileOf(factors)
	h.vectors.Kernel(vec.Op(prim.Less), vec.ScalarB)(row, row, tileOf(constants), vec.Tile{}, 1, length)
	h.vectors.Kernel(vec.Op(prim.Mul), vec.ScalarB)(row, row, tileOf(constants[1:]), vec.Tile{}, 1, length)
	return factors
}
