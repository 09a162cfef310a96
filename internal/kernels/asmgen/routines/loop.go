package routines

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
)

const cacheLine = 64

func (g *gen) newLabel(name string) simd.Label {
	g.labels++
	return simd.Label(fmt.Sprint(name, g.labels))
}

func (g *gen) here(name string) simd.Label {
	label := g.newLabel(name)
	g.Place(label)
	return label
}

// unlessZero runs body unless a word is 0, nil or false.
func (g *gen) unlessZero(w simd.Word, body func()) {
	skip := g.newLabel("skip")
	g.JumpIfZero(w, skip)
	body()
	g.Place(skip)
}

// repeat runs body once, and again while steps are left of count.
func (g *gen) repeat(count simd.Word, step int, body func()) {
	again := g.here("again")
	body()
	g.CountDown(count, step, again)
}

func (g *gen) copyOf(w simd.Word) simd.Word { return g.Locate(address{Base: w}) }

// window is the part of a row that one turn of a loop works on.
type window struct {
	*gen
	offset  simd.Word // in bytes
	vectors int
	tail    *simd.Tail // nil for whole vectors
}

// length loads an argument that counts elements, as bytes.
func (g *gen) length(path string) simd.Word {
	bytes := g.Argument(path)
	g.Scale(bytes, g.size)
	return bytes
}

// sweep runs body along a row: on unroll vectors at a time, then on four and on
// single ones, then on a partial one, so that every element gets the same arithmetic.
func (g *gen) sweep(bytes simd.Word, unroll int, body func(w window)) {
	offset, done := g.Zero(), g.newLabel("done")
	for _, vectors := range slices.Compact([]int{unroll, min(unroll, 4), 1}) {
		limit, rest := g.Locate(address{Base: bytes, Offset: -vectors * g.width}), g.newLabel("rest")
		g.JumpIf(offset, simd.Above, limit, rest)
		loop := g.here("loop")
		body(window{gen: g, offset: offset, vectors: vectors})
		g.Advance(offset, vectors*g.width)
		g.JumpIf(offset, simd.NotAbove, limit, loop)
		g.Place(rest)
		g.JumpIf(offset, simd.Same, bytes, done)
	}
	tail := g.Tail(g.Difference(bytes, offset))
	body(window{gen: g, offset: offset, vectors: 1, tail: &tail})
	g.Place(done)
}

// fold combines what body gives for each window of a row into every element of
// one vector.
func (g *gen) fold(bytes simd.Word, identity float64, combine simd.Op, body func(w window) bundle) bundle {
	total := g.Variables(g.constant(identity), 1)
	g.sweep(bytes, 4, func(w window) {
		terms := body(w)
		if w.tail != nil {
			terms = g.choose(w.tail.Mask, terms, g.constant(identity))
		}
		for len(terms) > 1 {
			terms = append(terms[2:], g.Apply(combine, terms[:1], terms[1:2])...)
		}
		g.Set(total, g.Apply(combine, total, terms))
	})
	return g.across(total, combine)
}

// across combines all elements of one vector, and leaves the result in each.
func (g *gen) across(v bundle, combine simd.Op) bundle {
	for bytes := g.width / 2; bytes >= g.size; bytes /= 2 {
		v = g.Apply(combine, v, g.Exchange(v, bytes))
	}
	return v
}

func (w window) in(row simd.Word) address { return address{Base: row, Index: w.offset} }

// read may leave whole vectors in memory, so use them before the row is written.
func (w window) read(row simd.Word) bundle { return w.readAt(w.in(row)) }

func (w window) write(row simd.Word, vectors bundle) { w.writeAt(w.in(row), vectors) }

func (w window) readAt(from address) bundle {
	if w.tail != nil {
		return w.ReadTail(from, *w.tail)
	}
	return w.Read(from, w.vectors)
}

func (w window) writeAt(to address, vectors bundle) {
	if w.tail != nil {
		w.WriteTail(to, vectors, *w.tail)
		return
	}
	vectors = w.Hold(vectors)
	for len(vectors) < w.vectors {
		vectors = append(vectors, vectors[0])
	}
	w.Write(to, vectors)
}
