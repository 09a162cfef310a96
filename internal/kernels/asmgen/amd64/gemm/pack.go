package gemm

import (
	"fmt"

	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Packing is bound by memory, so both targets share these AVX2 routines.

// copyPanels emits the function that deals each row of a matrix out to panels.
func (g *gen) copyPanels() {
	g.function("copyPanels", "panelCopy")
	srcRow, dstRow, rows := reg.R8, reg.R9, reg.R10
	src, dst, panels, srcNext, dstNext := reg.RSI, reg.RBX, reg.RCX, reg.R11, reg.R12
	srcStep := reg.RDX
	g.setMask()
	g.MOVQ(g.field("srcRow"), srcStep)
	g.MOVQ(g.field("src"), srcRow)
	g.MOVQ(g.field("dst"), dstRow)
	g.MOVQ(g.field("rows"), rows)
	g.MOVQ(g.field("width"), srcNext)
	g.MOVQ(g.field("dstNext"), dstNext)
	g.choose(g.field("vectors"), avx512.vectors*avx512.bytes/g.bytes, func(vectors int) {
		eachRow := g.here("row")
		g.MOVQ(srcRow, src)
		g.MOVQ(dstRow, dst)
		g.MOVQ(g.field("panels"), panels)
		eachPanel := g.here("panel")
		for i := range vectors {
			g.load(Mem{Base: src, Disp: i * g.bytes}, g.vector(i), i == vectors-1)
			if i*g.bytes%cacheLine == 0 {
				g.PREFETCHT0(Mem{Base: src, Index: srcStep, Scale: 4, Disp: i * g.bytes})
			}
		}
		for i := range vectors {
			g.VMOVUPS(g.vector(i), Mem{Base: dst, Disp: i * g.bytes})
		}
		g.ADDQ(srcNext, src)
		g.ADDQ(dstNext, dst)
		g.DECQ(panels)
		g.JNZ(eachPanel)
		g.ADDQ(srcStep, srcRow)
		g.ADDQ(g.field("dstRow"), dstRow)
		g.DECQ(rows)
		g.JNZ(eachRow)
		g.finish()
	})
}

// transpose emits the function that turns up to a vector's worth of rows into
// the columns of a panel. Missing rows repeat the last one.
func (g *gen) transpose() {
	g.function(fmt.Sprint("transposeF", 8*g.size), "transposition")
	const half = 16 // bytes in half a vector
	square := half / g.size
	rows := rowPointers[:2*square]
	offset, last, dst, dstRow := reg.RSI, reg.RCX, reg.RBX, reg.RDX

	g.MOVQ(g.field("src"), rows[0])
	for i := 1; i < len(rows); i++ {
		g.MOVQ(rows[i-1], rows[i])
		g.ADDQ(g.field("srcRow"), rows[i])
		g.CMPQ(g.field("rows"), U8(i))
		g.CMOVQLE(rows[i-1], rows[i])
	}
	block := func() {
		for i := range square {
			g.VMOVUPS(Mem{Base: rows[i], Index: offset, Scale: 1}, g.vector(i).AsX())
			g.VINSERTF128(U8(1), Mem{Base: rows[i+square], Index: offset, Scale: 1}, g.vector(i), g.vector(i))
		}
		for _, v := range g.transposeHalves() {
			g.VMOVUPS(v, Mem{Base: dst})
			g.ADDQ(dstRow, dst)
		}
	}
	g.MOVQ(g.field("dst"), dst)
	g.MOVQ(g.field("dstRow"), dstRow)
	g.MOVQ(g.field("depth"), last)
	g.SUBQ(U8(square), last)
	g.IMUL3Q(U8(g.size), last, last)
	g.XORQ(offset, offset)
	loop := g.here("block")
	block()
	g.ADDQ(U8(half), offset)
	g.CMPQ(offset, last)
	g.JLT(loop)

	g.Comment("The last block ends with the rows, and may overlap the one before.")
	g.MOVQ(last, offset)
	g.MOVQ(g.field("depth"), dst)
	g.SUBQ(U8(square), dst)
	g.IMULQ(dstRow, dst)
	g.ADDQ(g.field("dst"), dst)
	block()
	g.finish()
}

// transposeHalves transposes the square in each half of the first registers.
func (g *gen) transposeHalves() []Op {
	v := g.vector
	if g.size == 8 {
		g.VUNPCKLPD(v(1), v(0), v(2))
		g.VUNPCKHPD(v(1), v(0), v(3))
		return []Op{v(2), v(3)}
	}
	for i := 0; i < 4; i += 2 {
		g.VUNPCKLPS(v(i+1), v(i), v(4+i))
		g.VUNPCKHPS(v(i+1), v(i), v(5+i))
	}
	for i := range 2 {
		g.VUNPCKLPD(v(6+i), v(4+i), v(2*i))
		g.VUNPCKHPD(v(6+i), v(4+i), v(2*i+1))
	}
	return []Op{v(0), v(1), v(2), v(3)}
}
