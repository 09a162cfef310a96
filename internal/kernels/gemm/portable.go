package gemm

import (
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/scalar"
	"github.com/lockstep/lockstep/internal/prim"
)

// The portable tile is as large as 16 scalar registers allow.
const (
	portableRows  = 2
	portableLanes = 4
)

// With scalars a sparse product takes as long for each entry as a dense one.
var portableEngines = [2]Engine{
	prim.Float32: {isa.Portable, 4, portableLanes, portableRows, 1, portableRows, 96 << 10, 2, 0.75},
	prim.Float64: {isa.Portable, 8, portableLanes, portableRows, 1, portableRows, 96 << 10, 0, 0},
}

func element[T any](base unsafe.Pointer, offset int) *T { return (*T)(unsafe.Add(base, offset)) }

func (e *Engine) sweepPortable(s *sweep) {
	if e.size == 4 {
		sweepGo[float32](s)
	} else {
		sweepGo[float64](s)
	}
}

func sweepGo[T scalar.Float](s *sweep) {
	rows, steps := unsafe.Slice(s.rows, s.height*s.tiles), unsafe.Slice(s.steps, s.depth)
	plain, rowBytes := s.height == portableRows && !s.partial && s.bias == nil && !s.relu, portableLanes*int(unsafe.Sizeof(T(0)))
	var sums [portableRows][portableLanes]T
	for row := 0; row < len(rows); row += s.height {
		// A tile of one row computes it twice, so that all rows round alike.
		upper, lower := unsafe.Add(s.left, rows[row]), unsafe.Add(s.left, rows[row+s.height-1])
		for panel := range s.panels {
			right, out := unsafe.Add(s.right, panel*s.rightNext), unsafe.Add(s.out, row*s.outRow+panel*rowBytes)
			if plain {
				tileGo((*[portableLanes]T)(out), element[[portableLanes]T](out, s.outRow), s.add, upper, lower, steps, right, s.rightStep)
				continue
			}
			tileGo(&sums[0], &sums[1], false, upper, lower, steps, right, s.rightStep)
			for i := range s.height {
				finishRow(s, sums[i][:s.lanes], unsafe.Add(out, i*s.outRow), panel*rowBytes)
			}
		}
	}
}

// tileGo stores a tile's two rows, or adds them to what is there. The conversions
// stop Go from fusing, so that the bits are the same on every processor.
//
// It is unrolled because Go leaves a turn's last additions to its very end, and
// runs out of registers for their products. The steps are written out because Go
// orders instructions by their lines, and so would shuffle those of a function.
//
//nolint:unconvert // see above
func tileGo[T scalar.Float](first, second *[portableLanes]T, add bool, upper, lower unsafe.Pointer, steps []int, right unsafe.Pointer, rightStep int) {
	var u, u0, u1, u2, u3, l, l0, l1, l2, l3 T
	var y *[portableLanes]T
	k, offset := 0, 0
	for ; k+4 <= len(steps); k += 4 {
		at := (*[4]int)(unsafe.Pointer(&steps[k]))
		u, l, y = *element[T](upper, at[0]), *element[T](lower, at[0]), element[[portableLanes]T](right, offset)
		u0, l0 = u0+T(u*y[0]), l0+T(l*y[0])
		u1, l1 = u1+T(u*y[1]), l1+T(l*y[1])
		u2, l2 = u2+T(u*y[2]), l2+T(l*y[2])
		u3, l3 = u3+T(u*y[3]), l3+T(l*y[3])
		offset += rightStep

		u, l, y = *element[T](upper, at[1]), *element[T](lower, at[1]), element[[portableLanes]T](right, offset)
		u0, l0 = u0+T(u*y[0]), l0+T(l*y[0])
		u1, l1 = u1+T(u*y[1]), l1+T(l*y[1])
		u2, l2 = u2+T(u*y[2]), l2+T(l*y[2])
		u3, l3 = u3+T(u*y[3]), l3+T(l*y[3])
		offset += rightStep

		u, l, y = *element[T](upper, at[2]), *element[T](lower, at[2]), element[[portableLanes]T](right, offset)
		u0, l0 = u0+T(u*y[0]), l0+T(l*y[0])
		u1, l1 = u1+T(u*y[1]), l1+T(l*y[1])
		u2, l2 = u2+T(u*y[2]), l2+T(l*y[2])
		u3, l3 = u3+T(u*y[3]), l3+T(l*y[3])
		offset += rightStep

		u, l, y = *element[T](upper, at[3]), *element[T](lower, at[3]), element[[portableLanes]T](right, offset)
		u0, l0 = u0+T(u*y[0]), l0+T(l*y[0])
		u1, l1 = u1+T(u*y[1]), l1+T(l*y[1])
		u2, l2 = u2+T(u*y[2]), l2+T(l*y[2])
		u3, l3 = u3+T(u*y[3]), l3+T(l*y[3])
		offset += rightStep
	}
	for _, at := range steps[k:] {
		u, l, y = *element[T](upper, at), *element[T](lower, at), element[[portableLanes]T](right, offset)
		u0, l0 = u0+T(u*y[0]), l0+T(l*y[0])
		u1, l1 = u1+T(u*y[1]), l1+T(l*y[1])
		u2, l2 = u2+T(u*y[2]), l2+T(l*y[2])
		u3, l3 = u3+T(u*y[3]), l3+T(l*y[3])
		offset += rightStep
	}
	if add {
		u0, u1, u2, u3 = u0+first[0], u1+first[1], u2+first[2], u3+first[3]
		l0, l1, l2, l3 = l0+second[0], l1+second[1], l2+second[2], l3+second[3]
	}
	first[0], first[1], first[2], first[3] = u0, u1, u2, u3
	second[0], second[1], second[2], second[3] = l0, l1, l2, l3
}

func finishRow[T scalar.Float](s *sweep, sums []T, at unsafe.Pointer, column int) {
	out := unsafe.Slice((*T)(at), s.lanes)
	for j, sum := range sums {
		if s.add {
			sum += out[j]
		}
		if s.bias != nil {
			sum += *element[T](s.bias, column+j*int(unsafe.Sizeof(sum)))
		}
		out[j] = sum
	}
	if s.relu {
		scalar.ReLURow(out, out)
	}
}

// listGo writes every element, and moves on only from those that are not zero.
func listGo(l *listing, step int) {
	counts, listed := unsafe.Slice(l.counts, l.rows), 0
	entries := unsafe.Slice(l.entries, l.rows*l.bytes/4)
	for row := range counts {
		first := listed
		for k, x := range unsafe.Slice(element[float32](l.src, row*l.srcRow), l.bytes/4) {
			entries[listed] = entry{uint32(k * step), x}
			listed += int(isNonzero(math.Float32bits(x)))
		}
		counts[row] = uint32(listed - first)
	}
}

type sparseRow = [2 * portableLanes]float32

func sparseGo(s *sparseSweep) {
	listed := 0
	for i, count := range unsafe.Slice(s.counts, s.rows) {
		from, to := element[sparseRow](s.from, i*s.fromRow), element[sparseRow](s.to, i*s.toRow)
		addEntries(to, from, unsafe.Slice(s.entries, listed+int(count))[listed:], s.right)
		listed += int(count)
		if s.relu {
			scalar.ReLURow(to[:], to[:])
		}
	}
}

// addEntries is written out as tileGo is.
func addEntries(to, from *sparseRow, entries []entry, right unsafe.Pointer) {
	s0, s1, s2, s3, s4, s5, s6, s7 := from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]
	var x float32
	var y *sparseRow
	k := 0
	for ; k+4 <= len(entries); k += 4 {
		e := (*[4]entry)(unsafe.Pointer(&entries[k]))
		x, y = e[0].value, element[sparseRow](right, int(e[0].offset))
		s0, s1, s2, s3 = s0+float32(x*y[0]), s1+float32(x*y[1]), s2+float32(x*y[2]), s3+float32(x*y[3])
		s4, s5, s6, s7 = s4+float32(x*y[4]), s5+float32(x*y[5]), s6+float32(x*y[6]), s7+float32(x*y[7])

		x, y = e[1].value, element[sparseRow](right, int(e[1].offset))
		s0, s1, s2, s3 = s0+float32(x*y[0]), s1+float32(x*y[1]), s2+float32(x*y[2]), s3+float32(x*y[3])
		s4, s5, s6, s7 = s4+float32(x*y[4]), s5+float32(x*y[5]), s6+float32(x*y[6]), s7+float32(x*y[7])

		x, y = e[2].value, element[sparseRow](right, int(e[2].offset))
		s0, s1, s2, s3 = s0+float32(x*y[0]), s1+float32(x*y[1]), s2+float32(x*y[2]), s3+float32(x*y[3])
		s4, s5, s6, s7 = s4+float32(x*y[4]), s5+float32(x*y[5]), s6+float32(x*y[6]), s7+float32(x*y[7])

		x, y = e[3].value, element[sparseRow](right, int(e[3].offset))
		s0, s1, s2, s3 = s0+float32(x*y[0]), s1+float32(x*y[1]), s2+float32(x*y[2]), s3+float32(x*y[3])
		s4, s5, s6, s7 = s4+float32(x*y[4]), s5+float32(x*y[5]), s6+float32(x*y[6]), s7+float32(x*y[7])
	}
	for ; k < len(entries); k++ {
		x, y = entries[k].value, element[sparseRow](right, int(entries[k].offset))
		s0, s1, s2, s3 = s0+float32(x*y[0]), s1+float32(x*y[1]), s2+float32(x*y[2]), s3+float32(x*y[3])
		s4, s5, s6, s7 = s4+float32(x*y[4]), s5+float32(x*y[5]), s6+float32(x*y[6]), s7+float32(x*y[7])
	}
	to[0], to[1], to[2], to[3], to[4], to[5], to[6], to[7] = s0, s1, s2, s3, s4, s5, s6, s7
}
