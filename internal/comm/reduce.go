package comm

import (
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
)

// tile is how many elements are reduced at a time where that takes scratch space.
const tile = 1024

// reducer combines one source per rank, in rank order, without allocating.
// The destination may be one of the sources.
type reducer struct {
	float32s [][]float32
	float64s [][]float64
	scratch  []byte // a tile of the widest element
	widened  []float32
}

func newReducer(world int) *reducer {
	return &reducer{
		float32s: make([][]float32, world),
		float64s: make([][]float64, world),
		scratch:  prim.Bytes(make([]int64, tile)),
		widened:  make([]float32, tile),
	}
}

func (r *reducer) reduce(dst []byte, srcs [][]byte, op Op, elem Elem) {
	switch elem {
	case Float32:
		reduceFloats(dst, srcs, op, r.float32s, r.scratch)
	case Float64:
		reduceFloats(dst, srcs, op, r.float64s, r.scratch)
	case Float16:
		r.reduceHalves(dst, srcs, op, vec.FromFloat16, vec.ToFloat16)
	case BFloat16:
		r.reduceHalves(dst, srcs, op, vec.FromBFloat16, vec.ToBFloat16)
	case Int32:
		reduceByTile[int32](dst, srcs, op, r.scratch)
	case Int64:
		reduceByTile[int64](dst, srcs, op, r.scratch)
	case Uint8:
		reduceByTile[uint8](dst, srcs, op, r.scratch)
	}
}

func scaleOf[T float32 | float64](op Op, world int) T {
	if op == Mean {
		return 1 / T(world)
	}
	return 1
}

func reduceFloats[T float32 | float64](dst []byte, srcs [][]byte, op Op, views [][]T, scratch []byte) {
	if op == Max || op == Min {
		reduceByTile[T](dst, srcs, op, scratch)
		return
	}
	for rank, src := range srcs {
		views[rank] = prim.As[T](src[:len(dst)])
	}
	vec.SumInOrder(prim.As[T](dst), views, scaleOf[T](op, len(srcs)))
	clear(views)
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

func (r *reducer) reduceHalves(dst []byte, srcs [][]byte, op Op, widen func([]float32, []uint16), narrow func([]uint16, []float32)) {
	out := prim.As[uint16](dst)
	for at := 0; at < len(out); at += tile {
		n := min(tile, len(out)-at)
		total, next := prim.As[float32](r.scratch)[:n], r.widened[:n]
		widen(total, prim.As[uint16](srcs[0])[at:at+n])
		for rank := 1; rank < len(srcs); rank++ {
			widen(next, prim.As[uint16](srcs[rank])[at:at+n])
			if op == Max || op == Min {
				combine(total, next, op)
				continue
			}
			scale := float32(1)
			if rank == len(srcs)-1 {
				scale = scaleOf[float32](op, len(srcs))
			}
			vec.SumInOrder(total, append(r.float32s[:0], total, next), scale)
		}
		narrow(out[at:at+n], total)
	}
}
