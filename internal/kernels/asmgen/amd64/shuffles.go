package amd64

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

func (m *machine) Exchange(b simd.Bundle, bytes int) simd.Bundle {
	const swapHalves, swapNeighbours = 0x4E, 0xB1
	v, opcode, order := m.operands(b), "VSHUFPS", uint8(swapNeighbours)
	if bytes == 8 || bytes == 32 {
		order = swapHalves
	}
	switch {
	case bytes >= 16 && m.wide():
		opcode = "VSHUFF64X2"
	case bytes == 16:
		opcode, order = "VPERM2F128", 1
	}
	return m.name(m.each(opcode, immediate(order), v, v))
}

// Convert and Transposer are for AVX2 alone.

func (m *machine) Convert(conversion simd.Conversion, to, from simd.Address) {
	dst, src := m.memory(to), m.memory(from)
	halves, singles := bundle{src, src.Offset(16)}, bundle{src, src.Offset(32)}
	switch conversion {
	case simd.FromFloat16:
		m.Write(to, m.name(m.each("VCVTPH2PS", halves)))
	case simd.FromBFloat16:
		m.Write(to, m.name(m.each("VPSLLD", immediate(16), m.each("VPMOVZXWD", halves))))
	case simd.ToFloat16:
		const nearestEven = 0
		for i, x := range m.inRegisters(singles) {
			m.emit("VCVTPS2PH", operand.U8(nearestEven), x, dst.Offset(16*i))
		}
	case simd.ToBFloat16:
		const quiet, interleavedQuarters = 0x40_0000, 0xD8
		x := m.inRegisters(singles)
		odd := m.each("VPAND", m.pattern(1), m.each("VPSRLD", immediate(16), x))
		rounded := m.each("VPADDD", odd, m.each("VPADDD", m.pattern(0x7FFF), x))
		y := m.each("VPSRLD", immediate(16), m.choose(m.compare(x, unordered, x), m.each("VPOR", m.pattern(quiet), x), rounded))
		m.emit("VMOVUPS", m.each("VPERMQ", immediate(interleavedQuarters), m.each("VPACKUSDW", y[1:], y[:1]))[0], dst)
	}
}

func (m *machine) Transposer(toStep, fromStep simd.Word) func(to, from simd.Word) {
	block, dstStep, srcStep := m.traits.Width/m.size, m.newStride(toStep), m.newStride(fromStep)
	return func(to, from simd.Word) {
		upper, lower, dst := m.words[from], m.GP64(), m.GP64()
		m.LEAQ(srcStep.skip(upper, block/2), lower)
		m.MOVQ(m.words[to], dst)
		for half := range 2 {
			// Loads do the exchange between a vector's halves.
			var in bundle
			for i := range block / 2 {
				v := m.YMM()
				m.VMOVUPS(srcStep.skip(upper, i).Offset(16*half), v.AsX())
				m.emit("VINSERTF128", operand.U8(1), srcStep.skip(lower, i).Offset(16*half), v, v)
				in = append(in, v)
			}
			for i, v := range m.transposeHalves(in) {
				m.emit("VMOVUPS", v, dstStep.skip(dst, i))
			}
			if half == 0 {
				m.LEAQ(dstStep.skip(dst, block/2), dst)
			}
		}
	}
}

// transposeHalves transposes the square in each 16-byte half of some vectors.
func (m *machine) transposeHalves(in bundle) bundle {
	interleave := func(kind string, a, b operand.Op) bundle {
		return append(m.each("VUNPCKL"+kind, bundle{b}, bundle{a}), m.each("VUNPCKH"+kind, bundle{b}, bundle{a})...)
	}
	if m.size == 8 {
		return interleave("PD", in[0], in[1])
	}
	upper, lower := interleave("PS", in[0], in[1]), interleave("PS", in[2], in[3])
	return append(interleave("PD", upper[0], lower[0]), interleave("PD", upper[1], lower[1])...)
}

// stride holds the bytes between rows, and three times that.
type stride struct{ once, thrice reg.Register }

func (m *machine) newStride(bytes simd.Word) stride {
	s := stride{m.words[bytes], m.GP64()}
	m.LEAQ(operand.Mem{Base: s.once, Index: s.once, Scale: 2}, s.thrice)
	return s
}

func (s stride) skip(base reg.Register, rows int) operand.Mem {
	switch rows {
	case 0:
		return operand.Mem{Base: base}
	case 3:
		return operand.Mem{Base: base, Index: s.thrice, Scale: 1}
	}
	return operand.Mem{Base: base, Index: s.once, Scale: uint8(rows)}
}
