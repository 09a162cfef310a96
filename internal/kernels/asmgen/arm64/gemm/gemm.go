// Package gemm writes the matrix kernels for NEON.
package gemm

import (
	"errors"
	"fmt"
	"strings"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/arm64/asm"
)

// Files maps the name of each file to what writes it.
var Files = map[string]func() ([]byte, error){
	"tile_arm64.s":   source(func(g *gen) { g.data("zeros", make([]uint64, 8)); g.tiles(4); g.tiles(8) }),
	"sparse_arm64.s": source(func(g *gen) { g.list(); g.sparse() }),
	"pack_arm64.s":   source(func(g *gen) { g.transpose(4); g.transpose(8); g.copyPanels() }),
}

const cacheLine = 64

// gen writes kernels, which each take a pointer to a struct of the package gemm.
type gen struct {
	*asm.Function
	structName string
	argument   asm.X
	labels     int

	text strings.Builder
	err  error
}

func source(emit func(*gen)) func() ([]byte, error) {
	return func() ([]byte, error) {
		g := new(gen)
		emit(g)
		return []byte(asm.Header + "#include \"go_asm.h\"\n" + g.text.String()), g.err
	}
}

func (g *gen) function(name, structName string, size int, body func()) {
	g.Function, g.structName, g.labels = asm.NewFunction(size), structName, 0
	g.argument = g.X()
	g.Move(g.argument, "args+0(FP)")
	body()
	g.Return()
	text, err := g.Text(name, 8)
	g.err = errors.Join(g.err, err)
	fmt.Fprintf(&g.text, "\n// func %s(args *%s)\n%s", name, structName, text)
}

func (g *gen) data(name string, words []uint64) { g.text.WriteString("\n" + asm.Data(name, words)) }

// offset is that of a field of the kernel's struct, by its name in go_asm.h.
func (g *gen) offset(name string) string { return g.structName + "_" + name }

// field loads a word of the kernel's struct.
func (g *gen) field(name string) asm.X {
	x := g.X()
	g.Get("MOVD", x, g.offset(name), g.argument)
	return x
}

func (g *gen) flag(name string) asm.X {
	x := g.X()
	g.Get("MOVBU", x, g.offset(name), g.argument)
	return x
}

func (g *gen) number(n int) asm.X {
	x := g.X()
	g.Move(x, fmt.Sprint("$", n))
	return x
}

func (g *gen) copyOf(n asm.X) asm.X {
	x := g.X()
	g.Copy(x, n)
	return x
}

func (g *gen) plus(n, m asm.X) asm.X {
	x := g.X()
	g.Compute("ADD", x, n, m)
	return x
}

func (g *gen) advance(x asm.X, bytes int) { g.ComputeWith("ADD", x, x, bytes) }

func (g *gen) advanceBy(x, bytes asm.X) { g.Compute("ADD", x, x, bytes) }

// fixed returns some of the processor's vector registers, in order.
func fixed(first, count int) (vectors []asm.V) {
	for i := range count {
		vectors = append(vectors, asm.V(first+i))
	}
	return vectors
}

func (g *gen) label(name string) string {
	g.labels++
	return fmt.Sprint(name, g.labels)
}

// here places a new label.
func (g *gen) here(name string) string {
	label := g.label(name)
	g.Place(label)
	return label
}

// unless emits a body that the given branch on the flags skips.
func (g *gen) unless(branch string, body func()) {
	skip := g.label("skip")
	g.Branch(branch, skip)
	body()
	g.Place(skip)
}

func (g *gen) unlessZero(x asm.X, body func()) {
	skip := g.label("skip")
	g.BranchOn("CBZ", x, skip)
	body()
	g.Place(skip)
}

// either emits body for both truths of a word, and runs the one that holds.
func (g *gen) either(x asm.X, body func(holds bool)) {
	done := g.label("done")
	g.unlessZero(x, func() {
		body(true)
		g.Branch("B", done)
	})
	body(false)
	g.Place(done)
}

// repeat runs body count times, and at least once.
func (g *gen) repeat(name string, count asm.X, body func()) {
	again := g.here(name)
	body()
	g.ComputeWith("SUBS", count, count, 1)
	g.Branch("BGT", again)
}

// choose runs body(n) for the value n, from 1 to most, of a field, and returns.
func (g *gen) choose(field string, most int, body func(n int)) {
	count := g.field(field)
	for n := most; n > 1; n-- {
		g.CompareWith(count, n)
		g.unless("BNE", func() {
			body(n)
			g.Return()
		})
	}
	body(1)
}

// accessRow moves adjacent vectors. If partial, the last has only lastBytes.
func (g *gen) accessRow(d asm.Direction, vectors []asm.V, at asm.X, partial bool, lastBytes asm.X) {
	if !partial {
		g.AccessAll(d, vectors, at, 0)
		return
	}
	last := len(vectors) - 1
	g.AccessAll(d, vectors[:last], at, 0)
	g.AccessPart(d, vectors[last], at, last*asm.Width, lastBytes)
}

// relu replaces each sum with -0 where it is below zero, and else its magnitude.
func (g *gen) relu(sums []asm.V, negativeZero, mask asm.V) {
	g.Zero(negativeZero)
	g.Do(asm.FNEG, negativeZero, negativeZero)
	for _, v := range sums {
		g.Do(asm.FCMGT, mask, negativeZero, v)
		g.Do(asm.BIC, v, v, negativeZero)
		g.Do(asm.BIT, v, negativeZero, mask)
	}
}
