package amd64

import (
	"fmt"
	"math"
	"slices"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// bundle is a simd.Bundle as avo's operands: registers or memory.
type bundle []operand.Op

func (b bundle) at(i int) operand.Op { return b[i%len(b)] }

func (b bundle) inMemory() bool { return operand.IsMem(b[0]) }

func (m *machine) wide() bool { return m.traits.Width == 64 }

func (m *machine) vector() reg.VecVirtual {
	if m.wide() {
		return m.ZMM()
	}
	return m.YMM()
}

// packed completes an opcode such as VADD for the element type.
func (m *machine) packed(stem string) string { return stem + map[int]string{4: "PS", 8: "PD"}[m.size] }

// single is like packed, for an instruction on one element.
func (m *machine) single(stem string) string { return stem + map[int]string{4: "SS", 8: "SD"}[m.size] }

// emit adds an instruction that writes its last operand and reads the others.
func (m *machine) emit(opcode string, operands ...operand.Op) {
	m.instruction(opcode, operands, operands[:len(operands)-1])
}

func (m *machine) instruction(opcode string, operands, inputs []operand.Op) {
	// The linker aligns data to 32 bytes at most, so AVX-512 broadcasts its
	// constants, which would otherwise straddle cache lines.
	if m.wide() && slices.ContainsFunc(operands, isConstant) {
		if opcode == "VMOVUPS" {
			opcode = "VBROADCASTSD"
		} else {
			opcode += ".BCST"
		}
	}
	m.Instruction(&ir.Instruction{Opcode: opcode, Operands: operands, Inputs: inputs, Outputs: operands[len(operands)-1:]})
}

func isConstant(op operand.Op) bool {
	memory, ok := op.(operand.Mem)
	return ok && memory.Symbol.Static
}

// each emits an instruction for every vector, into new registers. Operands come
// in the assembler's order, so only the first after any immediate may be memory.
func (m *machine) each(opcode string, operands ...bundle) bundle {
	return m.eachInto(func() operand.Op { return m.vector() }, opcode, operands...)
}

func (m *machine) eachInto(result func() operand.Op, opcode string, operands ...bundle) (results bundle) {
	count := 0
	for _, b := range operands {
		count = max(count, len(b))
	}
	for i := range count {
		var row []operand.Op
		for _, b := range operands {
			row = append(row, b.at(i))
		}
		results = append(results, result())
		m.emit(opcode, append(row, results[i])...)
	}
	return results
}

func immediate(x uint8) bundle { return bundle{operand.U8(x)} }

func (m *machine) inRegisters(b bundle) bundle {
	if b.inMemory() {
		return m.each("VMOVUPS", b)
	}
	return b
}

// copies returns count registers that may be overwritten.
func (m *machine) copies(b bundle, count int) (results bundle) {
	for i := range count {
		results = append(results, m.each("VMOVUPS", bundle{b.at(i)})...)
	}
	return results
}

// binary computes a ∘ b for an opcode's stem.
func (m *machine) binary(stem string, a, b bundle) bundle {
	return m.each(m.packed(stem), b, m.inRegisters(a))
}

// fused emits a multiply-add such as VFMADD231, which overwrites target.
func (m *machine) fused(stem string, target, second, third bundle) bundle {
	second = m.inRegisters(second)
	if count := max(len(second), len(third)); target.inMemory() || len(target) < count {
		target = m.copies(target, max(count, len(target)))
	}
	for i, t := range target {
		operands := []operand.Op{third.at(i), second.at(i), t}
		m.instruction(m.packed(stem), operands, operands)
	}
	return target
}

// Predicates of VCMPPS. notEqual holds for NaN.
const (
	equal     = 0x00
	unordered = 0x03
	notEqual  = 0x04
	less      = 0x11
	lessEq    = 0x12
)

func (m *machine) mask() operand.Op {
	if m.wide() {
		return m.K()
	}
	return m.YMM()
}

func (m *machine) compare(a bundle, predicate uint8, b bundle) bundle {
	return m.eachInto(m.mask, m.packed("VCMP"), immediate(predicate), b, m.inRegisters(a))
}

// signs returns the mask of the elements whose sign bit is set.
func (m *machine) signs(a bundle) bundle {
	if !m.wide() {
		return m.inRegisters(a)
	}
	return m.eachInto(m.mask, map[int]string{4: "VPMOVD2M", 8: "VPMOVQ2M"}[m.size], m.inRegisters(a))
}

// choose takes yes where the mask holds, and no elsewhere.
func (m *machine) choose(mask, yes, no bundle) bundle {
	if m.wide() {
		return m.each(m.packed("VBLENDM"), yes, m.inRegisters(no), mask)
	}
	return m.each(m.packed("VBLENDV"), mask, yes, m.inRegisters(no))
}

// firstBytes returns the mask of a vector's first bytes, and overwrites them.
func (m *machine) firstBytes(bytes reg.Register) bundle {
	if m.wide() {
		ones, mask := m.GP64(), m.K()
		m.SHRQ(log2(m.size), bytes)
		m.MOVQ(operand.I32(-1), ones)
		m.BZHIQ(bytes, ones, ones)
		m.KMOVW(ones.As32(), mask)
		return bundle{mask}
	}
	table := m.GP64()
	m.LEAQ(m.data("onesThenZeros", func(offset int) uint64 { return -uint64(1 - offset/32) }, 64).Offset(32), table)
	m.SUBQ(bytes, table)
	return m.each("VMOVUPS", bundle{operand.Mem{Base: table}})
}

// loadMasked gives zeros where the mask does not hold, and reads nothing there.
func (m *machine) loadMasked(from operand.Op, mask bundle) bundle {
	if m.wide() {
		return m.each(m.packed("VMOVU")+".Z", bundle{from}, mask)
	}
	return m.each(m.packed("VMASKMOV"), bundle{from}, mask)
}

func (m *machine) storeMasked(to, value operand.Op, mask bundle) {
	stem := "VMASKMOV"
	if m.wide() {
		stem = "VMOVU"
	}
	m.emit(m.packed(stem), value, mask[0], to)
}

func (m *machine) round(a bundle, direction uint8) bundle {
	const quietly = 8
	stem := "VROUND"
	if m.wide() {
		stem = "VRNDSCALE"
	}
	return m.each(m.packed(stem), immediate(direction|quietly), a)
}

func (m *machine) broadcast(from operand.Op) bundle {
	return m.each(m.single("VBROADCAST"), bundle{from})
}

func (m *machine) constant(x float64) bundle {
	if m.size == 4 {
		return m.pattern(math.Float32bits(float32(x)))
	}
	return m.repeat(math.Float64bits(x))
}

func (m *machine) pattern(word uint32) bundle { return m.repeat(uint64(word)<<32 | uint64(word)) }

func (m *machine) repeat(word uint64) bundle {
	bytes := m.traits.Width
	if m.wide() {
		bytes = 8
	}
	return bundle{m.data(fmt.Sprintf("bits%016x", word), func(int) uint64 { return word }, bytes)}
}

func (m *machine) data(name string, word func(offset int) uint64, bytes int) operand.Mem {
	if _, ok := m.constants[name]; !ok {
		m.constants[name] = m.StaticGlobal(name)
		m.DataAttributes(attr.RODATA | attr.NOPTR)
		for offset := 0; offset < bytes; offset += 8 {
			m.AddDatum(offset, operand.U64(word(offset)))
		}
	}
	return m.constants[name]
}
