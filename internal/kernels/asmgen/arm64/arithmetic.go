package arm64

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/arm64/asm"
	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// each does an instruction for every vector, into new registers.
func (m *machine) each(op asm.Op, operands ...simd.Bundle) simd.Bundle {
	return m.over(op, nil, operands...)
}

// over is each for an instruction that also reads its result's register, which
// starts as a copy of kept.
func (m *machine) over(op asm.Op, kept simd.Bundle, operands ...simd.Bundle) (results simd.Bundle) {
	count, held := len(kept), [][]asm.V{}
	for _, b := range operands {
		count, held = max(count, len(b)), append(held, m.registers(b))
	}
	for i := range count {
		var sources []asm.V
		for _, vectors := range held {
			sources = append(sources, vectors[i%len(vectors)])
		}
		d := m.f.V()
		if kept != nil {
			d = m.copyOf(kept[i%len(kept)])
		}
		m.f.Do(op, d, sources...)
		results = append(results, simd.Vector(d))
	}
	return results
}

// direct lists the ops that are one instruction on the same operands.
var direct = map[simd.Op]asm.Op{
	simd.Add: asm.FADD, simd.Sub: asm.FSUB, simd.Mul: asm.FMUL, simd.Div: asm.FDIV, simd.Sqrt: asm.FSQRT,
	simd.Floor: asm.FRINTM, simd.Ceil: asm.FRINTP, simd.Max: asm.FMAX, simd.Min: asm.FMIN, simd.AtLeast: asm.FMAX, simd.AtMost: asm.FMIN,
	simd.And: asm.AND, simd.Or: asm.ORR, simd.Xor: asm.EOR, simd.IntSub: asm.SUB, simd.ToFloat: asm.SCVTF,
	simd.Equal: asm.FCMEQ, simd.Signs: asm.CMLTZ,
}

func (m *machine) Apply(op simd.Op, operands ...simd.Bundle) simd.Bundle {
	if instruction, ok := direct[op]; ok {
		return m.each(instruction, operands...)
	}
	var x [3]simd.Bundle
	copy(x[:], operands)
	a, b, c := x[0], x[1], x[2]
	switch op {
	case simd.Larger:
		return m.over(asm.BIT, b, a, m.each(asm.FCMGT, a, b))
	case simd.Smaller:
		return m.over(asm.BIT, b, a, m.each(asm.FCMGT, b, a))
	case simd.MulAdd, simd.Horner, simd.Accumulate:
		return m.over(asm.FMLA, c, a, b)
	case simd.MulSub:
		return m.over(asm.FMLA, m.each(asm.FNEG, c), a, b)
	case simd.NegMulAdd, simd.Deduct:
		return m.over(asm.FMLS, c, a, b)
	case simd.Clear:
		return m.each(asm.BIC, b, a)
	case simd.Less:
		return m.each(asm.FCMGT, b, a)
	case simd.LessEq:
		return m.each(asm.FCMGE, b, a)
	case simd.NotEqual:
		return m.each(asm.MVN, m.each(asm.FCMEQ, a, b))
	case simd.IsNaN:
		return m.each(asm.MVN, m.each(asm.FCMEQ, a, a))
	case simd.Choose:
		return m.choose(a, b, c)
	}
	panic(fmt.Sprint("arm64: no op ", op))
}

func (m *machine) choose(mask, yes, no simd.Bundle) simd.Bundle {
	switch zero {
	case no[0]:
		return m.each(asm.AND, yes, mask)
	case yes[0]:
		return m.each(asm.BIC, no, mask)
	}
	return m.over(asm.BSL, mask, yes, no)
}

func (m *machine) Shift(shift simd.Shift, b simd.Bundle, bits int) simd.Bundle {
	return m.each([]func(int) asm.Op{simd.Left: asm.SHL, simd.Right: asm.USHR, simd.RightSigned: asm.SSHR}[shift](bits), b)
}

func (m *machine) Convert(conversion simd.Conversion, to, from simd.Address) {
	const halves, singles = 2 * simd.ConversionBlock / asm.Width, 4 * simd.ConversionBlock / asm.Width
	widen := func(low, high asm.Op) {
		x := m.Read(from, halves)
		lows, highs := m.each(low, x), m.each(high, x)
		m.Write(to, simd.Bundle{lows[0], highs[0], lows[1], highs[1]})
	}
	pattern := func(bits uint64) simd.Bundle { return m.Repeat(bits<<32 | bits) }
	switch conversion {
	case simd.FromFloat16:
		widen(asm.FCVTL, asm.FCVTL2)
	case simd.FromBFloat16:
		widen(asm.SHLL, asm.SHLL2)
	case simd.ToFloat16:
		x := m.Read(from, singles)
		m.Write(to, m.over(asm.FCVTN2, m.each(asm.FCVTN, simd.Bundle{x[0], x[2]}), simd.Bundle{x[1], x[3]}))
	case simd.ToBFloat16:
		const quiet = 0x40_0000
		x := m.Read(from, singles)
		odd := m.each(asm.AND, m.each(asm.USHR(16), x), pattern(1))
		rounded := m.each(asm.ADD, m.each(asm.ADD, x, pattern(0x7FFF)), odd)
		y := m.choose(m.each(asm.FCMEQ, x, x), rounded, m.each(asm.ORR, x, pattern(quiet)))
		m.Write(to, m.each(asm.UZP2H, simd.Bundle{y[0], y[2]}, simd.Bundle{y[1], y[3]}))
	}
}
