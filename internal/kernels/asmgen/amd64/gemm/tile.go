package gemm

import (
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// unroll is the steps in a turn of the inner loop; gemm.unrolledSteps repeats it.
const unroll = 8

var (
	rowPointers = []reg.Register{reg.R8, reg.R9, reg.R10, reg.R11, reg.R12, reg.R13, reg.R14, reg.R15}
	stepOffset  = reg.RAX // also the spare register outside the inner loop
	stepTable   = reg.RSI
	right       = reg.RBX
	rightStep   = reg.RBP
	ahead       = reg.RDX
	aheadPace   = reg.RCX // spare outside the inner loop
)

// tile emits the kernel for one size of tile.
type tile struct {
	*gen
	height, width int // in rows and vectors
	frame
}

// frame holds the state of the loops around a tile.
type frame struct {
	rowTable, tilesLeft, outRow, panel, panelAt, column, unrolledEnd, end Mem
}

// tiles emits the function that runs a sweep, with a kernel for every size of tile.
func (g *gen) tiles() {
	g.function("sweep"+g.suffix(), "sweep")
	var f frame
	for _, local := range []*Mem{&f.rowTable, &f.tilesLeft, &f.outRow, &f.panel, &f.panelAt, &f.column, &f.unrolledEnd, &f.end} {
		*local = g.AllocLocal(8)
	}
	g.move(g.field("rows"), f.rowTable)
	g.move(g.field("tiles"), f.tilesLeft)
	g.move(g.field("out"), f.outRow)
	g.MOVQ(g.field("steps"), stepTable)
	g.MOVQ(g.field("depth"), reg.RCX)
	g.LEAQ(Mem{Base: stepTable, Index: reg.RCX, Scale: 8}, reg.RAX)
	g.MOVQ(reg.RAX, f.end)
	g.ANDQ(I8(-unroll), reg.RCX)
	g.LEAQ(Mem{Base: stepTable, Index: reg.RCX, Scale: 8}, reg.RAX)
	g.MOVQ(reg.RAX, f.unrolledEnd)
	g.MOVQ(g.field("rightStep"), rightStep)
	g.MOVQ(g.field("aheadAt"), ahead)
	g.choose(g.field("vectors"), g.vectors, func(width int) {
		g.choose(g.field("height"), g.tallest(width), func(height int) {
			tile{g, height, width, f}.sweep()
		})
	})
}

func (t tile) sum(row, col int) Op { return t.vector(row*t.width + col) }

// spare returns one of the registers that never hold sums.
func (t tile) spare(i int) Op { return t.vector(t.sums + i) }

func (t tile) eachSum(body func(v Op)) {
	for i := range t.height * t.width {
		body(t.vector(i))
	}
}

// sweep goes along each row of tiles, so that the left operand stays in L1.
func (t tile) sweep() {
	t.Commentf("%d rows by %d vectors", t.height, t.width)
	eachRow := t.here("row")
	t.MOVQ(t.rowTable, reg.RAX)
	t.MOVQ(t.field("left"), reg.RCX)
	for row, pointer := range rowPointers[:t.height] {
		t.MOVQ(Mem{Base: reg.RAX, Disp: 8 * row}, pointer)
		t.ADDQ(reg.RCX, pointer)
	}
	t.ADDQ(U8(8*t.height), t.rowTable)
	t.move(t.field("right"), t.panelAt)
	t.MOVQ(U32(0), t.panel)
	t.MOVQ(U32(0), t.column)

	eachPanel := t.here("panel")
	t.prefetchOutput()
	t.multiply()
	t.epilogue()
	t.MOVQ(t.field("rightNext"), reg.RAX)
	t.ADDQ(reg.RAX, t.panelAt)
	t.ADDQ(U32(t.width*t.bytes), t.column)
	t.MOVQ(t.panel, reg.RAX)
	t.INCQ(reg.RAX)
	t.MOVQ(reg.RAX, t.panel)
	t.CMPQ(reg.RAX, t.field("panels"))
	t.JLT(eachPanel)

	t.IMUL3Q(U8(t.height), t.field("outRow"), reg.RAX)
	t.ADDQ(reg.RAX, t.outRow)
	t.DECQ(t.tilesLeft)
	t.JNZ(eachRow)
	t.MOVQ(ahead, t.field("aheadAt"))
	t.finish()
}

// eachOutputRow calls body with the address of each row of the tile's output.
func (t tile) eachOutputRow(body func(row int, at Mem)) {
	t.MOVQ(t.outRow, reg.RBX)
	t.ADDQ(t.column, reg.RBX)
	t.MOVQ(t.field("outRow"), reg.RCX)
	for row := range t.height {
		if row > 0 {
			t.ADDQ(reg.RCX, reg.RBX)
		}
		body(row, Mem{Base: reg.RBX})
	}
}

func (t tile) prefetchOutput() {
	t.eachOutputRow(func(_ int, at Mem) {
		for end := t.width * t.bytes; end > 0; end -= cacheLine {
			t.PREFETCHT0(at.Offset(end - 1))
		}
	})
}

func (t tile) multiply() {
	t.eachSum(t.zero)
	t.MOVQ(t.panelAt, right)
	t.MOVQ(t.field("steps"), stepTable)
	rest := t.label("rest")
	t.CMPQ(stepTable, t.unrolledEnd)
	t.JEQ(rest)
	if t.height == t.tallest(t.width) && t.width > 1 {
		// The strides of a plain left operand and of a packed one.
		for _, stride := range []int{t.size, max(t.tallest(t.vectors)*t.size, avx2.bytes)} {
			t.CMPQ(t.field("leftStep"), U8(stride))
			t.unless(t.JNE, func() {
				t.unrolled(func() { t.evenSteps(stride) })
				t.JMP(rest)
			})
		}
	}
	t.unrolled(func() {
		for i := range unroll {
			t.step(i)
		}
	})
	t.place(rest)
	t.CMPQ(stepTable, t.end)
	t.unless(t.JEQ, func() {
		loop := t.here("single")
		t.step(0)
		t.ADDQ(U8(8), stepTable)
		t.CMPQ(stepTable, t.end)
		t.JNE(loop)
	})
}

// unrolled loops over steps, and meanwhile moves a cursor through the rows of the
// memory that is needed next. A core shares its decoder with its sibling thread,
// so the usual turn has few instructions and takes one branch.
func (t tile) unrolled(steps func()) {
	loop, done := t.label("unrolled"), t.label("done")
	t.MOVQ(t.field("aheadPace"), aheadPace)
	t.align()
	t.place(loop)
	steps()
	t.PREFETCHT1(Mem{Base: ahead})
	t.PREFETCHT1(Mem{Base: ahead, Index: aheadPace, Scale: 1})
	t.LEAQ(Mem{Base: ahead, Index: aheadPace, Scale: 2}, ahead)
	t.ADDQ(U8(8*unroll), stepTable)
	wrap := t.label("wrap")
	t.CMPQ(ahead, t.field("aheadEnd"))
	t.JCC(wrap)
	t.CMPQ(stepTable, t.unrolledEnd)
	t.JNE(loop)
	t.JMP(done)

	t.place(wrap)
	t.MOVQ(t.field("aheadEnd"), ahead)
	t.ADDQ(t.field("aheadRow"), ahead)
	t.MOVQ(ahead, t.field("aheadEnd"))
	t.SUBQ(t.field("aheadWidth"), ahead)
	t.CMPQ(stepTable, t.unrolledEnd)
	t.JNE(loop)
	t.place(done)
}

// step is one step with any strides.
func (t tile) step(i int) {
	t.MOVQ(Mem{Base: stepTable, Disp: 8 * i}, stepOffset)
	t.outerProduct(0, 0)
	t.ADDQ(rightStep, right)
}

// evenSteps saves two instructions in each step, since it knows both strides.
func (t tile) evenSteps(leftStride int) {
	t.MOVQ(Mem{Base: stepTable}, stepOffset)
	for i := range unroll {
		t.outerProduct(i*leftStride, i*t.width*t.bytes)
	}
	t.ADDQ(U32(unroll*t.width*t.bytes), right)
}

func (t tile) outerProduct(leftOffset, rightOffset int) {
	for col := range t.width {
		offset := rightOffset + col*t.bytes
		t.VMOVUPS(Mem{Base: right, Disp: offset}, t.spare(col))
		if t.prefetchesPanels {
			t.PREFETCHT0(Mem{Base: right, Index: rightStep, Scale: 8, Disp: offset})
		}
	}
	element := t.spare(t.width)
	for row, pointer := range rowPointers[:t.height] {
		at := Mem{Base: pointer, Index: stepOffset, Scale: 1, Disp: leftOffset}
		if t.width == 1 && t.broadcastsInPlace {
			t.multiplyAddBroadcast(at, t.spare(0), t.sum(row, 0))
			continue
		}
		t.broadcast(at, element)
		for col := range t.width {
			t.multiplyAdd(t.spare(col), element, t.sum(row, col))
		}
	}
}

func (t tile) epilogue() {
	last := t.width - 1
	t.setMask()
	t.CMPB(t.field("add"), U8(0))
	t.unless(t.JEQ, func() {
		t.eachOutputRow(func(row int, at Mem) {
			for col := range t.width {
				t.load(at.Offset(col*t.bytes), t.spare(0), col == last)
				t.add(t.spare(0), t.sum(row, col), t.sum(row, col))
			}
		})
	})
	t.MOVQ(t.field("bias"), reg.RAX)
	t.TESTQ(reg.RAX, reg.RAX)
	t.unless(t.JEQ, func() {
		t.ADDQ(t.column, reg.RAX)
		for col := range t.width {
			t.load(Mem{Base: reg.RAX, Disp: col * t.bytes}, t.spare(0), col == last)
			for row := range t.height {
				t.add(t.spare(0), t.sum(row, col), t.sum(row, col))
			}
		}
	})
	t.CMPB(t.field("relu"), U8(0))
	t.unless(t.JEQ, func() {
		t.negativeZero(t.spare(0))
		t.eachSum(func(v Op) { t.relu(v, t.spare(0), t.spare(1)) })
	})

	// Masked stores are slow on AMD's AVX2, so whole vectors do without them.
	store := func(partial bool) {
		t.eachOutputRow(func(row int, at Mem) {
			for col := range t.width {
				t.store(t.sum(row, col), at.Offset(col*t.bytes), partial && col == last)
			}
		})
	}
	stored := t.label("stored")
	t.CMPB(t.field("partial"), U8(0))
	t.unless(t.JEQ, func() {
		store(true)
		t.JMP(stored)
	})
	store(false)
	t.place(stored)
}
