// Package arena gives each temporary buffer of a program an offset in one
// block of memory, reusing the space of those that are no longer needed.
package arena

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Life is the first and the last instruction that touch a buffer. A
// collective's buffer is touched by its start and by its wait.
type Life struct{ First, Last int }

// Lives returns the life of every temporary buffer.
func Lives(p program.Program) map[*program.Buffer]Life {
	lives := map[*program.Buffer]Life{}
	for i, in := range p {
		for operand := range in.Operands() {
			if operand.Buffer.Class != program.Temp {
				continue
			}
			life, seen := lives[operand.Buffer]
			if !seen {
				life.First = i
			}
			lives[operand.Buffer] = Life{life.First, i}
		}
	}
	return lives
}

// Profile returns the bytes of temporary buffers that are alive at each
// instruction. An output that overwrites an input counts once.
func Profile(p program.Program) []int {
	live := make([]int, len(p)+1)
	lives := Lives(p)
	for buffer, life := range lives {
		live[life.First] += buffer.Bytes()
		live[life.Last+1] -= buffer.Bytes()
	}
	for i := 1; i < len(live); i++ {
		live[i] += live[i-1]
	}
	for i, in := range p {
		for _, out := range in.Out {
			life, alive := lives[out.Buffer]
			if !alive || life.First != i {
				continue
			}
			if donor := donorOf(p, i, out.Buffer, lives); donor != nil {
				live[i] -= donor.Bytes()
				delete(lives, donor)
			}
		}
	}
	return live[:len(p)]
}

// Place returns each temporary buffer's offset in bytes, and the arena's size.
func Place(p program.Program) (offsets map[*program.Buffer]int, size int) {
	lives := Lives(p)
	offsets = make(map[*program.Buffer]int, len(lives))
	var h heap
	for i, in := range p {
		for operand := range in.Operands() {
			buffer := operand.Buffer
			if _, placed := offsets[buffer]; placed || buffer.Class != program.Temp {
				continue
			}
			donor := donorOf(p, i, buffer, lives)
			if donor == nil {
				offsets[buffer] = h.take(footprint(buffer))
				continue
			}
			offsets[buffer] = offsets[donor]
			delete(lives, donor)
		}
		for operand := range in.Operands() {
			life, alive := lives[operand.Buffer]
			if alive && life.Last == i {
				delete(lives, operand.Buffer)
				h.give(offsets[operand.Buffer], footprint(operand.Buffer))
			}
		}
	}
	return offsets, h.size
}

// donorOf returns an input of instruction i on which its new output may lie, or nil.
func donorOf(p program.Program, i int, fresh *program.Buffer, lives map[*program.Buffer]Life) *program.Buffer {
	for _, input := range p[i].In {
		life, alive := lives[input.Buffer]
		if alive && life.First < i && life.Last == i && canOverwrite(p[i], fresh, input.Buffer) {
			return input.Buffer
		}
	}
	return nil
}

// canOverwrite reports whether a new buffer may lie on one that an instruction
// reads for the last time: a Map that reads each element only to write it. The
// memory is then in the cache already.
func canOverwrite(in *program.Instr, fresh, old *program.Buffer) bool {
	at := slices.IndexFunc(in.Out, func(out program.Operand) bool { return out.Buffer == fresh })
	if in.Op != program.Map || in.Expr == nil || at < 0 || footprint(fresh) != footprint(old) {
		return false
	}
	out := in.Out[at]
	if out.Mode != program.Overwrite || in.Expr.Results[at].Reduce != program.NoReduce {
		return false
	}
	out.Buffer = old
	for operand, isOutput := range in.Operands() {
		if operand.Buffer == old && (isOutput || !operand.SameView(out)) || operand.Buffer == fresh && operand != &in.Out[at] {
			return false
		}
	}
	return true
}

// footprint keeps every buffer on cache lines of its own.
func footprint(buffer *program.Buffer) int { return prim.RoundUp(buffer.Bytes(), 64) }

type hole struct{ start, end int }

// heap is a best-fit allocator; its holes are in order and never adjacent.
type heap struct {
	holes []hole
	size  int
}

func (h *heap) take(bytes int) int {
	best := -1
	for i, free := range h.holes {
		if room := free.end - free.start; room >= bytes && (best < 0 || room < h.holes[best].end-h.holes[best].start) {
			best = i
			if room == bytes {
				break
			}
		}
	}
	if best < 0 { // grow, starting in the hole at the end if there is one
		h.give(h.size, bytes)
		best = len(h.holes) - 1
		h.size = h.holes[best].start + bytes
		h.holes[best].end = h.size
	}
	start := h.holes[best].start
	h.holes[best].start += bytes
	if h.holes[best].start == h.holes[best].end {
		h.holes = slices.Delete(h.holes, best, best+1)
	}
	return start
}

func (h *heap) give(start, bytes int) {
	freed := hole{start, start + bytes}
	from, _ := slices.BinarySearchFunc(h.holes, start, func(free hole, start int) int { return free.start - start })
	to := from
	if from > 0 && h.holes[from-1].end == freed.start {
		from--
		freed.start = h.holes[from].start
	}
	if to < len(h.holes) && h.holes[to].start == freed.end {
		freed.end = h.holes[to].end
		to++
	}
	h.holes = slices.Replace(h.holes, from, to, freed)
}
