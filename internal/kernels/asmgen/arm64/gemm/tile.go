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
			t.prefetchOutput(t.plus(outRow, column))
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

func (t tile) prefetchOutput(at asm.X) {
	step := t.field("outRow")
	for row := 0; row < t.height; row += 2 {
		if row > 0 {
			t.AddAs(at, at, step, "<<1")
		}
		t.Prefetch(1, at, 0)
		if row+1 < t.height {
			t.PrefetchIndexed(1, at, step)
		}
	}
}

func (t tile) multiply(panel asm.X) {
	// Loads clear the sums, since moves would take the multiply-add units' turns on an N1.
	zeros := t.X()
	t.Move(zeros, "$zeros<>(SB)")
	for row := range t.height {
		t.AccessList(asm.Load, t.sums(row), zeros)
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
		if t.height > tileRows/2 {
			t.ifInterleaved(func() {
				t.unrolled("interleaved", func() { t.listedSteps(true) })
				t.Branch("B", rest)
			})
		}
		t.unrolled("scattered", func() { t.listedSteps(false) })
		t.Place(rest)
	})
	left := t.field("depth")
	t.ComputeWith("AND", left, left, unroll-1)
	t.unlessZero(left, func() {
		t.repeat("single", left, func() {
			offset := t.X()
			t.Next("MOVD", offset, t.step, 8)
			t.anyStep(offset, false)
		})
	})
}

// unrolled loops over steps, and meanwhile moves a cursor through the rows of the
// memory that is needed next.
func (t tile) unrolled(name string, steps func()) {
	loop, wrap, done := t.label(name), t.label("wrap"), t.label("done")
	if t.height == tileRows && t.width == tileVectors {
		// The usual tile has a leaner loop for when there is nothing to fetch.
		t.BranchOn("CBNZ", t.aheadPace, loop)
		lean := t.here("lean")
		steps()
		t.advance(t.step, 8*unroll)
		t.Compare(t.step, t.unrolledEnd)
		t.Branch("BNE", lean)
		t.Branch("B", done)
	}
	t.Place(loop)
	steps()
	t.Prefetch(2, t.ahead, 0)
	t.PrefetchIndexed(2, t.ahead, t.aheadPace)
	t.AddAs(t.ahead, t.ahead, t.aheadPace, "<<1")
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

// ifInterleaved emits a body for a tile whose rows each start an element after the
// one before, as those of a transposed or packed operand do.
func (t tile) ifInterleaved(body func()) {
	apart := t.label("apart")
	for row := 1; row < t.height; row++ {
		distance := t.X()
		t.Compute("SUB", distance, t.rows[row], t.rows[row-1])
		t.CompareWith(distance, t.Size)
		t.Branch("BNE", apart)
	}
	body()
	t.Place(apart)
}

// listedSteps is a turn that reads its steps from the table.
func (t tile) listedSteps(interleaved bool) {
	for i := 0; i < unroll; i += 2 {
		first, second := t.X(), t.X()
		t.GetPair(first, second, 8*i, t.step)
		t.anyStep(first, interleaved)
		t.anyStep(second, interleaved)
	}
}

// anyStep is one step with any strides. A load serves one row, or if they are
// interleaved, as many as it can without reading past the last.
func (t tile) anyStep(offset asm.X, interleaved bool) {
	right := fixed(spare, t.width)
	t.AccessAndStep(asm.Load, right, t.right, t.rightStep)
	for row, load := 0, 0; row < t.height; load++ {
		elements, count := asm.V(spare+tileVectors+load%4), 1
		for interleaved && 2*count*t.Size <= asm.Width && row+2*count <= t.height {
			count *= 2
		}
		t.AccessIndexed(asm.Load, count*t.Size, elements, t.rows[row], offset)
		for lane := range count {
			for col, sum := range t.sums(row + lane) {
				t.MulAddLane(sum, right[col], elements, lane)
			}
		}
		row += count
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
	terms := fixed(spare, t.width)
	addTerms := func(row int) {
		for col, sum := range t.sums(row) {
			t.Do(asm.FADD, sum, sum, terms[col])
		}
	}
	// The two widths have code of their own, since a partial vector takes branches.
	t.either(t.flag("partial"), func(partial bool) {
		step, lastBytes := t.field("outRow"), asm.X(0)
		if partial && t.Size == 4 {
			lastBytes = t.field("lanes")
			t.ComputeWith("LSL", lastBytes, lastBytes, 2)
		}
		moveRow := func(d asm.Direction, vectors []asm.V, at asm.X) {
			if partial {
				t.accessRow(d, vectors, at, true, lastBytes)
				t.advanceBy(at, step)
			} else {
				t.AccessAndStep(d, vectors, at, step)
			}
		}
		t.unlessZero(t.flag("add"), func() {
			at := t.plus(outRow, column)
			for row := range t.height {
				moveRow(asm.Load, terms, at)
				addTerms(row)
			}
		})
		bias := t.field("bias")
		t.unlessZero(bias, func() {
			t.advanceBy(bias, column)
			t.accessRow(asm.Load, terms, bias, partial, lastBytes)
			for row := range t.height {
				addTerms(row)
			}
		})
		t.unlessZero(t.flag("relu"), func() { t.relu(fixed(0, t.height*t.width), spare, spare+1) })
		at := t.plus(outRow, column)
		for row := range t.height {
			moveRow(asm.Store, t.sums(row), at)
		}
	})
}
