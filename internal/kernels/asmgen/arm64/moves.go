package arm64

import (
	"github.com/lockstep/lockstep/internal/kernels/asmgen/arm64/asm"
	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

// zero is the constant with no bits set.
const zero = simd.Vector(-asm.Width)

func (m *machine) Repeat(bits uint64) simd.Bundle {
	at := 2
	for at < len(m.constants) && m.constants[at] != bits {
		at += 2
	}
	if at == len(m.constants) {
		m.constants = append(m.constants, bits, bits)
	}
	return simd.Bundle{simd.Vector(-8 * at)}
}

func (m *machine) pool() asm.X {
	if m.constantsAt == 0 {
		m.constantsAt = m.f.X()
		m.f.MoveFirst(m.constantsAt, "$constants<>(SB)")
	}
	return m.constantsAt
}

// copyOf returns a register that may be overwritten. The copy costs nothing if
// the original is not read again.
func (m *machine) copyOf(v simd.Vector) asm.V {
	d := m.f.V()
	if v < 0 {
		m.f.Access(asm.Load, asm.Width, d, m.pool(), -int(v))
	} else {
		m.f.CopyVector(d, asm.V(v))
	}
	return d
}

func (m *machine) registers(b simd.Bundle) (vectors []asm.V) {
	for _, v := range b {
		if v < 0 {
			v = simd.Vector(m.copyOf(v))
		}
		vectors = append(vectors, asm.V(v))
	}
	return vectors
}

func bundle(vectors ...asm.V) (b simd.Bundle) {
	for _, v := range vectors {
		b = append(b, simd.Vector(v))
	}
	return b
}

func (m *machine) Hold(b simd.Bundle) simd.Bundle { return bundle(m.registers(b)...) }

func (m *machine) access(d asm.Direction, bytes int, vectors []asm.V, at simd.Address) {
	switch {
	case len(vectors) > 1:
		m.f.AccessAll(d, vectors, m.base(at), at.Offset)
	case at.Index != 0 && at.Offset == 0:
		m.f.AccessIndexed(d, bytes, vectors[0], asm.X(at.Base), asm.X(at.Index))
	default:
		m.f.Access(d, bytes, vectors[0], m.base(at), at.Offset)
	}
}

func (m *machine) Read(from simd.Address, count int) simd.Bundle {
	vectors := make([]asm.V, count)
	for i := range vectors {
		vectors[i] = m.f.V()
	}
	m.access(asm.Load, asm.Width, vectors, from)
	return bundle(vectors...)
}

func (m *machine) Write(to simd.Address, b simd.Bundle) {
	m.access(asm.Store, asm.Width, m.registers(b), to)
}

func (m *machine) Tail(bytes simd.Word) simd.Tail {
	at := m.Difference(m.Locate(simd.Address{Base: simd.Word(m.pool()), Offset: asm.Width}), bytes)
	return simd.Tail{Bytes: bytes, Mask: m.Read(simd.Address{Base: at}, 1)}
}

func (m *machine) ReadTail(from simd.Address, tail simd.Tail) simd.Bundle {
	v := m.f.V()
	m.f.AccessPart(asm.Load, v, m.base(from), from.Offset, asm.X(tail.Bytes))
	return bundle(v)
}

func (m *machine) WriteTail(to simd.Address, b simd.Bundle, tail simd.Tail) {
	m.f.AccessPart(asm.Store, m.registers(b)[0], m.base(to), to.Offset, asm.X(tail.Bytes))
}

func (m *machine) Broadcast(from simd.Address) simd.Bundle {
	v := m.f.V()
	m.f.Broadcast(v, asm.X(m.Locate(from)))
	return bundle(v)
}

func (m *machine) WriteFirst(to simd.Address, b simd.Bundle) {
	m.access(asm.Store, m.f.Size, m.registers(b), to)
}

func (m *machine) Prefetch(at simd.Address, level int) { m.f.Prefetch(level, m.base(at), at.Offset) }

func (m *machine) Factor(path string) simd.Bundle {
	if m.f.Size == 8 {
		return m.Pattern(path)
	}
	v := m.f.V()
	m.f.MoveFloat(v, simd.Component(m.signature, path).Addr.Asm())
	return bundle(m.f.Fresh(asm.DUPS, m.f.Fresh(asm.FCVTSD, v)))
}

func (m *machine) Pattern(path string) simd.Bundle {
	v := m.f.V()
	m.f.MoveFloat(v, simd.Component(m.signature, path).Addr.Asm())
	return bundle(m.f.Fresh(asm.DUPD, v))
}

func (m *machine) Variables(b simd.Bundle, count int) (variables simd.Bundle) {
	for i := range count {
		variables = append(variables, simd.Vector(m.copyOf(b[i%len(b)])))
	}
	return variables
}

func (m *machine) Set(variables, b simd.Bundle) {
	for i, v := range m.registers(b) {
		m.f.CopyVector(asm.V(variables[i]), v)
	}
}

func (m *machine) AddTo(variables, b simd.Bundle) {
	terms := m.registers(b)
	for i, v := range m.registers(variables) {
		m.f.Do(asm.FADD, v, v, terms[i%len(terms)])
	}
}

func (m *machine) Exchange(b simd.Bundle, bytes int) simd.Bundle {
	if bytes == 8 {
		return m.each(asm.EXT8, b, b)
	}
	return m.each(asm.REV64, b)
}

func (m *machine) Transposer(toStep, fromStep simd.Word) func(to, from simd.Word) {
	walk := func(d asm.Direction, vectors []asm.V, first, step simd.Word) {
		at := asm.X(m.Locate(simd.Address{Base: first}))
		for i := range vectors {
			m.f.AccessAndStep(d, vectors[i:i+1], at, asm.X(step))
		}
	}
	return func(to, from simd.Word) {
		rows := make([]asm.V, asm.Width/m.f.Size)
		for i := range rows {
			rows[i] = m.f.V()
		}
		walk(asm.Load, rows, from, fromStep)
		walk(asm.Store, m.f.Transpose(rows), to, toStep)
	}
}
