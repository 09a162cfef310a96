// Package amd64 is the simd.Machine for AVX2 and AVX-512, on top of avo.
package amd64

import (
	"fmt"
	"go/types"
	"math/bits"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// The instruction sets.
var (
	AVX2   = simd.Traits{Name: "AVX2", Width: 32, WideLanes: true}
	AVX512 = simd.Traits{Name: "AVX512", Width: 64, WideLanes: true}
)

type machine struct {
	*build.Context
	traits    simd.Traits
	constants map[string]operand.Mem

	// These belong to the current function.
	signature *gotypes.Signature
	size      int
	words     []reg.Register
	vectors   []operand.Op
}

// New starts a file for AVX2 or AVX512.
func New(traits simd.Traits) simd.Machine {
	return &machine{Context: build.NewContext(), traits: traits, constants: map[string]operand.Mem{}}
}

func (m *machine) Traits() simd.Traits { return m.traits }

func (m *machine) Function(name string, signature *gotypes.Signature, size int, body func()) {
	m.signature, m.size, m.words, m.vectors = signature, size, []reg.Register{nil}, nil
	m.Context.Function(name)
	m.Attributes(attr.NOSPLIT)
	m.Signature(signature)
	body()
	m.VZEROUPPER()
	m.RET()
}

func (m *machine) Source() ([]byte, error) {
	file, err := m.Result()
	if err != nil {
		return nil, err
	}
	if err := pass.Compile.Execute(file); err != nil {
		return nil, err
	}
	for _, function := range file.Functions() {
		for _, physical := range function.Allocation {
			if !m.wide() && physical.Kind() == reg.KindVector && physical.Index() >= 16 {
				return nil, fmt.Errorf("%s needs more vector registers than AVX2 has", function.Name)
			}
		}
	}
	return printer.NewGoAsm(printer.Config{Name: "asmgen"}).Print(file)
}

func (m *machine) newWord() (simd.Word, reg.GPVirtual) {
	r := m.GP64()
	m.words = append(m.words, r)
	return simd.Word(len(m.words) - 1), r
}

func (m *machine) memory(at simd.Address) operand.Mem {
	memory := operand.Mem{Base: m.words[at.Base], Index: m.words[at.Index], Disp: at.Offset}
	if at.Index != 0 {
		memory.Scale = 1
	}
	return memory
}

func (m *machine) Argument(path string) simd.Word {
	w, r := m.newWord()
	argument := simd.Component(m.signature, path)
	if argument.Type.Kind() == types.Bool {
		m.MOVBQZX(argument.Addr, r)
	} else {
		m.MOVQ(argument.Addr, r)
	}
	return w
}

func (m *machine) LoadWord(from simd.Address) simd.Word {
	w, r := m.newWord()
	m.MOVQ(m.memory(from), r)
	return w
}

func (m *machine) Zero() simd.Word {
	w, r := m.newWord()
	m.XORQ(r, r)
	return w
}

func (m *machine) Locate(at simd.Address) simd.Word {
	w, r := m.newWord()
	if at == (simd.Address{Base: at.Base}) {
		m.MOVQ(m.words[at.Base], r)
	} else {
		m.LEAQ(m.memory(at), r)
	}
	return w
}

func (m *machine) Difference(a, b simd.Word) simd.Word {
	w := m.Locate(simd.Address{Base: a})
	m.SUBQ(m.words[b], m.words[w])
	return w
}

func (m *machine) Scale(w simd.Word, factor int) {
	if factor&(factor-1) == 0 {
		m.SHLQ(log2(factor), m.words[w])
	} else {
		m.IMUL3Q(operand.U8(factor), m.words[w], m.words[w])
	}
}

func log2(n int) operand.U8 { return operand.U8(bits.TrailingZeros(uint(n))) }

func (m *machine) Advance(w simd.Word, bytes int) { m.ADDQ(operand.U32(bytes), m.words[w]) }

func (m *machine) AdvanceBy(w, bytes simd.Word) { m.ADDQ(m.words[bytes], m.words[w]) }

func (m *machine) AdvanceByArgument(w simd.Word, path string) {
	m.ADDQ(simd.Component(m.signature, path).Addr, m.words[w])
}

func (m *machine) Place(label simd.Label) { m.Label(string(label)) }

func (m *machine) JumpIf(a simd.Word, holds simd.Condition, b simd.Word, to simd.Label) {
	m.CMPQ(m.words[a], m.words[b])
	[]func(operand.Op){simd.Same: m.JEQ, simd.Different: m.JNE, simd.Above: m.JG, simd.NotAbove: m.JLE}[holds](operand.LabelRef(to))
}

func (m *machine) JumpIfZero(w simd.Word, to simd.Label) {
	m.TESTQ(m.words[w], m.words[w])
	m.JZ(operand.LabelRef(to))
}

func (m *machine) CountDown(w simd.Word, step int, to simd.Label) {
	switch {
	case step == 1:
		m.DECQ(m.words[w])
	case step < 128:
		m.SUBQ(operand.U8(step), m.words[w])
	default:
		m.SUBQ(operand.U32(step), m.words[w])
	}
	m.JG(operand.LabelRef(to))
}
