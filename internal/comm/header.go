package comm

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/lockstep/lockstep/internal/comm/link"
)

// signature is what all ranks must agree on in a collective.
type signature struct {
	seq     uint64
	bytes   uint64
	root    uint32
	machine uint32
	kind    Kind
	op      Op
	elem    Elem
}

// header opens every collective, between the neighbours that greet each other in it.
type header struct {
	signature
	share  uint32 // the shared buffer that holds the sender's data, or 0
	offset uint64 // where in that buffer
	label  [headerSize - labelOffset]byte
}

const (
	headerSize  = link.Align
	labelOffset = 39
)

func signatureOf(r *Request, seq uint64) signature {
	if r.announces != nil {
		r = r.announces
	}
	s := signature{seq: seq, bytes: uint64(len(r.Data)), kind: r.Kind, machine: r.machine}
	if r.Kind != Barrier {
		s.elem = r.Elem
	}
	if r.Kind.Reduces() {
		s.op = r.Op
	}
	if r.Kind == Broadcast {
		s.root = uint32(r.Root)
	}
	return s
}

func (h *header) encode(b *[headerSize]byte) {
	binary.LittleEndian.PutUint64(b[0:], h.seq)
	binary.LittleEndian.PutUint64(b[8:], h.bytes)
	binary.LittleEndian.PutUint64(b[16:], h.offset)
	binary.LittleEndian.PutUint32(b[24:], h.share)
	binary.LittleEndian.PutUint32(b[28:], h.root)
	b[32], b[33], b[34] = byte(h.kind), byte(h.op), byte(h.elem)
	binary.LittleEndian.PutUint32(b[35:], h.machine)
	copy(b[labelOffset:], h.label[:])
}

func (h *header) decode(b *[headerSize]byte) {
	h.seq = binary.LittleEndian.Uint64(b[0:])
	h.bytes = binary.LittleEndian.Uint64(b[8:])
	h.offset = binary.LittleEndian.Uint64(b[16:])
	h.share = binary.LittleEndian.Uint32(b[24:])
	h.root = binary.LittleEndian.Uint32(b[28:])
	h.kind, h.op, h.elem = Kind(b[32]), Op(b[33]), Elem(b[34])
	h.machine = binary.LittleEndian.Uint32(b[35:])
	copy(h.label[:], b[labelOffset:])
}

// String describes the call for an error message, whatever bytes it was decoded from.
func (h *header) String() string {
	text := h.kind.String()
	if h.kind.Reduces() {
		text += fmt.Sprintf(" (%v)", h.op)
	}
	if h.kind != Barrier && h.elem <= Uint8 {
		text += fmt.Sprintf(" of %d %v", h.bytes/uint64(h.elem.Size()), h.elem)
	}
	if h.kind == Broadcast {
		text += fmt.Sprintf(" from root %d", h.root)
	}
	if label := bytes.TrimRight(h.label[:], "\x00"); len(label) > 0 {
		text += fmt.Sprintf(" for %q", label)
	}
	if h.machine != 0 {
		text += fmt.Sprintf(" in machine %d", h.machine)
	}
	return text
}
