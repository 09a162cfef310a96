// Package arm64 is the simd.Machine for NEON.
package arm64

import (
	"errors"
	"fmt"
	"go/types"
	"math/bits"
	"strings"

	"github.com/mmcloughlin/avo/gotypes"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/arm64/asm"
	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// NEON is the instruction set, as every arm64 processor has it.
var NEON = simd.Traits{Name: "NEON", Width: asm.Width, FlushesEarly: true}

// A simd.Word is an asm.X. A simd.Vector is an asm.V, unless it is negative: then
// it is minus the offset of a constant, which is loaded wherever it is used.
type machine struct {
	text      strings.Builder
	constants []uint64
	err       error

	// These belong to the current function.
	f           *asm.Function
	signature   *gotypes.Signature
	constantsAt asm.X // 0 until it is needed
}

// New starts a file.
func New(simd.Traits) simd.Machine {
	// A tail's mask is read from a vector of ones and one of zeros.
	return &machine{constants: []uint64{^uint64(0), ^uint64(0), 0, 0}}
}

func (*machine) Traits() simd.Traits { return NEON }

func (m *machine) Function(name string, signature *gotypes.Signature, size int, body func()) {
	m.f, m.signature, m.constantsAt = asm.NewFunction(size), signature, 0
	body()
	m.f.Return()
	text, err := m.f.Text(name, signature.Bytes())
	m.err = errors.Join(m.err, err)
	fmt.Fprintf(&m.text, "\n// func %s%s\n%s", name, signature, text)
}

func (m *machine) Source() ([]byte, error) {
	return []byte(asm.Header + m.text.String() + "\n" + asm.Data("constants", m.constants)), m.err
}

func (m *machine) Argument(path string) simd.Word {
	x, argument := m.f.X(), simd.Component(m.signature, path)
	if argument.Type.Kind() == types.Bool {
		m.f.MoveBool(x, argument.Addr.Asm())
	} else {
		m.f.Move(x, argument.Addr.Asm())
	}
	return simd.Word(x)
}

// base returns an address without its offset.
func (m *machine) base(at simd.Address) asm.X {
	if at.Index == 0 {
		return asm.X(at.Base)
	}
	x := m.f.X()
	m.f.Compute("ADD", x, asm.X(at.Base), asm.X(at.Index))
	return x
}

func (m *machine) LoadWord(from simd.Address) simd.Word {
	x := m.f.X()
	m.f.Get("MOVD", x, fmt.Sprint(from.Offset), m.base(from))
	return simd.Word(x)
}

func (m *machine) Zero() simd.Word {
	x := m.f.X()
	m.f.Move(x, "ZR")
	return simd.Word(x)
}

func (m *machine) Locate(at simd.Address) simd.Word {
	x := m.f.X()
	if at.Offset == 0 {
		m.f.Copy(x, m.base(at))
	} else {
		m.f.ComputeWith("ADD", x, m.base(at), at.Offset)
	}
	return simd.Word(x)
}

func (m *machine) Difference(a, b simd.Word) simd.Word {
	x := m.f.X()
	m.f.Compute("SUB", x, asm.X(a), asm.X(b))
	return simd.Word(x)
}

func (m *machine) Scale(w simd.Word, factor int) {
	if factor&(factor-1) == 0 {
		m.f.ComputeWith("LSL", asm.X(w), asm.X(w), bits.TrailingZeros(uint(factor)))
		return
	}
	x := m.f.X()
	m.f.Move(x, fmt.Sprint("$", factor))
	m.f.Compute("MUL", asm.X(w), asm.X(w), x)
}

func (m *machine) Advance(w simd.Word, bytes int) { m.f.ComputeWith("ADD", asm.X(w), asm.X(w), bytes) }

func (m *machine) AdvanceBy(w, bytes simd.Word) { m.f.Compute("ADD", asm.X(w), asm.X(w), asm.X(bytes)) }

func (m *machine) AdvanceByArgument(w simd.Word, path string) { m.AdvanceBy(w, m.Argument(path)) }

func (m *machine) Place(label simd.Label) { m.f.Place(string(label)) }

func (m *machine) JumpIf(a simd.Word, holds simd.Condition, b simd.Word, to simd.Label) {
	m.f.Compare(asm.X(a), asm.X(b))
	m.f.Branch([]string{simd.Same: "BEQ", simd.Different: "BNE", simd.Above: "BGT", simd.NotAbove: "BLE"}[holds], string(to))
}

func (m *machine) JumpIfZero(w simd.Word, to simd.Label) { m.f.BranchOn("CBZ", asm.X(w), string(to)) }

func (m *machine) CountDown(w simd.Word, step int, to simd.Label) {
	m.f.ComputeWith("SUBS", asm.X(w), asm.X(w), step)
	m.f.Branch("BGT", string(to))
}
