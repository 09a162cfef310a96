package matrix

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// heads is what attention and its gradient share. A task is one head or, where
// heads are few and long, a part of its queries. It takes those in small groups,
// whose weights exist only in scratch memory: the gradient computes them again,
// so that memory is linear in the length.
type heads[T vec.Float] struct {
	base
	prim.Attention
	instr           *program.Instr
	rowKernels      vec.Kernels[T]
	count, perBatch int // heads
	group           int // the queries or keys that are taken together
	queries, keys   int
	// The lengths of a key and of a value.
	keyDepth, valueDepth int
	pitch                int // bytes between rows of weights

	parts int // tasks for each head

	shared, scratch layout
	reachTable      section
	// Tables for gemm: multiples of an element, and the rows of one group.
	elements, groupRows section
	// packedKeys holds the keys transposed; spare has room for a group's weights, or for a column.
	packedKeys, spare, constants section

	// distinct counts the different masks along the batch, the heads and the queries.
	distinct [3]int
	// These belong to the current launch.
	offset int
	key    uint64 // of the dropout's generator
	memory []byte // shared
}

func newAttention[T vec.Float](b base, instr *program.Instr) device.Kernel {
	q, v := instr.In[0].Shape, instr.In[2].Shape
	h := heads[T]{
		base: b, Attention: instr.Attention, instr: instr, rowKernels: vec.For[T](b.level), group: 2 * b.engine.TileRows(),
		count: q[0] * q[1], perBatch: q[1], queries: q[2], keys: v[2], keyDepth: q[3], valueDepth: v[3],
		pitch: oddLines(v[2] * b.size), distinct: [3]int{1, 1, 1},
	}
	h.elements = h.scratch.add(max(h.keys, h.keyDepth, h.valueDepth) * intSize)
	h.groupRows = h.scratch.add(h.group * intSize)
	h.packedKeys = h.scratch.add(b.engine.PanelBytes(h.keyDepth, h.keys))
	h.spare = h.scratch.add(max(h.queries*h.size, min(h.group, h.queries)*h.pitch))
	h.constants = h.scratch.add(2 * h.size)
	for _, mask := range instr.In[firstMask:][:h.Masks] {
		for axis := range h.distinct {
			if mask.Strides[axis] != 0 {
				h.distinct[axis] = mask.Shape[axis]
			}
		}
	}
	h.reachTable = h.shared.add(h.distinct[0] * h.distinct[1] * h.queries * intSize)
	if instr.Op == program.AttentionGrad {
		return newAttentionGrad(h)
	}
	return newAttentionForward(h)
}

// firstMask is the input that follows q, k and v.
const firstMask = 3

// begin reads what all tasks of a launch need.
func (h *heads[T]) begin(step *program.Step) {
	h.locate()
	h.key = step.Key(h.instr.Stream)
	if h.Causal {
		offset := float64(*(*T)(h.in[firstMask+h.Masks].at))
		h.offset = int(min(max(offset, -float64(h.queries)), float64(h.keys)))
	}
	h.memory = h.pool.Shared(int(h.shared))
	if h.Masks > 0 {
		h.run(h.distinct[0]*h.distinct[1], int(h.scratch), (*maskSearch[T])(h))
	}
}

// headWork is the state of one task.
type headWork struct {
	head    int
	scratch []byte
	// seen is the number of keys that any query can see. Later ones are never read.
	seen int
	// reaches is by query, and nil without masks. See maskSearch.
	reaches []int
	// bounded means that the scores are too small to overcome a mask.
	bounded bool
	keys    gemm.Panels // transposed, unless there are few queries
	ahead   gemm.Queue
}

// fewQueries is the most queries for which packing the keys costs more than it saves.
const fewQueries = 2

func (h *heads[T]) start(head, worker int) headWork {
	w := headWork{head: head, scratch: h.pool.Scratch(worker, int(h.scratch)), seen: max(h.visible(h.queries-1), 1)}
	gemm.Offsets(h.elements.table(w.scratch)[:max(w.seen, h.keyDepth, h.valueDepth)], h.size)
	if h.Masks > 0 {
		h.readReaches(&w)
	}
	if h.queries > fewQueries {
		w.keys = h.packTransposed(h.packedKeys.of(w.scratch), h.input(1, head), h.keyDepth, w.seen)
	}
	for i := 0; i < firstMask && head+1 < h.count; i++ {
		shape := h.instr.In[i].Shape
		w.ahead[i] = h.engine.Region(h.input(i, head+1), min(shape[2], w.seen), shape[3])
	}
	return w
}

// input returns a head's matrix of an input, which for keys and values is its group's.
func (h *heads[T]) input(i, head int) gemm.Matrix {
	return h.view(h.in[i], &h.instr.In[i], head)
}

func (h *heads[T]) output(i, head int) gemm.Matrix { return h.view(h.out[i], &h.instr.Out[i], head) }

func (h *heads[T]) view(o operand, view *program.Operand, head int) gemm.Matrix {
	offset := head/h.perBatch*view.Strides[0] + head%h.perBatch*view.Shape[1]/h.perBatch*view.Strides[1]
	return gemm.Matrix{At: unsafe.Add(o.at, offset*h.size), Row: view.Strides[2] * h.size, Col: h.size}
}

// row returns the first elements of a matrix's row.
func (h *heads[T]) row(m gemm.Matrix, row, length int) []T {
	return unsafe.Slice((*T)(m.From(row, 0).At), length)
}

// rowsIn views scratch memory as rows of weights.
func (h *heads[T]) rowsIn(s section, scratch []byte) gemm.Matrix {
	return gemm.Matrix{At: s.at(scratch), Row: h.pitch, Col: h.size}
}

func (h *heads[T]) pack(memory []byte, m gemm.Matrix, depth, cols int) gemm.Panels {
	panels := h.engine.Panels(memory, depth, cols)
	h.engine.Pack(panels, m, depth)
	return panels
}

// packTransposed makes a column of each of the first keys or values.
func (h *heads[T]) packTransposed(memory []byte, m gemm.Matrix, depth, count int) gemm.Panels {
	panels := h.engine.Panels(memory, depth, h.keys).Columns(0, count)
	h.engine.Pack(panels, m.Transposed(), depth)
	return panels
}

// multiply sets the first rows of out to those of m, cut off at depth, times the panels.
func (h *heads[T]) multiply(w *headWork, out, m gemm.Matrix, rows, depth int, right gemm.Panels) {
	left := gemm.Left{
		At: m.At, Rows: gemm.Offsets(h.groupRows.table(w.scratch)[:rows], m.Row),
		Steps: h.elements.table(w.scratch)[:depth], Stride: h.size,
	}
	h.engine.Apply(rowsOf(out, 0), left, right, gemm.Once, &w.ahead)
}

// combine sets the first rows and columns of dst to op of a and b, element by element.
func (h *heads[T]) combine(op prim.Fn, dst, a, b gemm.Matrix, rows, cols int) {
	h.vectors.Kernel(vec.Op(op), 0)(tileOf(dst), tileOf(a), tileOf(b), vec.Tile{}, rows, cols)
}

func tileOf(m gemm.Matrix) vec.Tile { return vec.Tile{At: m.At, Step: m.Row} }

func tileAt[T vec.Float](first *T) vec.Tile { return vec.Tile{At: unsafe.Pointer(first)} }
