// Package pointwise holds the CPU device's kernels for all that is not a matrix
// product or a window: fused elementwise expressions with their broadcasts and
// reductions, indexing, random draws, conversions and optimizer updates.
package pointwise

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// Compile prepares a Map, Gather, ScatterAdd, Random, Iota, Convert or Update. args
// holds the addresses of its inputs, then its outputs. The kernel has finished
// when Launch returns.
func Compile(instr *program.Instr, args []*device.Arg, pool *workers.Pool, level isa.Level) (device.Kernel, error) {
	kernel, err := compile(instr, site{args: args, pool: pool}, level)
	if err != nil {
		return nil, fmt.Errorf("cannot compile %v %q for the CPU: %w", instr.Op, instr.Label, err)
	}
	return kernel, nil
}

func compile(instr *program.Instr, at site, level isa.Level) (device.Kernel, error) {
	if len(instr.Out) == 0 || len(at.args) != len(instr.In)+len(instr.Out) {
		return nil, fmt.Errorf("it has %d inputs, %d outputs and %d addresses", len(instr.In), len(instr.Out), len(at.args))
	}
	switch instr.Op {
	case program.Gather:
		return newGather(instr, at), nil
	case program.Iota:
		return &count{site: at, dtype: instr.Out[0].DType(), length: instr.Out[0].Count()}, nil
	case program.NonZero:
		return &nonZero{site: at, dtype: instr.In[0].DType(), length: instr.In[0].Count()}, nil
	case program.Convert:
		if instr.In[0].DType() == prim.Int64 && instr.Out[0].DType().IsFloat() {
			return &integers{site: at, dtype: instr.Out[0].DType(), length: instr.Out[0].Count()}, nil
		}
		return newConvert(instr, at, level)
	}
	dtype := instr.Out[0].DType()
	if !dtype.IsFloat() {
		return nil, fmt.Errorf("its result is %v, and must be f32 or f64", dtype)
	}
	switch {
	case instr.Op == program.Map:
		return newMap(instr, at, level)
	case instr.Op == program.ScatterAdd:
		return newScatter(instr, at, level), nil
	case instr.Op == program.BlockNorms && dtype == prim.Float32:
		return newBlockNorms[float32](instr, at, level), nil
	case instr.Op == program.BlockNorms:
		return newBlockNorms[float64](instr, at, level), nil
	case instr.Op == program.Random && dtype == prim.Float32:
		return newRandom[float32](instr, at, level), nil
	case instr.Op == program.Random:
		return newRandom[float64](instr, at, level), nil
	case instr.Op == program.Update && dtype == prim.Float32:
		return newUpdate[float32](instr, at, level), nil
	case instr.Op == program.Update:
		return newUpdate[float64](instr, at, level), nil
	}
	return nil, fmt.Errorf("%v is not a pointwise op", instr.Op)
}

// site is where a kernel runs: its operands' addresses, its threads, and how
// its items are divided among tasks.
type site struct {
	args         []*device.Arg
	pool         *workers.Pool
	items, tasks int
}

// workPerTask, in simple operations on one element, takes some microseconds,
// which is long enough to be worth handing to another thread.
const workPerTask = 1 << 16

// divide groups independent items into tasks. Grouping changes no result.
func (s *site) divide(items, work int) {
	s.items, s.tasks = items, s.pool.Tasks(min(items, work/workPerTask))
}

// share returns the items of one task.
func (s *site) share(task int) (from, to int) {
	if s.tasks == 1 {
		return 0, s.items
	}
	return s.items * task / s.tasks, s.items * (task + 1) / s.tasks
}

// memory returns an operand's bytes, from its first element on.
func (s *site) memory(operand int) []byte {
	arg := s.args[operand]
	return arg.Block.Host[arg.Offset:]
}
