package engine

import (
	"encoding/binary"
	"hash/crc32"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/prim"
)

// digester takes checksums of values. They guard against accidents, so a CRC
// will do, and processors compute one about as fast as they read memory.
// Once warm it allocates nothing.
type digester struct {
	scratch []byte
	word    [8]byte
}

// flat returns a checked value's elements, which are valid until the next call.
func (d *digester) flat(v gorgonia.Value) []byte {
	memory, whole := values.Memory(v)
	if whole {
		return memory
	}
	size := prim.Count(v.Shape()) * int(v.Dtype().Size())
	if len(d.scratch) < size {
		d.scratch = make([]byte, size)
	}
	values.Read(d.scratch[:size], v)
	return d.scratch[:size]
}

func (d *digester) of(v gorgonia.Value) uint32 { return crc32.ChecksumIEEE(d.flat(v)) }

// sample covers a fixed number of places in a value, so it sees any change that is spread over it.
func (d *digester) sample(v gorgonia.Value) (sum uint32) {
	const places, width = 32, 128
	memory := d.flat(v)
	for at := 0; at < len(memory); at += max(width, len(memory)/places) {
		sum = extend(sum, memory[at:min(at+width, len(memory))])
	}
	return sum
}

// fold adds a number to a running checksum.
func (d *digester) fold(sum uint32, number uint64) uint32 {
	binary.LittleEndian.PutUint64(d.word[:], number)
	return extend(sum, d.word[:])
}

func extend(sum uint32, data []byte) uint32 { return crc32.Update(sum, crc32.IEEETable, data) }
