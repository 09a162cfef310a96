package vec

import (
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/scalar"
	"github.com/lockstep/lockstep/internal/prim"
)

// line is one row of an operand. Its mask is 0 for a scalar, so that every
// index reads the first element, and otherwise has all bits set.
type line[T Float] struct {
	first unsafe.Pointer
	mask  int
}

func (l line[T]) at(i int) T { return *(*T)(unsafe.Add(l.first, i&l.mask*int(unsafe.Sizeof(T(0))))) }

func lineOf[T Float](tile Tile, row int, isScalar Form) line[T] {
	l := line[T]{first: unsafe.Add(tile.At, row*tile.Step)}
	if isScalar == 0 {
		l.mask = -1
	}
	return l
}

func portableKernel[T Float](op Op, form Form) Kernel {
	arity := op.arity()
	return func(dst, a, b, c Tile, rows, cols int) {
		for row := range rows {
			out := (*T)(unsafe.Add(dst.At, row*dst.Step))
			x := lineOf[T](a, row, form&ScalarA)
			y := x
			if arity > 1 {
				y = lineOf[T](b, row, form&ScalarB)
			}
			switch {
			case op >= RowSum:
				*out = reduceLine(op, x, y, lineOf[T](c, row, ScalarC).at(0), cols)
			case op >= MulAdd:
				combineLines(op, unsafe.Slice(out, cols), x, y, lineOf[T](c, row, form&ScalarC))
			default:
				mapLines(prim.Fn(op), unsafe.Slice(out, cols), x, y)
			}
		}
	}
}

// mapLines gives the commonest functions loops of their own, which are several
// times faster than Eval.
func mapLines[T Float](fn prim.Fn, dst []T, a, b line[T]) {
	switch fn {
	case prim.Load:
		for i := range dst {
			dst[i] = a.at(i)
		}
	case prim.Add:
		for i := range dst {
			dst[i] = a.at(i) + b.at(i)
		}
	case prim.Sub:
		for i := range dst {
			dst[i] = a.at(i) - b.at(i)
		}
	case prim.Mul:
		for i := range dst {
			dst[i] = a.at(i) * b.at(i)
		}
	case prim.Div:
		for i := range dst {
			dst[i] = a.at(i) / b.at(i)
		}
	case prim.Neg:
		for i := range dst {
			dst[i] = -a.at(i)
		}
	case prim.Abs:
		for i := range dst {
			dst[i] = T(math.Abs(float64(a.at(i))))
		}
	case prim.Sqrt:
		for i := range dst {
			dst[i] = T(math.Sqrt(float64(a.at(i))))
		}
	case prim.ReLU:
		scalar.ReLURow(dst, unsafe.Slice((*T)(a.first), len(dst)))
	case prim.ReLUGrad:
		for i := range dst {
			kept := math.Float64bits(float64(a.at(i)))>>63 - 1
			dst[i] = T(math.Float64frombits(math.Float64bits(float64(b.at(i))) & kept))
		}
	default:
		if quick := quickFunctions[fn]; quick != nil && sizeOf[T]() == 4 {
			for i := range dst {
				dst[i] = T(quick(float64(a.at(i))))
			}
			return
		}
		for i := range dst {
			dst[i] = T(fn.Eval(float64(a.at(i)), float64(b.at(i))))
		}
	}
}

//nolint:unconvert // the conversions stop Go from fusing
func combineLines[T Float](op Op, dst []T, a, b, c line[T]) {
	switch op {
	case MulAdd:
		for i := range dst {
			dst[i] = T(a.at(i)*b.at(i)) + c.at(i)
		}
	case MulSub:
		for i := range dst {
			dst[i] = T(a.at(i)*b.at(i)) - c.at(i)
		}
	case NegMulAdd:
		for i := range dst {
			dst[i] = c.at(i) - T(a.at(i)*b.at(i))
		}
	case AddMul:
		for i := range dst {
			dst[i] = (a.at(i) + b.at(i)) * c.at(i)
		}
	case SubMul:
		for i := range dst {
			dst[i] = (a.at(i) - b.at(i)) * c.at(i)
		}
	case MulMul:
		for i := range dst {
			dst[i] = a.at(i) * b.at(i) * c.at(i)
		}
	}
}

// reduceLine works in float64, so that one running total is exact enough.
func reduceLine[T Float](op Op, a, b line[T], initial T, n int) T {
	total := 0.0
	switch op {
	case RowSum:
		for i := range n {
			total += float64(a.at(i))
		}
	case RowDot:
		for i := range n {
			total += float64(T(a.at(i) * b.at(i))) //nolint:unconvert // it stops Go from fusing
		}
	case RowMax:
		total = math.Inf(-1)
		for i := range n {
			total = max(total, float64(a.at(i)))
		}
		return max(initial, T(total))
	}
	return initial + T(total)
}
