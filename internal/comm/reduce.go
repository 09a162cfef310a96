package comm

import (
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
)

// tile is how many elements are reduced at a time where that takes scratch space.
const tile = 1024

// reduction says what a fold computes.
type reduction struct {
	op      Op
	elem    Elem
	divisor int // of a sum
	// continues says that the first source is a partial result, and partial that
	// the destination is one. For 16-bit elements those are float32.
	continues, partial bool
}

// reducer combines sources in order, and allocates only while it warms up.
// The destination may be one of the sources.
type reducer struct {
	float32s [][]float32
	float64s [][]float64
	total    [tile]int64 // a tile of the widest element
	next     [tile]float32
}

func (r *reducer) reduce(dst []byte, srcs [][]byte, how reduction) {
	scratch := prim.Bytes(r.total[:])
	switch how.elem {
	case Float32:
		reduceFloats(dst, srcs, how, &r.float32s, scratch)
	case Float64:
		reduceFloats(dst, srcs, how, &r.float64s, scratch)
	case Float16:
		r.reduceHalves(dst, srcs, how, vec.FromFloat16, vec.ToFloat16)
	case BFloat16:
		r.reduceHalves(dst, srcs, how, vec.FromBFloat16, vec.ToBFloat16)
	case Int32:
		reduceByTile[int32](dst, srcs, how.op, scratch)
	case Int64:
		reduceByTile[int64](dst, srcs, how.op, scratch)
	case Uint8:
		reduceByTile[uint8](dst, srcs, how.op, scratch)
	}
}

func reduceFloats[T float32 | float64](dst []byte, srcs [][]byte, how reduction, views *[][]T, scratch []byte) {
	if how.op == Max || how.op == Min {
		reduceByTile[T](dst, srcs, how.op, scratch)
		return
	}
	*views = (*views)[:0]
	for _, src := range srcs {
		*views = append(*views, prim.As[T](src[:len(dst)]))
	}
	vec.SumInOrder(prim.As[T](dst), *views, 1/T(how.divisor))
	clear(*views)
}

type number interface {
	float32 | float64 | int32 | int64 | uint8
}

func reduceByTile[T number](dst []byte, srcs [][]byte, op Op, scratch []byte) {
	out := prim.As[T](dst)
	for at := 0; at < len(out); at += tile {
		total := prim.As[T](scratch)[:min(tile, len(out)-at)]
		copy(total, prim.As[T](srcs[0])[at:])
		for _, src := range srcs[1:] {
			combine(total, prim.As[T](src)[at:], op)
		}
		copy(out[at:], total)
	}
}

// combine folds next into total. A NaN on either side wins a Max or a Min.
func combine[T number](total, next []T, op Op) {
	next = next[:len(total)]
	switch op {
	case Max:
		for i, x := range next {
			total[i] = max(total[i], x)
		}
	case Min:
		for i, x := range next {
			total[i] = min(total[i], x)
		}
	default:
		for i, x := range next {
			total[i] += x
		}
	}
}

func (r *reducer) reduceHalves(dst []byte, srcs [][]byte, how reduction, widen func([]float32, []uint16), narrow func([]uint16, []float32)) {
	elements := len(dst) / 2
	if how.partial {
		elements /= 2
	}
	for at := 0; at < elements; at += tile {
		n := min(tile, elements-at)
		total, next := prim.As[float32](prim.Bytes(r.total[:]))[:n], r.next[:n]
		if how.continues {
			copy(total, prim.As[float32](srcs[0])[at:])
		} else {
			widen(total, prim.As[uint16](srcs[0])[at:at+n])
		}
		for i := 1; i < len(srcs); i++ {
			widen(next, prim.As[uint16](srcs[i])[at:at+n])
			if how.op == Max || how.op == Min {
				combine(total, next, how.op)
				continue
			}
			scale := float32(1)
			if i == len(srcs)-1 {
				scale /= float32(how.divisor)
			}
			r.float32s = append(r.float32s[:0], total, next)
			vec.SumInOrder(total, r.float32s, scale)
		}
		if how.partial {
			copy(prim.As[float32](dst)[at:], total)
		} else {
			narrow(prim.As[uint16](dst)[at:at+n], total)
		}
	}
}
