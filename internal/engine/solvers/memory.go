package solvers

import (
	"slices"
	"sync"
	"unsafe"

	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/prim"
)

// block is a tensor.Memory.
type block []byte

func (b block) Uintptr() uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
func (b block) MemSize() uintptr { return uintptr(len(b)) }

// handover keeps new memory alive while the tensor package holds it only as an
// integer, which is from Alloc until the Memcpy that fills a clone.
type handover struct {
	mu     sync.Mutex
	blocks []block
}

func (h *handover) begin(b block) block {
	if len(b) == 0 {
		return b
	}
	const most = 4 // a tensor that is no clone has no Memcpy
	h.mu.Lock()
	defer h.mu.Unlock()
	h.blocks = append(slices.Delete(h.blocks, 0, len(h.blocks)/most), b)
	return b
}

func (h *handover) end(memory tensor.Memory) {
	if memory.MemSize() == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.blocks = slices.DeleteFunc(h.blocks, func(b block) bool { return b.Uintptr() == memory.Uintptr() })
}

// recycler reuses the memory of solvers' temporary tensors. Adam clones every
// gradient four times in a step, and new memory costs more than its arithmetic.
// What one parameter's update has just finished with is still in the cache for the next.
type recycler struct {
	mu   sync.Mutex
	free map[int][]block // by size; the latest comes last
}

// take returns memory that may hold anything.
func (r *recycler) take(bytes int) block {
	r.mu.Lock()
	defer r.mu.Unlock()
	free := r.free[bytes]
	if len(free) == 0 {
		return make(block, bytes)
	}
	memory := free[len(free)-1]
	r.free[bytes] = slices.Delete(free, len(free)-1, len(free))
	return memory
}

// reclaim takes the memory out of a tensor. Were a solver to use it after all,
// it would fail, and not compute with another tensor's numbers.
func (r *recycler) reclaim(spent *tensor.Dense) {
	const most = 4 // that Adam has in use at once
	r.mu.Lock()
	defer r.mu.Unlock()
	if bytes := len(spent.Raw); len(r.free[bytes]) < most {
		r.free[bytes] = append(r.free[bytes], spent.Raw)
		spent.Raw = nil
	}
}

// spentBy returns the operand that a solver has no more use for after a call, or
// nil. Gorgonia gives these back with tensor.ReturnTensor, but only at the end of
// Step, and without telling the engine.
func (w *Watch) spentBy(solver *Stepper, c call, adds bool) tensor.Tensor {
	intoGradient := c.a.Uintptr() == w.gradientAt.Load()
	switch {
	case solver.Name == adam && adds: // the old moment, in new += old·β
		return c.a
	case c.form != twoTensors || c.a == c.b:
		return nil
	case solver.Name == adam, // a penalty, the divisor or the update
		(solver.Name == rmsProp || solver.Name == adaGrad) && c.fn != prim.Mul, // the square, a penalty or the update
		(solver.Name == vanilla || solver.Name == momentum) && intoGradient:    // a penalty
		return c.b
	}
	return nil
}

// cloningEngine is an engine that also provides the memory of clones.
type cloningEngine struct {
	engine
	handover handover
}

// NonStdAlloc makes the tensor package call Alloc.
func (e *cloningEngine) NonStdAlloc() {}

func (e *cloningEngine) Alloc(size int64) (tensor.Memory, error) {
	if recycler := e.watch.recyclerFor(callingSolver().solver); recycler != nil {
		return e.handover.begin(recycler.take(int(size))), nil
	}
	return e.handover.begin(make(block, size)), nil
}

// rawMemory is the tensor package's own array, which it passes to Memcpy.
type rawMemory interface {
	tensor.Memory
	Uint8s() []uint8
}

func (e *cloningEngine) Memcpy(dst, src tensor.Memory) error {
	defer e.handover.end(dst)
	from := callingSolver()
	to, isRaw := dst.(rawMemory)
	source, isRawToo := src.(rawMemory)
	if from.solver == nil || !isRaw || !isRawToo || to.MemSize() != source.MemSize() || to.MemSize()%4 != 0 {
		return e.StdEng.Memcpy(dst, src)
	}
	e.pending.add(job{operation: operation{form: oneTensor, fn: prim.Load}, dst: to.Uint8s(), a: source.Uint8s()})
	// Each of Adam's own clones is followed by another call of this engine.
	if from.solver.Name != adam || !from.clones {
		e.pending.run()
	}
	return nil
}
