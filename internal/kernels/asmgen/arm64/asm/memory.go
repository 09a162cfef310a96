package asm

import (
	"fmt"
	"strings"
)

// Width is the bytes in a vector.
const Width = 16

// Direction tells a load from a store.
type Direction bool

// The directions.
const (
	Load  Direction = true
	Store Direction = false
)

// spell completes the word and the name of a store, or makes them those of the load.
func (d Direction) spell(word uint32, rest string) (uint32, string) {
	const loadBit = 1 << 22
	if d == Load {
		return word | loadBit, "ld" + rest
	}
	return word, "st" + rest
}

func (d Direction) data(v V, shift int) operand {
	return operand{int(v), d == Store, d == Load, shift}
}

// sizes has the letter of the registers of each size, and its bits in a load or store.
var sizes = map[int]struct {
	letter string
	bits   uint32
}{4: {"s", 0x80000000}, 8: {"d", 0xc0000000}, Width: {"q", 0x00800000}}

// field returns an offset in units of its access, which must fit from 0 up to limit.
func field(offset, unit, limit int) uint32 {
	if offset < 0 || offset%unit != 0 || offset/unit >= limit {
		panic(fmt.Sprintf("asm: an access of %d bytes cannot have the offset %d", unit, offset))
	}
	return uint32(offset / unit)
}

// Access moves the first 4, 8 or 16 bytes of v. A load clears the rest.
func (f *Function) Access(d Direction, bytes int, v V, base X, offset int) {
	word, text := d.spell(0x3d000000|sizes[bytes].bits|field(offset, bytes, 1<<12)<<10, fmt.Sprintf("r %s{0}, [x{1}, #%d]", sizes[bytes].letter, offset))
	f.encode(word, text, d.data(v, rd), in(base, rn))
}

// AccessIndexed is Access at base + index.
func (f *Function) AccessIndexed(d Direction, bytes int, v V, base, index X) {
	word, text := d.spell(0x3c206800|sizes[bytes].bits, "r "+sizes[bytes].letter+"{0}, [x{1}, x{2}]")
	f.encode(word, text, d.data(v, rd), in(base, rn), in(index, rm))
}

// AccessAll moves adjacent vectors, two at a time.
func (f *Function) AccessAll(d Direction, vectors []V, base X, offset int) {
	for ; len(vectors) >= 2; vectors, offset = vectors[2:], offset+2*Width {
		word, text := d.spell(0xad000000|field(offset, Width, 1<<6)<<15, fmt.Sprintf("p q{0}, q{1}, [x{2}, #%d]", offset))
		f.encode(word, text, d.data(vectors[0], rd), d.data(vectors[1], rt2), in(base, rn))
	}
	if len(vectors) == 1 {
		f.Access(d, Width, vectors[0], base, offset)
	}
}

// AccessList moves up to four adjacent vectors. Several must be the processor's
// own registers, in order.
func (f *Function) AccessList(d Direction, vectors []V, base X) {
	f.accessList(d, 0x4c000000, vectors, "[x{0}]", in(base, rn))
}

// AccessAndStep is AccessList, and then adds step to base.
func (f *Function) AccessAndStep(d Direction, vectors []V, base, step X) {
	f.accessList(d, 0x4c800000, vectors, "[x{0}], x{1}", inOut(base, rn), in(step, rm))
}

func (f *Function) accessList(d Direction, word uint32, vectors []V, address string, operands ...operand) {
	var names []string
	for i, v := range vectors {
		shift := rd
		if i > 0 {
			shift = -1
			requireInOrder(vectors[i-1], v)
		}
		names = append(names, fmt.Sprintf("v{%d}.16b", len(operands)))
		operands = append(operands, d.data(v, shift))
	}
	count := []uint32{1: 0x7, 2: 0xa, 3: 0x6, 4: 0x2}[len(vectors)]
	word, text := d.spell(word|count<<12, "1 {"+strings.Join(names, ", ")+"}, "+address)
	f.encode(word, text, operands...)
}

func requireInOrder(first, second V) {
	if second != first+1 || second >= fixedVectors {
		panic("asm: a list of registers must be fixed and in order")
	}
}

// StoreInterleaved stores a 32-bit lane of each of two vectors in turn.
func (f *Function) StoreInterleaved(first, second V, base X) {
	requireInOrder(first, second)
	f.encode(0x4c008800, "st2 {v{0}.4s, v{1}.4s}, [x{2}]", in(first, rd), in(second, -1), in(base, rn))
}

// Broadcast loads one element into every lane.
func (f *Function) Broadcast(v V, base X) {
	if f.Size == 8 {
		f.encode(0x4d40cc00, "ld1r {v{0}.2d}, [x{1}]", out(v, rd), in(base, rn))
	} else {
		f.encode(0x4d40c800, "ld1r {v{0}.4s}, [x{1}]", out(v, rd), in(base, rn))
	}
}

// AccessPart moves the first 4, 8 or 12 bytes of v, as the register bytes says.
// A load clears the rest. NEON has no masks, so for float32 it branches.
func (f *Function) AccessPart(d Direction, v V, base X, offset int, bytes X) {
	f.Access(d, f.Size, v, base, offset)
	if f.Size == 8 {
		return
	}
	done, third := fmt.Sprint("part", len(f.instrs)), f.X()
	f.BranchOn("TBZ $3,", bytes, done)
	f.Access(d, 8, v, base, offset)
	f.BranchOn("TBZ $2,", bytes, done)
	f.ComputeWith("ADD", third, base, offset+8)
	word, text := d.spell(0x4d008000, "1 {v{0}.s}[2], [x{1}]")
	f.encode(word, text, operand{int(v), true, d == Load, rd}, in(third, rn))
	f.Place(done)
}

// Prefetch brings a line into the cache of level 1 or 2.
func (f *Function) Prefetch(level int, base X, offset int) {
	word := 0xf9800000 | field(offset, 8, 1<<12)<<10 | uint32(level-1)<<1
	f.encode(word, fmt.Sprintf("prfm pldl%dkeep, [x{0}, #%d]", level, offset), in(base, rn))
}

// PrefetchIndexed is Prefetch at base + index.
func (f *Function) PrefetchIndexed(level int, base, index X) {
	f.encode(0xf8a06800|uint32(level-1)<<1, fmt.Sprintf("prfm pldl%dkeep, [x{0}, x{1}]", level), in(base, rn), in(index, rm))
}
