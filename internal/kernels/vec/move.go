package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/prim"
)

// View is a matrix with any steps, in bytes, between rows and between columns.
type View struct {
	At               unsafe.Pointer
	RowStep, ColStep int
}

func (v View) tile() Tile { return Tile{v.At, v.RowStep} }

func (v View) transposed() View { return View{v.At, v.ColStep, v.RowStep} }

func (v View) from(row, col int) View {
	return View{unsafe.Add(v.At, row*v.RowStep+col*v.ColStep), v.RowStep, v.ColStep}
}

// Move copies src to dst, or adds it. The two are the same view or disjoint.
func (s *Set) Move(dst, src View, rows, cols int, add bool) {
	if cols == 1 || rows > 1 && dst.ColStep != s.size && dst.RowStep == s.size {
		dst, src, rows, cols = dst.transposed(), src.transposed(), cols, rows
	}
	if dst.RowStep == cols*dst.ColStep && src.RowStep == cols*src.ColStep {
		rows, cols = 1, rows*cols
	}
	switch {
	case dst.ColStep != s.size || cols == 1:
		s.strided(dst, src, rows, cols, add)
	case src.ColStep == s.size || src.ColStep == 0:
		form := Form(0)
		if src.ColStep == 0 {
			form = ScalarA
		}
		if add {
			s.ops[prim.Add][form<<1](dst.tile(), dst.tile(), src.tile(), Tile{}, rows, cols)
		} else {
			s.ops[Copy][form](dst.tile(), src.tile(), Tile{}, Tile{}, rows, cols)
		}
	case src.RowStep == s.size && !add && s.transpose != nil:
		s.moveTransposed(dst, src, rows, cols)
	default:
		s.strided(dst, src, rows, cols, add)
	}
}

func (s *Set) moveTransposed(dst, src View, rows, cols int) {
	block := transposeBytes / s.size
	if rows < block || cols < block {
		s.strided(dst, src, rows, cols, false)
		return
	}
	// Ragged edges are covered by blocks that overlap their neighbours.
	for row := 0; row < rows; {
		height := max((rows-row)&-block, block)
		row = min(row, rows-height)
		for col := 0; col < cols; {
			width := max((cols-col)&-block, block)
			col = min(col, cols-width)
			s.transpose(dst.from(row, col).tile(), src.from(row, col).transposed().tile(), height, width)
			col += width
		}
		row += height
	}
}

func moveStrided[T Float](dst, src View, rows, cols int, add bool) {
	if cols < rows && cols < 8 {
		dst, src, rows, cols = dst.transposed(), src.transposed(), cols, rows
	}
	for row := range rows {
		to, from := dst.from(row, 0).At, src.from(row, 0).At
		if add {
			for col := range cols {
				*(*T)(unsafe.Add(to, col*dst.ColStep)) += *(*T)(unsafe.Add(from, col*src.ColStep))
			}
			continue
		}
		for col := range cols {
			*(*T)(unsafe.Add(to, col*dst.ColStep)) = *(*T)(unsafe.Add(from, col*src.ColStep))
		}
	}
}
