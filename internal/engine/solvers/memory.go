package solvers

import (
	"slices"
	"sync"
	"unsafe"

	"gorgonia.org/tensor"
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

// recycler reuses the memory of a solver's temporary tensors. Adam clones every
// gradient four times in a step, and clearing and faulting in that much new
// memory takes longer than its arithmetic.
//
// A solver gives a tensor up with tensor.ReturnTensor, which tells no engine but
// takes the memory out of the header. So a block is free once the header that
// the engine saw it in no longer points to it.
type recycler struct {
	mu   sync.Mutex
	lent []loan // the latest comes last
}

type loan struct {
	block
	header *tensor.Dense // nil until the solver has computed with it
}

// take returns memory that may hold anything.
func (r *recycler) take(bytes int) block {
	const most = 12 // Adam needs six, and more to regularise
	r.mu.Lock()
	defer r.mu.Unlock()
	var memory block
	at := slices.IndexFunc(r.lent, func(l loan) bool { return len(l.block) == bytes && l.isReturned() })
	if at >= 0 {
		memory = r.lent[at].block
		r.lent = slices.Delete(r.lent, at, at+1)
	} else {
		memory, r.lent = make(block, bytes), slices.Delete(r.lent, 0, len(r.lent)/most)
	}
	r.lent = append(r.lent, loan{block: memory})
	return memory
}

// isReturned may read a header that another goroutine has since taken from the
// tensor package's pool. Whatever that writes there, it is not this block.
//
//go:norace
func (l loan) isReturned() bool {
	return l.header != nil && unsafe.SliceData(l.header.Raw) != unsafe.SliceData(l.block)
}

// meet learns which tensors the blocks have gone to.
func (r *recycler) meet(operands ...tensor.Tensor) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, t := range operands {
		dense, isDense := t.(*tensor.Dense)
		for i := 0; isDense && i < len(r.lent); i++ {
			if l := &r.lent[i]; l.header == nil && unsafe.SliceData(dense.Raw) == unsafe.SliceData(l.block) {
				l.header = dense
			}
		}
	}
}

// cloningEngine is an engine that also provides the memory of clones.
type cloningEngine struct {
	engine
	handover handover
}

// NonStdAlloc makes the tensor package call Alloc.
func (e *cloningEngine) NonStdAlloc() {}

func (e *cloningEngine) Alloc(size int64) (tensor.Memory, error) {
	if recycler := e.watch.recyclerFor(callingSolver()); recycler != nil {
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
	to, isRaw := dst.(rawMemory)
	from, isRawToo := src.(rawMemory)
	if !isRaw || !isRawToo || to.MemSize() != from.MemSize() {
		return e.StdEng.Memcpy(dst, src)
	}
	// Go's copy writes large blocks past the cache, and a solver reads its clone at once.
	const piece = 256 << 10
	target, source := to.Uint8s(), from.Uint8s()
	for done := 0; done < len(source); done += piece {
		copy(target[done:], source[done:min(done+piece, len(source))])
	}
	return nil
}
