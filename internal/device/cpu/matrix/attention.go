package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/device"
	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/program"
)

// heads is what attention and its gradient share. A task is one head. It takes
// queries in groups as high as a tile, and leaves out the keys at either end
// whose probabilities are zero for the whole group.
type heads[T vec.Float] struct {
	base
	instr         *program.Instr
	rowKernels    vec.Kernels[T]
	count         int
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
		count: q[0] * q[1], queries: q[2], keys: v[2], keyDepth: q[3], valueDepth: v[3],
	}
	h.elements = h.scratch.add(max(h.keys, h.keyDepth, h.valueDepth) * intSize)
	h.groupRows = h.scratch.add(b.engine.TileRows() * intSize)
	if instr.Op == program.AttentionGrad {
		return newAttentionGrad(h)
	}
	k := &attention[T]{heads: h}
	k.packedKeys = k.scratch.add(b.engine.PanelBytes(k.keyDepth, k.keys))
	k.packedValues = k.scratch.add(b.engine.PanelBytes(k.keys, k.valueDepth))
	return k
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
// all zero. It holds at least one key.
func (h *heads[T]) support(p gemm.Matrix, queries span) span {
	found := span{h.keys - 1, 0}
	// Under a causal mask the last query reaches furthest, and spares the others most of their search.
	for query := queries.end - 1; query >= queries.start; query-- {
		row := h.row(p, query, span{0, h.keys})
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

type attention[T vec.Float] struct {
	heads[T]
	packedKeys, packedValues section
}

func (k *attention[T]) Launch(*program.Step) {
	k.locate()
	k.run(k.count, int(k.scratch), k)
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
	all, ahead := span{0, k.keys}, k.inputsOf(head+1, 3)
	for first := 0; first < k.queries; first += e.TileRows() {
		group := span{first, min(first+e.TileRows(), k.queries)}
		e.Apply(rowsOf(p, first), k.left(scratch, q, group, span{0, k.keyDepth}), keys, gemm.Once, &ahead)
		for query := first; query < group.end; query++ {
			var maskRow []T
			if mask.At != nil {
				maskRow = k.row(mask, query, all)
			}
			k.rowKernels.Softmax(k.row(p, query, all), maskRow, T(k.instr.Scale))
		}
		used := k.support(p, group)
		e.Apply(rowsOf(out, first), k.left(scratch, p, group, used), values.Below(used.start), gemm.Once, &ahead)
	}
}
