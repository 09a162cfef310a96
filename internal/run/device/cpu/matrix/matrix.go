// Package matrix holds the CPU device's kernels for products, convolutions,
// poolings and attention.
package matrix

import (
	"fmt"
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernels/gemm"
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// Compile prepares an instruction from MatMul to AttentionGrad. args holds the
// addresses of its inputs, then its outputs.
func Compile(instr *program.Instr, args []*device.Arg, pool *workers.Pool, level isa.Level) (device.Kernel, error) {
	return CompileSharing(instr, args, pool, level, nil)
}

// CompileSharing is Compile for a device that keeps its constant weights packed, unless weights is nil.
func CompileSharing(instr *program.Instr, args []*device.Arg, pool *workers.Pool, level isa.Level, weights *PackedWeights) (device.Kernel, error) {
	if err := check(instr, len(args)); err != nil {
		return nil, fmt.Errorf("%v %q: %w", instr.Op, instr.Label, err)
	}
	if instr.Reproducible {
		level = isa.Portable
	}
	if len(instr.In) < 2 || !instr.In[1].Buffer.Constant {
		weights = nil
	}
	b := base{pool: pool, weights: weights, level: level, dtype: instr.Out[0].DType()}
	b.engine, b.vectors, b.size = gemm.For(level, b.dtype), vec.SetFor(b.dtype, level), b.dtype.Size()
	b.operands = make([]operand, 0, len(args))
	for _, views := range [][]program.Operand{instr.In, instr.Out} {
		for _, view := range views {
			b.operands = append(b.operands, operand{arg: args[len(b.operands)], bytes: view.Span() * b.size})
		}
	}
	b.in, b.out = b.operands[:len(instr.In)], b.operands[len(instr.In):]

	switch instr.Op {
	case program.MatMul:
		return newMatMul(b, instr), nil
	case program.Conv:
		return newConv(b, instr), nil
	case program.ConvImageGrad:
		return newImageGrad(b, instr), nil
	case program.ConvFilterGrad:
		return newFilterGrad(b, instr), nil
	case program.Depthwise, program.DepthwiseImageGrad, program.DepthwiseFilterGrad:
		return newDepthwise(b, instr), nil
	case program.Attention, program.AttentionGrad:
		if b.dtype == prim.Float32 {
			return newAttention[float32](b, instr), nil
		}
		return newAttention[float64](b, instr), nil
	}
	return newPooling(b, instr), nil
}

// base is what every kernel holds.
type base struct {
	pool    *workers.Pool
	weights *PackedWeights // nil unless the second input is constant
	engine  *gemm.Engine
	vectors *vec.Set
	level   isa.Level
	dtype   prim.DType
	size    int // bytes in an element
	// in and out are the two parts of operands.
	operands, in, out []operand
}

type operand struct {
	arg   *device.Arg
	bytes int
	at    unsafe.Pointer // in the current launch
}

// locate finds the operands for one launch. It holds the only check of their bounds.
func (b *base) locate() {
	for i := range b.operands {
		o := &b.operands[i]
		memory := o.arg.Block.Host[o.arg.Offset:]
		_ = memory[o.bytes-1]
		o.at = unsafe.Pointer(&memory[0])
	}
}

// bias returns the third input of a product or convolution, if it has one.
func (b *base) bias() unsafe.Pointer {
	if len(b.in) < 3 {
		return nil
	}
	return b.in[2].at
}

// run does a job whose tasks need scratch memory.
func (b *base) run(tasks, scratchBytes int, job workers.Job) {
	if tasks > 1 {
		b.pool.Reserve(scratchBytes)
	}
	b.pool.Run(tasks, job)
}

// taskWork is the fewest multiply-adds that repay the waking of a thread.
const taskWork = 1 << 17

// threadsFor returns how many threads an amount of work can use.
func (b *base) threadsFor(work int) int { return max(1, min(b.pool.Threads(), work/taskWork)) }

// tasksFor is for work that costs nothing more in small tasks, with which threads of unequal speed end together.
func (b *base) tasksFor(work int) int { return b.pool.Tasks(work / taskWork) }

// span is a range of rows or columns.
type span struct{ start, end int }

func (s span) len() int { return s.end - s.start }

// rowsOf returns the output that overwrites a matrix from a row on.
func rowsOf(m gemm.Matrix, row int) gemm.Output {
	return gemm.Output{At: m.From(row, 0).At, Row: m.Row}
}

// share returns one of several nearly equal parts of n, cut at multiples of unit.
func share(n, unit, part, parts int) (start, end int) {
	units := prim.CeilDiv(n, unit)
	return min(units*part/parts*unit, n), min(units*(part+1)/parts*unit, n)
}

const (
	cacheLine = 64
	intSize   = int(unsafe.Sizeof(0))
)

// oddLines pads a stride to an odd number of cache lines, so that it visits every cache set.
func oddLines(bytes int) int { return (prim.CeilDiv(bytes, cacheLine) | 1) * cacheLine }

// section is a part of some scratch memory.
type section struct{ start, bytes int }

// layout divides scratch memory into sections; its value is their total size.
type layout int

func (l *layout) add(bytes int) section {
	s := section{int(*l), bytes}
	*l += layout(prim.RoundUp(bytes, cacheLine))
	return s
}

func (s section) of(memory []byte) []byte         { return memory[s.start:][:s.bytes] }
func (s section) at(memory []byte) unsafe.Pointer { return unsafe.Pointer(&s.of(memory)[0]) }
func (s section) table(memory []byte) []int       { return prim.As[int](s.of(memory)) }

func bytesAt(at unsafe.Pointer, offset, count int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(at, offset)), count)
}
