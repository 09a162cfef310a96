// Package table holds the CPU's kernels for gradients that are kept by rows:
// see program.TableStage. Their work grows with the rows that were touched, not
// with the table, so each runs on the calling thread.
package table

import (
	"bytes"
	"math"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// Compile prepares a Table instruction. args holds the addresses of its inputs, then its outputs.
func Compile(instr *program.Instr, args []*device.Arg, level isa.Level) device.Kernel {
	if instr.Out[program.PackedSums].DType() == prim.Float32 {
		return newKernel[float32](instr, args, level)
	}
	return newKernel[float64](instr, args, level)
}

type kernel[T vec.Float] struct {
	packed[T]
	instr   *program.Instr
	args    []*device.Arg
	vectors vec.Kernels[T]
	terms   [2][]T
	scratch []T // zeros between uses
}

const block = 256

func newKernel[T vec.Float](instr *program.Instr, args []*device.Arg, level isa.Level) *kernel[T] {
	k := &kernel[T]{instr: instr, args: args, vectors: vec.For[T](level), scratch: make([]T, max(block, instr.Rows.Width))}
	k.width = instr.Rows.Width
	return k
}

// memory returns the bytes of a contiguous operand, which is numbered as in args.
func (k *kernel[T]) memory(i int, operand program.Operand) []byte {
	arg := k.args[i]
	return arg.Block.Host[arg.Offset:][:operand.Count()*operand.DType().Size()]
}

func (k *kernel[T]) in(i int) []byte { return k.memory(i, k.instr.In[i]) }

func (k *kernel[T]) out(i int) []byte {
	if i >= len(k.instr.Out) {
		return nil
	}
	return k.memory(len(k.instr.In)+i, k.instr.Out[i])
}

func (k *kernel[T]) Launch(step *program.Step) {
	k.sums, k.rows = prim.As[T](k.out(program.PackedSums)), prim.As[int64](k.out(program.PackedRows))
	k.places, k.sizes = prim.As[int32](k.out(program.PackedPlaces)), prim.As[int64](k.out(program.PackedSizes))
	next := k.out(program.PackedParts)
	switch k.instr.Stage {
	case program.TableReset:
		if step.Inherited && next != nil {
			k.collect(prim.As[T](next))
		} else if !step.Accumulate {
			k.reset(prim.As[T](next))
		}
	case program.TableAdd:
		k.add(prim.As[T](k.in(0)), prim.As[int64](k.in(1)))
	case program.TableCollect:
		k.collect(prim.As[T](k.in(0)))
	case program.TableScale:
		k.terms[0] = k.used()
		k.vectors.SumInOrder(k.used(), k.terms[:1], prim.As[T](k.in(0))[0])
	case program.TableLargest:
		k.largest(&prim.As[T](next)[0])
	case program.TableCount:
		prim.As[int64](next)[0] = int64(k.count())
	case program.TableList:
		k.list(prim.As[int64](k.in(0)), prim.As[int32](next), k.instr.Group)
	case program.TableUnite:
		k.unite(prim.As[int64](k.in(0)), prim.As[int32](k.in(1)))
	case program.TableFinish:
		k.finish(prim.As[T](next))
	case program.TableNorms:
		k.norms(prim.As[T](next))
	}
}

func (k *kernel[T]) add(terms []T, rows []int64) {
	for i, row := range rows {
		sum := k.row(k.sums, k.placeOf(int(row)))
		k.terms = [2][]T{sum, k.row(terms, i)}
		k.vectors.SumInOrder(sum, k.terms[:], 1)
	}
}

func (k *kernel[T]) collect(dense []T) {
	k.reset(nil)
	zeros := prim.Bytes(k.scratch[:k.width])
	for row := range k.places {
		if gradient := k.row(dense, row); !bytes.Equal(prim.Bytes(gradient), zeros) {
			copy(k.row(k.sums, k.placeOf(row)), gradient)
		}
	}
}

// largest compares the numbers as integers without their signs, among which every NaN lies above infinity.
func (k *kernel[T]) largest(result *T) {
	memory := prim.Bytes(k.used())
	if k.instr.Out[program.PackedSums].DType() == prim.Float32 {
		*result = T(math.Float32frombits(uint32(largestMasked(prim.As[int32](memory), math.MaxInt32))))
	} else {
		*result = T(math.Float64frombits(uint64(largestMasked(prim.As[int64](memory), math.MaxInt64))))
	}
}

func largestMasked[I int32 | int64](words []I, mask I) (largest I) {
	for _, word := range words {
		largest = max(largest, word&mask)
	}
	return largest
}

// norms rebuilds each block of the dense gradient that a listed row lies in.
func (k *kernel[T]) norms(norms []T) {
	clear(norms)
	elements := k.scratch[:block]
	for _, listed := range k.rows[:k.count()] {
		start := int(listed) * k.width
		for b := start / block; b*block < start+k.width; b++ {
			if norms[b] != 0 {
				continue
			}
			lo := b * block
			for row := lo / k.width; row*k.width < lo+block && row < len(k.places); row++ {
				if place := int(k.places[row]); place > 0 {
					skipped := max(0, lo-row*k.width)
					copy(elements[row*k.width+skipped-lo:], k.row(k.sums, place-1)[skipped:])
				}
			}
			k.vectors.BlockNorms(norms[b:b+1], elements)
			clear(elements)
		}
	}
}
