package gemm

import (
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// sparseVectors is the width of a sparse sweep, which the package gemm repeats:
// the fewest sums that keep two multiply-add units of latency 4 busy.
const sparseVectors = 8

// sparse emits the float32 kernel that multiplies lists of entries by a panel,
// one row of the result at a time.
func (g *gen) sparse(t target) {
	g.target, g.size = t, 4
	g.function("sparse"+g.suffix(), "sparseSweep")
	entry, end, count, rows, right := reg.RSI, reg.RDX, reg.RBX, reg.RCX, reg.R8
	from, to, ahead, aheadRows, at := reg.R9, reg.R10, reg.R11, reg.R12, reg.RAX
	factor, zero, minusZero := g.vector(sparseVectors), g.vector(sparseVectors+1), g.vector(sparseVectors+2)
	for i, name := range []string{"entries", "counts", "rows", "right", "from", "to", "ahead", "aheadRows"} {
		g.MOVQ(g.field(name), []reg.Register{entry, count, rows, right, from, to, ahead, aheadRows}[i])
	}
	g.zero(zero)
	g.broadcast(g.field("minusZero"), minusZero)
	eachSum := func(base reg.Register, emit func(place Mem, sum Op)) {
		for i := range sparseVectors {
			emit(Mem{Base: base, Disp: i * g.bytes}, g.vector(i))
		}
	}
	prefetchRow := func(base reg.Register, stride string) {
		g.MOVQ(g.field(stride), at)
		for line := range sparseVectors * g.bytes / cacheLine {
			g.PREFETCHT0(Mem{Base: base, Index: at, Scale: 2, Disp: line * cacheLine})
		}
	}

	row := g.here("row")
	eachSum(from, func(place Mem, sum Op) { g.VMOVUPS(place, sum) })
	prefetchRow(from, "fromRow")
	g.CMPQ(from, to)
	g.unless(g.JEQ, func() { prefetchRow(to, "toRow") })
	g.DECQ(aheadRows)
	g.unless(g.JS, func() {
		// That is a row of the panel or, if the operand is transposed, a column of the block.
		for line := range max(sparseVectors*g.bytes/cacheLine, 7) {
			g.PREFETCHT1(Mem{Base: ahead, Disp: line * cacheLine})
		}
		g.ADDQ(g.field("aheadRow"), ahead)
	})
	g.MOVL(Mem{Base: count}, reg.EDX)
	g.LEAQ(Mem{Base: entry, Index: end, Scale: 8}, end)
	g.CMPQ(entry, end)
	g.unless(g.JEQ, func() {
		for line := 1; line <= 3; line++ { // the next row's entries
			g.PREFETCHT0(Mem{Base: end, Disp: line * cacheLine})
		}
		g.align()
		next := g.here("entry")
		g.MOVL(Mem{Base: entry}, reg.EAX)
		g.broadcast(Mem{Base: entry, Disp: 4}, factor)
		g.ADDQ(right, at)
		g.ADDQ(U8(8), entry)
		eachSum(at, func(place Mem, sum Op) { g.multiplyAdd(place, factor, sum) })
		g.CMPQ(entry, end)
		g.JNE(next)
	})
	g.CMPB(g.field("relu"), U8(0))
	g.unless(g.JEQ, func() {
		eachSum(to, func(_ Mem, sum Op) {
			g.add(zero, sum, sum)
			g.VMAXPS(sum, minusZero, sum)
		})
	})
	eachSum(to, func(place Mem, sum Op) { g.VMOVUPS(sum, place) })
	g.ADDQ(g.field("fromRow"), from)
	g.ADDQ(g.field("toRow"), to)
	g.ADDQ(U8(4), count)
	g.DECQ(rows)
	g.JNE(row)
	g.finish()
}

// list emits the routine that writes down each row's elements other than zero,
// with their offsets. It stores whole vectors and moves on by what it keeps.
func (g *gen) list() {
	g.target, g.size = avx2, 4
	g.function("listEntries", "listing")
	entry, count, src, rows, orders, first := reg.RSI, reg.RBX, reg.R8, reg.RCX, reg.R9, reg.R10
	x, order, low, high := g.vector(0), g.vector(1), g.vector(2), g.vector(3)
	zero, base, step, vectorStep := g.vector(4), g.vector(5), g.vector(6), g.vector(7)
	for i, name := range []string{"entries", "counts", "src", "rows", "orders"} {
		g.MOVQ(g.field(name), []reg.Register{entry, count, src, rows, orders}[i])
	}
	g.setMask()
	g.zero(zero)
	g.broadcast(g.field("step"), step)
	g.broadcast(g.field("vectorStep"), vectorStep)

	row := g.here("row")
	g.MOVQ(entry, first)
	g.zero(base)
	g.eachVector(g.field("bytes"), func(masked bool) {
		at := Mem{Base: src, Index: channel, Scale: 1}
		g.load(at, x, masked)
		g.PREFETCHT0(at.Offset(listPrefetchBytes))
		g.VPADDD(x, x, order) // drops the sign
		g.VPCMPEQD(zero, order, order)
		g.VMOVMSKPS(order, reg.EAX)
		g.XORB(U8(0xff), reg.AL)
		g.VPMOVZXBD(Mem{Base: orders, Index: reg.RAX, Scale: 8}, order)
		g.VPERMPS(x, order, x)
		g.VPMULLW(step, order, order) // a vector's offsets fit 16 bits
		g.VPADDD(base, order, order)
		g.VUNPCKLPS(x, order, low)
		g.VUNPCKHPS(x, order, high)
		g.VMOVUPS(low, Mem{Base: entry})
		g.VMOVUPS(high, Mem{Base: entry, Disp: g.bytes})
		g.POPCNTL(reg.EAX, reg.EAX)
		g.LEAQ(Mem{Base: entry, Index: reg.RAX, Scale: 8}, entry)
		g.VPADDD(vectorStep, base, base)
	})
	g.MOVQ(entry, reg.RAX)
	g.SUBQ(first, reg.RAX)
	g.SHRQ(U8(3), reg.RAX)
	g.MOVL(reg.EAX, Mem{Base: count})
	g.ADDQ(U8(4), count)
	g.ADDQ(g.field("srcRow"), src)
	g.DECQ(rows)
	g.JNE(row)
	g.finish()
}

// listPrefetchBytes reaches into the row's next block of depth.
const listPrefetchBytes = 384

// channel is the bytes from the start of a row to the current vector.
var channel = reg.R11

// eachVector steps channel through a row; a last part of a vector is masked.
func (g *gen) eachVector(rowBytes Mem, body func(masked bool)) {
	g.XORQ(channel, channel)
	loop := g.here("vector")
	g.LEAQ(Mem{Base: channel, Disp: g.bytes}, reg.RAX)
	g.CMPQ(reg.RAX, rowBytes)
	g.unless(g.JGT, func() {
		body(false)
		g.ADDQ(U8(g.bytes), channel)
		g.JMP(loop)
	})
	g.CMPQ(channel, rowBytes)
	g.unless(g.JEQ, func() { body(true) })
}
