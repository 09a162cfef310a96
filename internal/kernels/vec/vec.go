// Package vec holds the vector primitives of the CPU device, in assembly for
// AVX2, AVX-512 and NEON and in portable Go. An element's result never depends on
// its position or address. Methods run at a chosen level, and the functions of
// the same names at the level that was active when the process started.
package vec

// This writes the assembly of gemm and spatial too.
//go:generate go run -C ../asmgen .

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

// Float lists the types that arithmetic is done in.
type Float interface{ ~float32 | ~float64 }

// Kernels are the primitives on slices of T at one level.
type Kernels[T Float] struct{ set *Set }

// For returns the kernels of a level that the CPU has.
func For[T Float](level isa.Level) Kernels[T] { return Kernels[T]{SetFor(dtypeOf[T](), level)} }

func dtypeOf[T Float]() prim.DType {
	if sizeOf[T]() == 4 {
		return prim.Float32
	}
	return prim.Float64
}

// Set holds the routines for one float type at one level.
type Set struct {
	level isa.Level
	size  int // of an element

	ops         [opCount][formCount]Kernel
	strided     func(dst, src View, rows, cols int, add bool)
	transpose   func(dst, src Tile, rows, cols int)       // of whole blocks; nil on the portable path
	prefetch    func(at unsafe.Pointer, ahead, bytes int) // nil on the portable path
	update      [methodCount]func(w, g, m, v unsafe.Pointer, n int, scale float64, k factors, clearGrad bool)
	uniform     func(dst Tile, rows, cols int, state, skip uint64, evens unsafe.Pointer)
	softmax     func(row, mask unsafe.Pointer, n int, scale float64)
	softmaxGrad func(dp, p unsafe.Pointer, n int, scale float64)

	toFloat16, toBFloat16, fromFloat16, fromBFloat16 converter // nil on the portable path
}

// SetFor returns the routines for Float32 or Float64 at a level that the CPU has.
func SetFor(dtype prim.DType, level isa.Level) *Set { return &sets[level][dtype] }

var (
	active = isa.Active()
	sets   = makeSets()
)

const floatTypes = prim.Float64 + 1

// installers put one level's assembly in a Set: the usual routines, and then those
// that Reproducible has in their place. Either may be nil.
type installers struct{ usual, reproducible func(*Set) }

func makeSets() (all [isa.Count][floatTypes]Set) {
	portable := [...]Set{prim.Float32: portableSet[float32](), prim.Float64: portableSet[float64]()}
	for _, level := range isa.Available() {
		all[level] = portable
		for dtype := range all[level] {
			set := &all[level][dtype]
			set.level = level
			set.install(assembly[level][dtype].usual)
		}
	}
	return all
}

func (s *Set) install(routines func(*Set)) {
	if routines != nil {
		routines(s)
		s.mirrorForms()
	}
}

func portableSet[T Float]() Set {
	set := Set{size: sizeOf[T](), strided: moveStrided[T], softmax: softmax[T], softmaxGrad: softmaxGrad[T], uniform: uniform[T]}
	for op := range opCount {
		for form := range Form(1)<<op.arity() - 1 {
			set.ops[op][form] = portableKernel[T](op, form)
		}
	}
	set.ops[Copy][ScalarA] = portableKernel[T](Copy, ScalarA)
	for method := range methodCount {
		set.update[method] = portableUpdate[T](method)
	}
	return set
}

func sizeOf[T Float]() int { return int(unsafe.Sizeof(T(0))) }

// start returns the address of a slice that must hold n elements.
func start[T any](elements []T, n int) unsafe.Pointer {
	return unsafe.Pointer(unsafe.SliceData(elements[:n:len(elements)]))
}

// stretch is the most elements that one call of assembly is given from a long
// vector, because the runtime cannot preempt it.
const stretch = 1 << 16
