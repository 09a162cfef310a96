package gemm

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// The portable tile is as large as 16 scalar registers allow.
const (
	portableRows  = 2
	portableLanes = 4
)

var portableEngines = [2]Engine{
	prim.Float32: {isa.Portable, 4, portableLanes, portableRows, 1, portableRows, 96 << 10, 0, 0},
	prim.Float64: {isa.Portable, 8, portableLanes, portableRows, 1, portableRows, 96 << 10, 0, 0},
}

func (e *Engine) sweepPortable(s *sweep) {
	if e.size == 4 {
		sweepGo[float32](s)
	} else {
		sweepGo[float64](s)
	}
}

func sweepGo[T float32 | float64](s *sweep) {
	rows, steps := unsafe.Slice(s.rows, s.height*s.tiles), unsafe.Slice(s.steps, s.depth)
	for row := 0; row < len(rows); row += s.height {
		// A tile of one row computes it twice, so that all rows round alike.
		upper, lower := unsafe.Add(s.left, rows[row]), unsafe.Add(s.left, rows[row+s.height-1])
		for panel := range s.panels {
			sums := tileGo[T](upper, lower, steps, unsafe.Add(s.right, panel*s.rightNext), s.rightStep)
			for i := range s.height {
				finishRow(s, sums[i][:s.lanes], row+i, panel*portableLanes)
			}
		}
	}
}

func tileGo[T float32 | float64](upper, lower unsafe.Pointer, steps []int, right unsafe.Pointer, rightStep int) [portableRows][portableLanes]T {
	var u0, u1, u2, u3, l0, l1, l2, l3 T
	offset := 0
	for _, step := range steps {
		u, l := *(*T)(unsafe.Add(upper, step)), *(*T)(unsafe.Add(lower, step))
		b := (*[portableLanes]T)(unsafe.Add(right, offset))
		offset += rightStep
		u0, l0 = u0+T(u*b[0]), l0+T(l*b[0])
		u1, l1 = u1+T(u*b[1]), l1+T(l*b[1])
		u2, l2 = u2+T(u*b[2]), l2+T(l*b[2])
		u3, l3 = u3+T(u*b[3]), l3+T(l*b[3])
	}
	return [portableRows][portableLanes]T{{u0, u1, u2, u3}, {l0, l1, l2, l3}}
}

func finishRow[T float32 | float64](s *sweep, sums []T, row, col int) {
	size := int(unsafe.Sizeof(sums[0]))
	out := unsafe.Slice((*T)(unsafe.Add(s.out, row*s.outRow+col*size)), len(sums))
	for j, sum := range sums {
		if s.add {
			sum += out[j]
		}
		if s.bias != nil {
			sum += *(*T)(unsafe.Add(s.bias, (col+j)*size))
		}
		if s.relu {
			sum = T(prim.ReLU.Eval(float64(sum), 0))
		}
		out[j] = sum
	}
}
