package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// heads is what attention and its gradient share. A task is one head. It takes
// queries in small groups, and leaves out the keys at either end
// whose probabilities are zero for the whole group.
type heads[T vec.Float] struct {
	base
	instr         *program.Instr
	rowKernels    vec.Kernels[T]
	count         int
	group         int // the queries or keys that are taken together
	queries, keys int
	// The lengths of a key and of a value.
	keyDepth, valueDepth int
	scratch              layout
	// Tables for gemm: multiples of an element, and the rows of one group.
	elements, groupRows section
}

func newAttention[T vec.Float](b base, instr *program.Instr) device.Kernel {
	q, v := instr.In[0].Shape, instr.In[2].Shape
	h := heads[T]{
		base: b, instr: instr, rowKernels: vec.For[T](b.level),
		group: 2 * b.engine.TileRows(), count: q[0] * q[1], queries: q[2], keys: v[2], keyDepth: q[3], valueDepth: v[3],
	}
	h.elements = h.scratch.add(max(h.keys, h.keyDepth, h.valueDepth) * intSize)
	h.groupRows = h.scratch.add(h.group * intSize)
	if instr.Op == program.AttentionGrad {
		return newAttentionGrad(h)
	}
	return newAttentionForward(h)
}

func (h *heads[T]) input(i, head int) gemm.Matrix  { return h.view(h.in[i], h.instr.In[i], head) }
func (h *heads[T]) output(i, head int) gemm.Matrix { return h.view(h.out[i], h.instr.Out[i], head) }

func (h *heads[T]) view(o operand, view program.Operand, head int) gemm.Matrix {
	return gemm.Matrix{At: h.batched(o.at, view, head), Row: view.Strides[2] * h.size, Col: h.size}
}

// inputsOf returns the first inputs of a head, to prefetch; past the last head there are none.
func (h *heads[T]) inputsOf(head, inputs int) (ahead gemm.Queue) {
	for i := 0; i < inputs && head < h.count; i++ {
		shape := h.instr.In[i].Shape
		ahead[i] = h.engine.Region(h.input(i, head), shape[2], shape[3])
	}
	return ahead
}

// row returns the elements of a matrix's row that belong to some keys.
func (h *heads[T]) row(m gemm.Matrix, row int, keys span) []T {
	return unsafe.Slice((*T)(m.From(row, keys.start).At), keys.len())
}

func (h *heads[T]) pack(memory []byte, m gemm.Matrix, depth, cols int) gemm.Panels {
	panels := h.engine.Panels(memory, depth, cols)
	h.engine.Pack(panels, m, depth)
	return panels
}

// left views some rows and columns of a matrix as the left operand of a product.
func (h *heads[T]) left(scratch []byte, m gemm.Matrix, rows, cols span) gemm.Left {
	return gemm.Left{
		At:     m.From(rows.start, cols.start).At,
		Rows:   gemm.Offsets(h.groupRows.table(scratch)[:rows.len()], m.Row),
		Steps:  h.elements.table(scratch)[:cols.len()],
		Stride: h.size,
	}
}

// support returns the keys outside which the probabilities of some queries are
// all zero, looking only at those before reach. It holds at least one key.
func (h *heads[T]) support(p gemm.Matrix, queries span, reach int) span {
	found := span{reach - 1, 0}
	// Under a causal mask the last query reaches furthest, and spares the others most of their search.
	for query := queries.end - 1; query >= queries.start; query-- {
		row := h.row(p, query, span{0, reach})
		start := 0
		for start < found.start && row[start] == 0 {
			start++
		}
		found = span{start, found.end + usedLength(row[found.end:])}
	}
	return span{found.start, max(found.end, found.start+1)}
}

// usedLength returns the length of a row without the +0 elements at its end.
func usedLength[T vec.Float](row []T) int {
	n, perBlock := len(row), 32/int(unsafe.Sizeof(row[0]))
	for ; n >= perBlock; n -= perBlock {
		if w := (*[4]uint64)(unsafe.Pointer(&row[n-perBlock])); w[0]|w[1]|w[2]|w[3] != 0 {
			break
		}
	}
	for n > 0 && row[n-1] == 0 {
		n--
	}
	return n
}
