package amd64

import (
	"fmt"
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

func (m *machine) operands(b simd.Bundle) (ops bundle) {
	for _, v := range b {
		ops = append(ops, m.vectors[v])
	}
	return ops
}

func (m *machine) name(ops bundle) (b simd.Bundle) {
	for _, op := range ops {
		b = append(b, simd.Vector(len(m.vectors)))
		m.vectors = append(m.vectors, op)
	}
	return b
}

func (m *machine) Read(from simd.Address, count int) simd.Bundle {
	var ops bundle
	for i := range count {
		ops = append(ops, m.memory(from.Plus(i*m.traits.Width)))
	}
	return m.name(ops)
}

func (m *machine) Hold(b simd.Bundle) simd.Bundle { return m.name(m.inRegisters(m.operands(b))) }

func (m *machine) Write(to simd.Address, b simd.Bundle) {
	for i, v := range m.inRegisters(m.operands(b)) {
		m.emit("VMOVUPS", v, m.memory(to.Plus(i*m.traits.Width)))
	}
}

func (m *machine) Tail(bytes simd.Word) simd.Tail {
	return simd.Tail{Mask: m.name(m.firstBytes(m.words[bytes]))}
}

func (m *machine) ReadTail(from simd.Address, tail simd.Tail) simd.Bundle {
	return m.name(m.loadMasked(m.memory(from), m.operands(tail.Mask)))
}

func (m *machine) WriteTail(to simd.Address, b simd.Bundle, tail simd.Tail) {
	m.storeMasked(m.memory(to), m.inRegisters(m.operands(b))[0], m.operands(tail.Mask))
}

func (m *machine) Broadcast(from simd.Address) simd.Bundle {
	return m.name(m.broadcast(m.memory(from)))
}

func (m *machine) WriteFirst(to simd.Address, b simd.Bundle) {
	m.emit(m.single("VMOV"), m.operands(b)[0].(reg.Vec).AsX(), m.memory(to))
}

func (m *machine) Prefetch(at simd.Address, level int) {
	[]func(operand.Op){1: m.PREFETCHT0, 2: m.PREFETCHT1}[level](m.memory(at))
}

func (m *machine) Factor(path string) simd.Bundle {
	x := m.XMM()
	m.VMOVSD(simd.Component(m.signature, path).Addr, x)
	if m.size == 4 {
		m.VCVTSD2SS(x, x, x)
	}
	return m.name(m.broadcast(x))
}

func (m *machine) Pattern(path string) simd.Bundle {
	return m.name(m.each("VPBROADCASTQ", bundle{simd.Component(m.signature, path).Addr}))
}

func (m *machine) Repeat(bits uint64) simd.Bundle { return m.name(m.repeat(bits)) }

func (m *machine) Variables(b simd.Bundle, count int) simd.Bundle {
	return m.name(m.copies(m.operands(b), count))
}

func (m *machine) Set(variables, b simd.Bundle) {
	for i, v := range m.operands(variables) {
		m.emit("VMOVAPS", m.operands(b)[i], v)
	}
}

func (m *machine) AddTo(variables, b simd.Bundle) {
	for i, v := range m.operands(variables) {
		m.emit(m.packed("VADD"), m.operands(b).at(i), v, v)
	}
}

var (
	stems = map[simd.Op]string{
		simd.Add: "VADD", simd.Sub: "VSUB", simd.Mul: "VMUL", simd.Div: "VDIV", simd.Larger: "VMAX", simd.Smaller: "VMIN",
		simd.And: "VAND", simd.Or: "VOR", simd.Xor: "VXOR", simd.Clear: "VANDN",
	}
	fusedStems = map[simd.Op]string{simd.MulAdd: "VFMADD", simd.MulSub: "VFMSUB", simd.NegMulAdd: "VFNMADD"}
	predicates = map[simd.Op]uint8{simd.Less: less, simd.LessEq: lessEq, simd.Equal: equal, simd.NotEqual: notEqual}
)

func (m *machine) Apply(op simd.Op, operands ...simd.Bundle) simd.Bundle {
	var x [3]bundle
	for i, b := range operands {
		x[i] = m.operands(b)
	}
	return m.name(m.apply(op, x[0], x[1], x[2]))
}

func (m *machine) apply(op simd.Op, a, b, c bundle) bundle {
	switch op {
	case simd.Add, simd.Sub, simd.Mul, simd.Div, simd.Larger, simd.Smaller, simd.And, simd.Or, simd.Xor, simd.Clear:
		return m.binary(stems[op], a, b)
	case simd.Sqrt:
		return m.each(m.packed("VSQRT"), a)
	case simd.Floor:
		return m.round(a, 1)
	case simd.Ceil:
		return m.round(a, 2)
	// VMAX and VMIN give their second operand for a NaN or for two zeros, so
	// Max and Min ask both ways round.
	case simd.Max:
		a, b = m.inRegisters(a), m.inRegisters(b)
		larger := m.binary("VAND", m.binary("VMAX", a, b), m.binary("VMAX", b, a))
		return m.choose(m.compare(a, unordered, b), m.constant(math.NaN()), larger)
	case simd.Min:
		a, b = m.inRegisters(a), m.inRegisters(b)
		return m.binary("VOR", m.binary("VMIN", a, b), m.binary("VMIN", b, a))
	case simd.AtLeast:
		return m.binary("VMAX", b, a)
	case simd.AtMost:
		return m.binary("VMIN", b, a)
	case simd.MulAdd, simd.MulSub, simd.NegMulAdd:
		if c.inMemory() {
			return m.fused(fusedStems[op]+"231", c, b, a)
		}
		return m.fused(fusedStems[op]+"213", m.copies(a, max(len(a), len(b))), b, c)
	case simd.Horner:
		return m.fused("VFMADD213", a, b, c)
	case simd.Accumulate:
		return m.fused("VFMADD231", c, a, b)
	case simd.Deduct:
		return m.fused("VFNMADD231", c, a, b)
	case simd.IntSub:
		return m.each("VPSUBD", b, m.inRegisters(a))
	case simd.WideAdd:
		return m.each("VPADDQ", b, m.inRegisters(a))
	case simd.WideMul:
		return m.wideMul(m.inRegisters(a), m.inRegisters(b))
	case simd.ToFloat:
		return m.each("VCVTDQ2PS", a)
	case simd.Less, simd.LessEq, simd.Equal, simd.NotEqual:
		return m.compare(a, predicates[op], b)
	case simd.IsNaN:
		return m.compare(a, unordered, a)
	case simd.Signs:
		return m.signs(a)
	case simd.Choose:
		return m.choose(a, b, c)
	}
	panic(fmt.Sprint("amd64: no op ", op))
}

func (m *machine) Shift(shift simd.Shift, b simd.Bundle, bits int) simd.Bundle {
	opcode := []string{simd.Left: "VPSLLD", simd.Right: "VPSRLD", simd.RightSigned: "VPSRAD", simd.WideLeft: "VPSLLQ", simd.WideRight: "VPSRLQ"}[shift]
	return m.name(m.each(opcode, immediate(uint8(bits)), m.operands(b)))
}

// AVX2 multiplies only the low halves of lanes, so it needs three products.
func (m *machine) wideMul(a, b bundle) bundle {
	if m.wide() {
		return m.each("VPMULLQ", a, b)
	}
	high := func(x bundle) bundle { return m.each("VPSRLQ", immediate(32), x) }
	crossed := m.each("VPADDQ", m.each("VPMULUDQ", high(a), b), m.each("VPMULUDQ", a, high(b)))
	return m.each("VPADDQ", m.each("VPMULUDQ", a, b), m.each("VPSLLQ", immediate(32), crossed))
}
