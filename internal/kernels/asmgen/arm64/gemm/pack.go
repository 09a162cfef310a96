package gemm

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/arm64/asm"
)

// copyPanels emits the function that deals each row of a matrix out to panels.
// It moves both float types as float32.
func (g *gen) copyPanels() {
	g.function("copyPanels", "panelCopy", 4, func() {
		srcRow, dstRow, srcStep, dstStep := g.field("src"), g.field("dst"), g.field("srcRow"), g.field("dstRow")
		width, dstNext, lastBytes, ahead := g.field("width"), g.field("dstNext"), g.X(), g.X()
		g.ComputeWith("AND", lastBytes, width, asm.Width-1)
		g.ComputeWith("LSL", ahead, srcStep, 2)
		g.choose("vectors", tileVectors, func(count int) {
			g.either(lastBytes, func(partial bool) {
				g.repeat("row", g.field("rows"), func() {
					src, dst, vectors := g.copyOf(srcRow), g.copyOf(dstRow), fixed(0, count)
					g.repeat("panel", g.field("panels"), func() {
						g.Prefetch(1, g.plus(src, ahead), 0)
						g.accessRow(asm.Load, vectors, src, partial, lastBytes)
						g.AccessAndStep(asm.Store, vectors, dst, dstNext)
						g.advanceBy(src, width)
					})
					g.advanceBy(srcRow, srcStep)
					g.advanceBy(dstRow, dstStep)
				})
			})
		})
	})
}

// transpose emits the function that turns up to a vector's worth of rows into
// the columns of a panel. Missing rows repeat the last one.
func (g *gen) transpose(size int) {
	g.function(fmt.Sprint("transposeF", 8*size), "transposition", size, func() {
		lanes, rows := asm.Width/size, []asm.X{g.field("src")}
		for i := 1; i < lanes; i++ {
			next := g.plus(rows[i-1], g.field("srcRow"))
			g.CompareWith(g.field("rows"), i)
			g.Select("LE", next, rows[i-1], next)
			rows = append(rows, next)
		}
		dstRow := g.field("dstRow")
		block := func(offset, dst asm.X) {
			square := fixed(0, lanes)
			for i, row := range rows {
				g.AccessIndexed(asm.Load, asm.Width, square[i], row, offset)
			}
			for _, v := range g.Transpose(square) {
				g.AccessAndStep(asm.Store, []asm.V{v}, dst, dstRow)
			}
		}
		lastRow, last := g.field("depth"), g.number(size)
		g.advance(lastRow, -lanes)
		g.Compute("MUL", last, last, lastRow)
		offset, dst := g.number(0), g.field("dst")
		loop := g.here("block")
		block(offset, dst)
		g.advance(offset, asm.Width)
		g.Compare(offset, last)
		g.Branch("BLT", loop)

		g.Comment("The last block ends with the rows, and may overlap the one before.")
		g.Compute("MUL", lastRow, lastRow, dstRow)
		block(last, g.plus(g.field("dst"), lastRow))
	})
}
