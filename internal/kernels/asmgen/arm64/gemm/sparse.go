package gemm

import (
	"encoding/binary"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/arm64/asm"
)

// sparseVectors is the width of a sparse sweep, which the package gemm repeats.
// It makes the two loads of an entry few beside those of the panel.
const sparseVectors = 16

// sparse emits the float32 kernel that multiplies lists of entries by a panel,
// one row of the result at a time.
func (g *gen) sparse() {
	g.function("sparseNEON", "sparseSweep", 4, func() {
		const rowBytes = sparseVectors * asm.Width
		entry, counts, right, from, to := g.field("entries"), g.field("counts"), g.field("right"), g.field("from"), g.field("to")
		fromRow, toRow, ahead, aheadRows := g.field("fromRow"), g.field("toRow"), g.field("ahead"), g.field("aheadRows")
		sums, factor, lineBytes := fixed(0, sparseVectors), asm.V(sparseVectors), g.number(4*asm.Width)
		prefetch := func(level int, at asm.X, lines int) {
			for line := range lines {
				g.Prefetch(level, at, line*cacheLine)
			}
		}
		// One load brings the values of two entries, which are its odd lanes.
		addEntries := func(count int) {
			g.Access(asm.Load, 8*count, factor, entry, 0)
			for n := range count {
				at := g.X()
				g.Next("MOVWU", at, entry, 8)
				g.advanceBy(at, right)
				for i := 0; i < sparseVectors; i += 4 {
					line := fixed(sparseVectors+4+i%8, 4)
					g.AccessAndStep(asm.Load, line, at, lineBytes)
					for j, v := range line {
						g.MulAddLane(sums[i+j], v, factor, 2*n+1)
					}
				}
			}
		}
		g.repeat("row", g.field("rows"), func() {
			g.AccessAll(asm.Load, sums, from, 0)
			g.advanceBy(from, fromRow)
			prefetch(1, g.plus(from, fromRow), rowBytes/cacheLine)
			g.ComputeWith("SUBS", aheadRows, aheadRows, 1)
			g.unless("BMI", func() {
				prefetch(2, ahead, 7)
				g.advanceBy(ahead, g.field("aheadRow"))
			})
			count, pairs := g.X(), g.X()
			g.Next("MOVWU", count, counts, 4)
			g.ComputeWith("LSR", pairs, count, 1)
			g.unlessZero(pairs, func() { g.repeat("pair", pairs, func() { addEntries(2) }) })
			g.ComputeWith("AND", count, count, 1)
			g.unlessZero(count, func() { addEntries(1) })
			g.unlessZero(g.flag("relu"), func() { g.relu(sums, factor, factor+1) })
			g.AccessAll(asm.Store, sums, to, 0)
			g.advanceBy(to, toRow)
		})
	})
}

// listTable returns the constants of list: four vectors, and then, for each set
// of lanes, the order of bytes that brings those lanes to the front.
func listTable() (words []uint64) {
	var table []byte
	for _, lanes := range [][4]uint32{
		{1<<31 - 1, 1<<31 - 1, 1<<31 - 1, 1<<31 - 1}, // all but the sign
		// The sum of these, for the lanes that are kept, has the bytes of their
		// entries in its low byte, and above that the place of their order.
		{asm.Width<<8 | 8, 2*asm.Width<<8 | 8, 4*asm.Width<<8 | 8, 8*asm.Width<<8 | 8},
		{0, listStep, 2 * listStep, 3 * listStep},
		{4 * listStep, 4 * listStep, 4 * listStep, 4 * listStep},
	} {
		for _, lane := range lanes {
			table = binary.LittleEndian.AppendUint32(table, lane)
		}
	}
	for kept := range 1 << 4 {
		var order []byte
		for b := range byte(asm.Width) {
			if kept>>(b/4)&1 == 1 {
				order = append(order, b)
			}
		}
		table = append(append(table, order...), make([]byte, asm.Width-len(order))...)
	}
	for ; len(table) > 0; table = table[8:] {
		words = append(words, binary.LittleEndian.Uint64(table))
	}
	return words
}

// listStep is the bytes from one row of a sparse panel to the next.
const listStep = sparseVectors * asm.Width

// list emits the routine that writes down each row's elements other than zero,
// with their offsets. It stores whole vectors and moves on by what it keeps.
func (g *gen) list() {
	g.data("listTable", listTable())
	g.function("listEntries", "listing", 4, func() {
		const keptOffsets, keptValues, x, offsets, magnitude, weights, firstOffsets, vectorStep asm.V = 0, 1, 2, 3, 4, 5, 6, 7
		entry, counts, src, orders := g.field("entries"), g.field("counts"), g.field("src"), g.X()
		g.Move(orders, "$listTable<>(SB)")
		g.AccessAll(asm.Load, []asm.V{magnitude, weights, firstOffsets, vectorStep}, orders, 0)
		g.advance(orders, 4*asm.Width)
		keep := func() {
			kept, place, order := g.X(), g.X(), g.V()
			g.FirstLane(kept, g.Fresh(asm.ADDV, g.Fresh(asm.AND, g.Fresh(asm.CMTST, x, magnitude), weights)))
			g.ComputeWith("LSR", place, kept, 8)
			g.AccessIndexed(asm.Load, asm.Width, order, orders, place)
			g.Do(asm.TBL, keptOffsets, offsets, order)
			g.Do(asm.TBL, keptValues, x, order)
			g.StoreInterleaved(keptOffsets, keptValues, entry)
			g.AddAs(entry, entry, kept, ".UXTB")
			g.Do(asm.ADD, offsets, offsets, vectorStep)
		}
		whole, lastBytes, width := g.field("bytes"), g.X(), g.number(asm.Width)
		g.ComputeWith("AND", lastBytes, whole, asm.Width-1)
		g.ComputeWith("LSR", whole, whole, 4)
		g.repeat("row", g.field("rows"), func() {
			first, at, vectors := g.copyOf(entry), g.copyOf(src), g.copyOf(whole)
			g.CopyVector(offsets, firstOffsets)
			g.unlessZero(vectors, func() {
				g.repeat("vector", vectors, func() {
					g.AccessAndStep(asm.Load, []asm.V{x}, at, width)
					keep()
				})
			})
			g.unlessZero(lastBytes, func() {
				g.AccessPart(asm.Load, x, at, 0, lastBytes)
				keep()
			})
			g.Compute("SUB", first, entry, first)
			g.ComputeWith("LSR", first, first, 3)
			g.Put("MOVW", first, "0", counts)
			g.advance(counts, 4)
			g.advanceBy(src, g.field("srcRow"))
		})
	})
}
