package gemm

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/arm64/asm"
)

// The package gemm repeats these. The 24 sums of the largest tile leave eight
// registers for the operands, and take a quarter as many loads as multiply-adds.
const (
	tileRows, tileVectors = 6, 4
	spare                 = tileRows * tileVectors // the first register that holds no sum
	unroll                = 8                      // steps in a turn of the inner loop
)

// tile emits the kernel for one size of tile.
type tile struct {
	*gen
	height, width int // in rows and vectors

	rows []asm.X // the left operand's
	// step walks the table of steps, as far as unrolledEnd in whole turns.
	step, unrolledEnd, right, rightStep asm.X
	ahead, aheadEnd, aheadPace          asm.X
}

// tiles emits the function that runs a sweep, with a kernel for every size of tile.
func (g *gen) tiles(size int) {
	g.function(fmt.Sprint("sweepNEONF", 8*size), "sweep", size, func() {
		t := tile{
			gen: g, unrolledEnd: g.field("depth"), rightStep: g.field("rightStep"),
			ahead: g.field("aheadAt"), aheadEnd: g.field("aheadEnd"), aheadPace: g.field("aheadPace"),
		}
		g.ComputeWith("AND", t.unrolledEnd, t.unrolledEnd, -unroll)
		g.AddAs(t.unrolledEnd, g.field("steps"), t.unrolledEnd, "<<3")
		g.choose("vectors", tileVectors, func(width int) {
			g.choose("height", tileRows, func(height int) {
				t.height, t.width = height, width
				t.sweep()
			})
		})
	})
}

func (t tile) sums(row int) []asm.V { return fixed(row*t.width, t.width) }

// sweep goes along each row of tiles, so that the left operand stays in L1.
func (t tile) sweep() {
	t.Comment(fmt.Sprintf("%d rows by %d vectors", t.height, t.width))
	rowTable, outRow := t.field("rows"), t.field("out")
	t.repeat("row", t.field("tiles"), func() {
		left := t.field("left")
		for range t.height {
			row := t.X()
			t.Next("MOVD", row, rowTable, 8)
			t.advanceBy(row, left)
			t.rows = append(t.rows, row)
		}
		panel, column := t.field("right"), t.number(0)
		t.repeat("panel", t.field("panels"), func() {
			t.eachOutputRow(t.plus(outRow, column), func(_ int, at asm.X) { t.Prefetch(1, at, 0) })
			t.multiply(panel)
			t.epilogue(outRow, column)
			t.advanceBy(panel, t.field("rightNext"))
			t.advance(column, t.width*asm.Width)
		})
		below := t.number(t.height)
		t.Compute("MUL", below, below, t.field("outRow"))
		t.advanceBy(outRow, below)
	})
	t.Put("MOVD", t.ahead, t.offset("aheadAt"), t.argument)
	t.Put("MOVD", t.aheadEnd, t.offset("aheadEnd"), t.argument)
}

// eachOutputRow calls body with the address of each row of the tile's output.
func (t tile) eachOutputRow(first asm.X, body func(row int, at asm.X)) {
	at, step := t.copyOf(first), t.field("outRow")
	for row := range t.height {
		if row > 0 {
			t.advanceBy(at, step)
		}
		body(row, at)
	}
}

func (t tile) multiply(panel asm.X) {
	for _, v := range fixed(0, t.height*t.width) {
		t.Zero(v)
	}
	t.right, t.step = t.copyOf(panel), t.field("steps")
	t.Compare(t.step, t.unrolledEnd)
	t.unless("BEQ", func() {
		rest := t.label("rest")
		t.CompareWith(t.field("leftStep"), t.Size)
		t.unless("BNE", func() {
			offset := t.X()
			t.Get("MOVD", offset, "0", t.step)
			t.unrolled("adjacent", func() { t.adjacentSteps(offset) })
			t.Branch("B", rest)
		})
		t.unrolled("scattered", func() {
			for i := 0; i < unroll; i += 2 {
				first, second := t.X(), t.X()
				t.GetPair(first, second, 8*i, t.step)
				t.anyStep(first)
				t.anyStep(second)
			}
		})
		t.Place(rest)
	})
	left := t.field("depth")
	t.ComputeWith("AND", left, left, unroll-1)
	t.unlessZero(left, func() {
		t.repeat("single", left, func() {
			offset := t.X()
			t.Next("MOVD", offset, t.step, 8)
			t.anyStep(offset)
		})
	})
}

// unrolled loops over steps, and meanwhile moves a cursor through the rows of the
// memory that is needed next.
func (t tile) unrolled(name string, steps func()) {
	loop, wrap, done := t.label(name), t.label("wrap"), t.label("done")
	t.Align()
	t.Place(loop)
	steps()
	for range 2 {
		t.Prefetch(2, t.ahead, 0)
		t.advanceBy(t.ahead, t.aheadPace)
	}
	t.advance(t.step, 8*unroll)
	t.Compare(t.ahead, t.aheadEnd)
	t.Branch("BHS", wrap)
	t.Compare(t.step, t.unrolledEnd)
	t.Branch("BNE", loop)
	t.Branch("B", done)

	t.Place(wrap)
	t.advanceBy(t.aheadEnd, t.field("aheadRow"))
	t.Compute("SUB", t.ahead, t.aheadEnd, t.field("aheadWidth"))
	t.Compare(t.step, t.unrolledEnd)
	t.Branch("BNE", loop)
	t.Place(done)
}

// anyStep is one step with any strides, which loads each element of the left operand alone.
func (t tile) anyStep(offset asm.X) {
	right := fixed(spare, t.width)
	t.AccessAndStep(asm.Load, right, t.right, t.rightStep)
	for row, pointer := range t.rows {
		element := asm.V(spare + tileVectors + row%4)
		t.AccessIndexed(asm.Load, t.Size, element, pointer, offset)
		for col, sum := range t.sums(row) {
			t.MulAddLane(sum, right[col], element, 0)
		}
	}
}

// adjacentSteps is a turn on rows that are contiguous. One load of each row serves
// as many steps as a vector has lanes, which leaves two registers for the panel.
func (t tile) adjacentSteps(offset asm.X) {
	lanes, left := asm.Width/t.Size, fixed(spare+2, t.height)
	for step := range unroll {
		if step%lanes == 0 {
			for row, pointer := range t.rows {
				t.AccessIndexed(asm.Load, asm.Width, left[row], pointer, offset)
			}
			t.advance(offset, asm.Width)
		}
		for col := 0; col < t.width; col += 2 {
			right := fixed(spare, min(2, t.width-col))
			t.AccessAll(asm.Load, right, t.right, (step*t.width+col)*asm.Width)
			for i, v := range right {
				for row := range t.height {
					t.MulAddLane(t.sums(row)[col+i], v, left[row], step%lanes)
				}
			}
		}
	}
	t.advance(t.right, unroll*t.width*asm.Width)
}

func (t tile) epilogue(outRow, column asm.X) {
	out, terms := t.plus(outRow, column), fixed(spare, t.width)
	addTerms := func(row int) {
		for col, sum := range t.sums(row) {
			t.Do(asm.FADD, sum, sum, terms[col])
		}
	}
	// eitherWidth gives body the way to move a row of the tile, whole or partial.
	eitherWidth := func(body func(move func(d asm.Direction, vectors []asm.V, at asm.X))) {
		t.either(t.flag("partial"), func(partial bool) {
			var lastBytes asm.X
			if partial && t.Size == 4 {
				lastBytes = t.field("lanes")
				t.ComputeWith("LSL", lastBytes, lastBytes, 2)
			}
			body(func(d asm.Direction, vectors []asm.V, at asm.X) { t.accessRow(d, vectors, at, partial, lastBytes) })
		})
	}
	t.unlessZero(t.flag("add"), func() {
		eitherWidth(func(move func(asm.Direction, []asm.V, asm.X)) {
			t.eachOutputRow(out, func(row int, at asm.X) {
				move(asm.Load, terms, at)
				addTerms(row)
			})
		})
	})
	bias := t.field("bias")
	t.unlessZero(bias, func() {
		t.advanceBy(bias, column)
		eitherWidth(func(move func(asm.Direction, []asm.V, asm.X)) { move(asm.Load, terms, bias) })
		for row := range t.height {
			addTerms(row)
		}
	})
	t.unlessZero(t.flag("relu"), func() { t.relu(fixed(0, t.height*t.width), spare, spare+1) })
	eitherWidth(func(move func(asm.Direction, []asm.V, asm.X)) {
		t.eachOutputRow(out, func(row int, at asm.X) { move(asm.Store, t.sums(row), at) })
	})
}
