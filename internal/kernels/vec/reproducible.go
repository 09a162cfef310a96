package vec

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/scalar"
	"github.com/lockstep/lockstep/internal/prim"
)

// Reproducible is like SetFor, for results that must be equal on all ranks. In
// a task of a workers.Pool, its kernels give the same bits at every level, on x86
// and on Arm. That leaves out Pow and the transcendental functions, the bits of
// a NaN, and products so large that their double would overflow.
func Reproducible(dtype prim.DType, level isa.Level) *Set { return &reproducibleSets[level][dtype] }

var reproducibleSets = func() (all [isa.Count][floatTypes]Set) {
	for _, level := range isa.Available() {
		all[level][prim.Float32] = reproducibleSet[float32](sets[level][prim.Float32])
		all[level][prim.Float64] = reproducibleSet[float64](sets[level][prim.Float64])
	}
	return all
}()

func reproducibleSet[T Float](set Set) Set {
	if set.level == isa.Portable {
		for form := range ScalarA | ScalarB {
			set.ops[prim.Mul][form] = eachElement(form, 2, func(a, b, _ T) T { return scalar.Mul(a, b) })
			set.ops[prim.Div][form] = eachElement(form, 2, func(a, b, _ T) T { return scalar.Div(a, b) })
		}
		for op, compute := range map[Op]func(a, b, c T) T{
			MulAdd:    scalar.MulAdd[T],
			MulSub:    func(a, b, c T) T { return scalar.MulAdd(a, b, -c) },
			NegMulAdd: func(a, b, c T) T { return scalar.MulAdd(-a, b, c) },
			AddMul:    func(a, b, c T) T { return scalar.Mul(scalar.Flush(a+b), c) },
			SubMul:    func(a, b, c T) T { return scalar.Mul(scalar.Flush(a-b), c) },
			MulMul:    func(a, b, c T) T { return scalar.Mul(scalar.Mul(a, b), c) },
		} {
			for form := range formCount - 1 {
				set.ops[op][form] = eachElement(form, 3, compute)
			}
		}
	}
	if set.level == isa.AVX512 {
		return set
	}
	set.install(assembly[set.level][dtypeOf[T]()].reproducible)
	for _, op := range []Op{RowSum, RowDot} {
		for form := range Form(1)<<op.arity() - 1 {
			groups, anyRows := set.ops[op][form], orderedSums[T](op, form)
			set.ops[op][form] = anyRows
			if set.level != isa.Portable && form == 0 {
				set.ops[op][form] = func(dst, a, b, c Tile, rows, cols int) {
					if cols*sizeOf[T]()%orderedGroupBytes == 0 {
						groups(dst, a, b, c, rows, cols)
					} else {
						anyRows(dst, a, b, c, rows, cols)
					}
				}
			}
		}
	}
	return set
}

func eachElement[T Float](form Form, arity int, compute func(a, b, c T) T) Kernel {
	return func(dst, a, b, c Tile, rows, cols int) {
		for row := range rows {
			x, y := lineOf[T](a, row, form&ScalarA), lineOf[T](b, row, form&ScalarB)
			z := y
			if arity == 3 {
				z = lineOf[T](c, row, form&ScalarC)
			}
			out := unsafe.Slice((*T)(unsafe.Add(dst.At, row*dst.Step)), cols)
			for i := range out {
				out[i] = compute(scalar.Flush(x.at(i)), scalar.Flush(y.at(i)), scalar.Flush(z.at(i)))
			}
		}
	}
}

// The order of a reproducible sum is the one that AVX-512 has anyway. There is a
// total for each lane of a vector. Four vectors at a time are added in pairs and
// then to the totals, the rest go one by one, and the totals are folded in halves.
// Narrower instruction sets have assembly for rows of whole groups.
const (
	orderedVectorBytes = 64
	orderedGroupBytes  = 4 * orderedVectorBytes
)

func orderedSums[T Float](op Op, form Form) Kernel {
	lanes := orderedVectorBytes / sizeOf[T]()
	return func(dst, a, b, c Tile, rows, cols int) {
		for row := range rows {
			x, y := lineOf[T](a, row, form&ScalarA), line[T]{}
			if op == RowDot {
				y = lineOf[T](b, row, form&ScalarB)
			}
			term := func(i int) T {
				if op == RowDot {
					return scalar.Mul(x.at(i), y.at(i))
				}
				return x.at(i)
			}
			var totals [orderedVectorBytes / 4]T
			i := 0
			for ; (i + 4*lanes) <= cols; i += 4 * lanes {
				for lane := range lanes {
					first := i + lane
					totals[lane] += (term(first) + term(first+lanes)) + (term(first+2*lanes) + term(first+3*lanes))
				}
			}
			for ; i < cols; i++ {
				totals[i&(lanes-1)] += term(i)
			}
			for half := lanes / 2; half > 0; half /= 2 {
				for lane := range half {
					totals[lane] += totals[lane+half]
				}
			}
			*(*T)(unsafe.Add(dst.At, row*dst.Step)) = totals[0] + lineOf[T](c, row, ScalarC).at(0)
		}
	}
}

// normBlock is the elements that BlockNorms takes together.
const normBlock = 256

// BlockNorms sets each element of dst to the Euclidean norm of the next 256 of
// src. It is reproducible, in the sense of Reproducible.
func (k Kernels[T]) BlockNorms(dst, src []T) {
	set := Reproducible(dtypeOf[T](), k.set.level)
	for len(dst) > 0 {
		n := min(len(dst), stretch/normBlock)
		norms, blocks := Tile{start(dst, n), set.size}, Tile{start(src, n*normBlock), normBlock * set.size}
		clear(dst[:n])
		set.ops[RowDot][0](norms, blocks, blocks, norms, n, normBlock)
		set.ops[prim.Sqrt][0](norms, norms, Tile{}, Tile{}, 1, n)
		dst, src = dst[n:], src[n*normBlock:]
	}
}
