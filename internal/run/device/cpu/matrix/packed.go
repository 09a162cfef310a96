package matrix

import (
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/pages"
	"github.com/lockstep/lockstep/internal/prim"
)

// PackedWeights holds the constant right operands of products, and filters, in
// the layouts that the kernels read. Each is packed at its first use, and is
// then shared by all goroutines. The zero value is ready to use.
type PackedWeights struct {
	mutex   sync.Mutex
	entries map[packedKey]*packedEntry
}

// packedKey names a matrix by its memory, which it thereby keeps alive.
type packedKey struct {
	engine      *gemm.Engine
	matrix      gemm.Matrix
	depth, cols int
	// These are for a filter.
	filter             filterSteps
	rows, columns      int // of taps
	mirrored, winograd bool
}

type packedEntry struct {
	packedKey
	once   sync.Once
	panels gemm.Panels // of a product
	memory []byte      // of a filter
}

func (p *PackedWeights) entry(key packedKey) *packedEntry {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.entries == nil {
		p.entries = map[packedKey]*packedEntry{}
	}
	if p.entries[key] == nil {
		p.entries[key] = &packedEntry{packedKey: key}
	}
	return p.entries[key]
}

// packedFilter is where a convolution finds its filter during a launch.
type packedFilter struct {
	bytes    []byte
	winograd bool
	entry    *packedEntry
}

// prepare has pack fill bytes: in the shared memory at every launch or, for a
// constant filter, once in memory of its own.
func (f *packedFilter) prepare(b *base, c *correlation, shared []byte, pack func()) {
	if b.weights == nil {
		f.bytes = shared
		pack()
		return
	}
	if f.entry == nil || f.entry.matrix.At != b.in[1].at {
		f.entry = b.weights.entry(packedKey{
			engine: b.engine, matrix: gemm.Matrix{At: b.in[1].at}, depth: c.channels, cols: c.outputs,
			filter: c.filter, rows: c.y.taps, columns: c.x.taps, mirrored: c.mirrored, winograd: f.winograd,
		})
		f.entry.once.Do(func() {
			f.entry.memory = pages.Alloc(len(shared))
			f.bytes = f.entry.memory
			pack()
		})
	}
	f.bytes = f.entry.memory
}

// packedRows is how many rows of the left operand stay in L2 beside a block of the right.
const packedRows = 144

// packedProduct takes the place of a dense product whose right operand is
// constant. A task is some panels for one run of rows.
type packedProduct struct {
	*matMul
	depth              int
	right              *packedEntry
	runRows, runSlices int
}

func newPackedProduct(k *matMul, depth int) *packedProduct {
	tasks := k.tasksFor(max(k.m, k.engine.Lanes()) * k.n * depth) // a few rows wait for memory
	rows := prim.EvenPart(k.m, packedRows, 1)
	return &packedProduct{matMul: k, depth: depth, runRows: rows, runSlices: prim.CeilDiv(tasks, prim.CeilDiv(k.m, rows))}
}

func (k *packedProduct) multiply() {
	if k.right == nil || k.right.matrix != k.b {
		k.right = k.weights.entry(packedKey{engine: k.engine, matrix: k.b, depth: k.depth, cols: k.n})
		k.right.once.Do(k.pack)
	}
	k.run(prim.CeilDiv(k.m, k.runRows)*k.runSlices, k.tableBytes(), k)
}

func (k *packedProduct) tableBytes() int { return (k.runRows + k.depth) * intSize }

func (k *packedProduct) pack() {
	k.right.panels = k.engine.Panels(pages.Alloc(k.engine.PanelBytes(k.depth, k.n)), k.depth, k.n)
	k.pool.Run(k.pool.Threads(), (*weightPacking)(k))
}

// weightPacking is the job that packs the right operand.
type weightPacking packedProduct

func (k *weightPacking) Do(task, _ int) {
	first, end := share(k.n, k.right.panels.Width(), task, k.pool.Threads())
	if first < end {
		k.engine.Pack(k.right.panels.Columns(first, end-first), k.b.From(0, first), k.depth)
	}
}

func (k *packedProduct) Do(task, worker int) {
	row := task / k.runSlices * k.runRows
	first, end := share(k.n, k.right.panels.Width(), task%k.runSlices, k.runSlices)
	if first == end {
		return
	}
	tables := prim.As[int](k.pool.Scratch(worker, k.tableBytes()))
	left := gemm.Left{
		At: unsafe.Add(k.a.At, row*k.a.Row), Rows: gemm.Offsets(tables[:min(k.runRows, k.m-row)], k.a.Row),
		Steps: gemm.Offsets(tables[k.runRows:], k.size), Stride: k.size,
	}
	k.engine.Apply(k.engine.From(k.result, row, first), left, k.right.panels.Columns(first, end-first), gemm.Once, nil)
}
