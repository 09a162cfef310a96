package pointwise

import (
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

var floatTypes = []prim.DType{prim.Float32, prim.Float64}

// memory is the contents of some buffers.
type memory map[*program.Buffer][]byte

func (m memory) add(dtype prim.DType, length int) *program.Buffer {
	buffer := &program.Buffer{Name: "test", DType: dtype, Len: length}
	m[buffer] = prim.Bytes(make([]int64, prim.CeilDiv(buffer.Bytes(), 8)))[:buffer.Bytes()]
	return buffer
}

// tensor adds a contiguous float tensor whose element i is at(i).
func (m memory) tensor(dtype prim.DType, at func(i int) float64, shape ...int) program.Operand {
	buffer := m.add(dtype, prim.Count(shape))
	for i := range buffer.Len {
		dtype.Set(m[buffer], i, at(i))
	}
	return program.Contiguous(buffer, 0, shape...)
}

func (m memory) get(o program.Operand, i int) float64 { return o.DType().Get(m[o.Buffer], i) }

func (m memory) clone() memory {
	clone := memory{}
	for buffer, bytes := range m {
		clone[buffer] = slices.Clone(bytes)
	}
	return clone
}

// compile binds addresses only after Compile, as the executor may.
func (m memory) compile(t testing.TB, instr *program.Instr, pool *workers.Pool, level isa.Level) device.Kernel {
	t.Helper()
	operands := slices.Concat(instr.In, instr.Out)
	args := make([]*device.Arg, len(operands))
	for i := range args {
		args[i] = new(device.Arg)
	}
	kernel, err := Compile(instr, args, pool, level)
	if err != nil {
		t.Fatal(err)
	}
	for i, o := range operands {
		*args[i] = device.Arg{Block: &device.Block{Host: m[o.Buffer]}, Offset: o.Offset * o.DType().Size()}
	}
	return kernel
}

func newPools(t testing.TB) []*workers.Pool {
	pools := []*workers.Pool{workers.New(1), workers.New(2), workers.New(3)}
	for _, pool := range pools {
		t.Cleanup(pool.Close)
	}
	return pools
}

// run launches an instruction on a copy of the memory for every level and pool,
// requires the same bits from all pools, and checks each level's result.
func (m memory) run(t *testing.T, pools []*workers.Pool, instr *program.Instr, step *program.Step, check func(level isa.Level, got memory)) {
	t.Helper()
	for _, level := range isa.Available() {
		var first memory
		for _, pool := range pools {
			got := m.clone()
			got.compile(t, instr, pool, level).Launch(step)
			if first == nil {
				first = got
				check(level, got)
			}
			for buffer := range got {
				if string(got[buffer]) != string(first[buffer]) {
					t.Fatalf("%s at %v: %d threads give other bits than one", instr.Label, level, pool.Threads())
				}
			}
		}
	}
}

func wave(i int) float64 { return math.Sin(float64(i) * 0.7) }

func notANumber(int) float64 { return math.NaN() }

// broadcast views an operand with another shape and strides.
func broadcast(o program.Operand, shape []int, strides ...int) program.Operand {
	o.Shape, o.Strides = shape, strides
	return o
}

// formula builds an expression.
type formula struct{ program.Expr }

func (f *formula) term(t program.Term) int {
	f.Terms = append(f.Terms, t)
	return len(f.Terms) - 1
}

func (f *formula) load(input int) int { return f.term(program.Term{Fn: prim.Load, A: input}) }

func (f *formula) constant(x float64) int { return f.term(program.Term{Fn: prim.Const, Value: x}) }

func (f *formula) apply(fn prim.Fn, args ...int) int {
	return f.term(program.Term{Fn: fn, A: args[0], B: args[len(args)-1]})
}

func (f *formula) result(term int, reduce program.Reduce) {
	f.Results = append(f.Results, program.Result{Term: term, Reduce: reduce})
}

func (f *formula) instr(in []program.Operand, out ...program.Operand) *program.Instr {
	return &program.Instr{Op: program.Map, Expr: &f.Expr, In: in, Out: out}
}

func (m memory) requireNoAllocation(t *testing.T, pools []*workers.Pool, instr *program.Instr, step *program.Step) {
	t.Helper()
	kernel := m.clone().compile(t, instr, pools[1], isa.Active())
	n := math.Inf(1)
	for try := 0; n > 0 && try < 3; try++ { // a pool's threads may still be starting, and they count too
		n = testing.AllocsPerRun(5, func() { kernel.Launch(step) })
	}
	if n != 0 {
		t.Errorf("%v %s: %v allocations a launch", instr.Op, instr.Label, n)
	}
}
