package main

import (
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// bundle is some vectors, in registers or memory, that go through the same
// instructions side by side so that their latencies overlap. A bundle of one
// pairs with every vector of a longer one.
type bundle []operand.Op

func (b bundle) at(i int) operand.Op { return b[i%len(b)] }

func (b bundle) inMemory() bool { return operand.IsMem(b[0]) }

func (g *gen) wide() bool { return g.width == 64 }

func (g *gen) vector() reg.VecVirtual {
	if g.wide() {
		return g.ZMM()
	}
	return g.YMM()
}

// packed completes an opcode such as VADD for the element type.
func (g *gen) packed(stem string) string { return stem + map[int]string{4: "PS", 8: "PD"}[g.size] }

// single is like packed, for an instruction on one element.
func (g *gen) single(stem string) string { return stem + map[int]string{4: "SS", 8: "SD"}[g.size] }

// emit adds an instruction that writes its last operand and reads the others.
func (g *gen) emit(opcode string, operands ...operand.Op) {
	g.instruction(opcode, operands, operands[:len(operands)-1])
}

func (g *gen) instruction(opcode string, operands, inputs []operand.Op) {
	// The linker aligns data to 32 bytes at most, so AVX-512 broadcasts its
	// constants, which would otherwise straddle cache lines.
	if g.wide() && slices.ContainsFunc(operands, isConstant) {
		if opcode == "VMOVUPS" {
			opcode = "VBROADCASTSD"
		} else {
			opcode += ".BCST"
		}
	}
	g.Instruction(&ir.Instruction{Opcode: opcode, Operands: operands, Inputs: inputs, Outputs: operands[len(operands)-1:]})
}

func isConstant(op operand.Op) bool {
	memory, ok := op.(operand.Mem)
	return ok && memory.Symbol.Static
}

// each emits an instruction for every vector, into new registers. Operands come
// in the assembler's order, so only the first after any immediate may be memory.
func (g *gen) each(opcode string, operands ...bundle) bundle {
	return g.eachInto(func() operand.Op { return g.vector() }, opcode, operands...)
}

func (g *gen) eachInto(result func() operand.Op, opcode string, operands ...bundle) (results bundle) {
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
		g.emit(opcode, append(row, results[i])...)
	}
	return results
}

func immediate(x uint8) bundle { return bundle{operand.U8(x)} }

func (g *gen) inRegisters(b bundle) bundle {
	if b.inMemory() {
		return g.each("VMOVUPS", b)
	}
	return b
}

// copies returns count registers that may be overwritten.
func (g *gen) copies(b bundle, count int) (results bundle) {
	for i := range count {
		results = append(results, g.each("VMOVUPS", bundle{b.at(i)})...)
	}
	return results
}

// binary computes a ∘ b for an opcode's stem.
func (g *gen) binary(stem string, a, b bundle) bundle {
	return g.each(g.packed(stem), b, g.inRegisters(a))
}

func (g *gen) add(a, b bundle) bundle { return g.binary("VADD", a, b) }
func (g *gen) sub(a, b bundle) bundle { return g.binary("VSUB", a, b) }
func (g *gen) mul(a, b bundle) bundle { return g.binary("VMUL", a, b) }
func (g *gen) div(a, b bundle) bundle { return g.binary("VDIV", a, b) }

// fused emits a multiply-add such as VFMADD231, which overwrites target.
func (g *gen) fused(stem string, target, second, third bundle) bundle {
	second = g.inRegisters(second)
	if count := max(len(second), len(third)); target.inMemory() || len(target) < count {
		target = g.copies(target, max(count, len(target)))
	}
	for i, t := range target {
		operands := []operand.Op{third.at(i), second.at(i), t}
		g.instruction(g.packed(stem), operands, operands)
	}
	return target
}

// mulAdd computes a·b + c over a.
func (g *gen) mulAdd(a, b, c bundle) bundle { return g.fused("VFMADD213", a, b, c) }

// accumulate computes sum + a·b over sum.
func (g *gen) accumulate(sum, a, b bundle) bundle { return g.fused("VFMADD231", sum, a, b) }

// Predicates of VCMPPS. Those named for a negation hold for NaN.
const (
	equal     = 0x00
	unordered = 0x03
	notEqual  = 0x04
	less      = 0x11
	lessEq    = 0x12
	notLess   = 0x15
	greater   = 0x1E
)

func (g *gen) mask() operand.Op {
	if g.wide() {
		return g.K()
	}
	return g.YMM()
}

func (g *gen) compare(a bundle, predicate uint8, b bundle) bundle {
	return g.eachInto(g.mask, g.packed("VCMP"), immediate(predicate), b, g.inRegisters(a))
}

// signs returns the mask of the elements whose sign bit is set.
func (g *gen) signs(a bundle) bundle {
	if !g.wide() {
		return g.inRegisters(a)
	}
	return g.eachInto(g.mask, map[int]string{4: "VPMOVD2M", 8: "VPMOVQ2M"}[g.size], g.inRegisters(a))
}

// choose takes yes where the mask holds, and no elsewhere.
func (g *gen) choose(mask, yes, no bundle) bundle {
	if g.wide() {
		return g.each(g.packed("VBLENDM"), yes, g.inRegisters(no), mask)
	}
	return g.each(g.packed("VBLENDV"), mask, yes, g.inRegisters(no))
}

// firstBytes returns the mask of a vector's first bytes, and overwrites them.
func (g *gen) firstBytes(bytes reg.GPVirtual) bundle {
	if g.wide() {
		ones, mask := g.GP64(), g.K()
		g.SHRQ(g.sizeShift(), bytes)
		g.MOVQ(operand.I32(-1), ones)
		g.BZHIQ(bytes, ones, ones)
		g.KMOVW(ones.As32(), mask)
		return bundle{mask}
	}
	table := g.GP64()
	g.LEAQ(g.data("onesThenZeros", func(offset int) uint64 { return -uint64(1 - offset/32) }, 64).Offset(32), table)
	g.SUBQ(bytes, table)
	return g.each("VMOVUPS", bundle{operand.Mem{Base: table}})
}

// loadMasked gives zeros where the mask does not hold, and reads nothing there.
func (g *gen) loadMasked(from operand.Op, mask bundle) bundle {
	if g.wide() {
		return g.each(g.packed("VMOVU")+".Z", bundle{from}, mask)
	}
	return g.each(g.packed("VMASKMOV"), bundle{from}, mask)
}

func (g *gen) storeMasked(to, value operand.Op, mask bundle) {
	stem := "VMASKMOV"
	if g.wide() {
		stem = "VMOVU"
	}
	g.emit(g.packed(stem), value, mask[0], to)
}

// across combines all elements of one vector, and leaves the result in each.
func (g *gen) across(v bundle, combine func(a, b bundle) bundle) bundle {
	const swapHalves, swapNeighbours = 0x4E, 0xB1
	if g.wide() {
		v = combine(v, g.each("VSHUFF64X2", immediate(swapHalves), v, v))
		v = combine(v, g.each("VSHUFF64X2", immediate(swapNeighbours), v, v))
	} else {
		v = combine(v, g.each("VPERM2F128", immediate(1), v, v))
	}
	v = combine(v, g.each("VSHUFPS", immediate(swapHalves), v, v))
	if g.size == 4 {
		v = combine(v, g.each("VSHUFPS", immediate(swapNeighbours), v, v))
	}
	return v
}

func (g *gen) round(a bundle, direction uint8) bundle {
	const quietly = 8
	stem := "VROUND"
	if g.wide() {
		stem = "VRNDSCALE"
	}
	return g.each(g.packed(stem), immediate(direction|quietly), a)
}

func (g *gen) broadcast(from operand.Op) bundle {
	return g.each(g.single("VBROADCAST"), bundle{from})
}

// factor broadcasts a float64 argument.
func (g *gen) factor(path string) bundle {
	x := g.XMM()
	g.VMOVSD(g.argument(path), x)
	if g.size == 4 {
		g.VCVTSD2SS(x, x, x)
	}
	return g.broadcast(x)
}

func (g *gen) sizeShift() operand.U8 { return operand.U8(bits.TrailingZeros(uint(g.size))) }

func (g *gen) constant(x float64) bundle {
	if g.size == 4 {
		return g.pattern(math.Float32bits(float32(x)))
	}
	return g.repeat(math.Float64bits(x))
}

func (g *gen) pattern(word uint32) bundle { return g.repeat(uint64(word)<<32 | uint64(word)) }

func (g *gen) repeat(word uint64) bundle {
	bytes := g.width
	if g.wide() {
		bytes = 8
	}
	return bundle{g.data(fmt.Sprintf("bits%016x", word), func(int) uint64 { return word }, bytes)}
}

func (g *gen) data(name string, word func(offset int) uint64, bytes int) operand.Mem {
	if _, ok := g.constants[name]; !ok {
		g.constants[name] = g.StaticGlobal(name)
		g.DataAttributes(attr.RODATA | attr.NOPTR)
		for offset := 0; offset < bytes; offset += 8 {
			g.AddDatum(offset, operand.U64(word(offset)))
		}
	}
	return g.constants[name]
}
