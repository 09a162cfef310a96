package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// window is the part of a row that one turn of a loop works on.
type window struct {
	*gen
	offset  reg.Register // in bytes
	vectors int
	tail    bundle // the mask of a partial vector, or nil
}

// length loads an argument that counts elements, as bytes.
func (g *gen) length(path string) reg.GPVirtual {
	bytes := g.word(path)
	g.SHLQ(g.sizeShift(), bytes)
	return bytes
}

// sweep runs body along a row: on unroll vectors at a time, then on single
// ones, then on a partial one, so that every element gets the same arithmetic.
func (g *gen) sweep(bytes reg.Register, unroll int, body func(w window)) {
	offset, done := g.GP64(), g.newLabel("done")
	g.XORQ(offset, offset)
	steps := []int{unroll, 1}
	if unroll == 1 {
		steps = steps[:1]
	}
	for _, vectors := range steps {
		limit, rest := g.GP64(), g.newLabel("rest")
		g.LEAQ(operand.Mem{Base: bytes, Disp: -vectors * g.width}, limit)
		g.CMPQ(offset, limit)
		g.JG(rest)
		loop := g.here("loop")
		body(window{gen: g, offset: offset, vectors: vectors})
		g.ADDQ(operand.U32(vectors*g.width), offset)
		g.CMPQ(offset, limit)
		g.JLE(loop)
		g.Label(string(rest))
		g.CMPQ(offset, bytes)
		g.JEQ(done)
	}
	left := g.GP64()
	g.MOVQ(bytes, left)
	g.SUBQ(offset, left)
	body(window{gen: g, offset: offset, vectors: 1, tail: g.firstBytes(left)})
	g.Label(string(done))
}

// fold combines what body gives for each window of a row into every element of
// one vector.
func (g *gen) fold(bytes reg.Register, identity float64, combine func(a, b bundle) bundle, body func(w window) bundle) bundle {
	total := g.copies(g.constant(identity), 1)
	g.sweep(bytes, 4, func(w window) {
		terms := body(w)
		if w.tail != nil {
			terms = g.choose(w.tail, terms, g.constant(identity))
		}
		for len(terms) > 1 {
			terms = append(terms[2:], combine(terms[:1], terms[1:2])...)
		}
		g.emit("VMOVAPS", combine(total, terms)[0], total[0])
	})
	return g.across(total, combine)
}

func (w window) address(row reg.Register, vector int) operand.Mem {
	return operand.Mem{Base: row, Index: w.offset, Scale: 1, Disp: vector * w.width}
}

// read leaves whole vectors in memory, so use them before the row is written.
func (w window) read(row reg.Register) (vectors bundle) {
	if w.tail != nil {
		return w.loadMasked(w.address(row, 0), w.tail)
	}
	for i := range w.vectors {
		vectors = append(vectors, w.address(row, i))
	}
	return vectors
}

func (w window) write(row reg.Register, vectors bundle) {
	vectors = w.inRegisters(vectors)
	if w.tail != nil {
		w.storeMasked(w.address(row, 0), vectors[0], w.tail)
		return
	}
	for i := range w.vectors {
		w.emit("VMOVUPS", vectors.at(i), w.address(row, i))
	}
}
