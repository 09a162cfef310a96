package matrix

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// tensor is an operand and its values, in row-major order.
type tensor struct {
	shape, strides []int
	values         []float64
}

// problem is an instruction without a type or memory. Its outputs hold what
// they are added to, if anything.
type problem struct {
	instr      program.Instr
	in, out    []tensor
	mode       program.Mode
	accumulate bool
	constant   bool
	// reference returns the outputs that the op defines.
	reference func(p *problem) [][]sum
}

// sum is an exact result, and the size of its terms, which bounds its rounding error.
type sum struct{ value, magnitude float64 }

func (s *sum) add(x float64) { s.value, s.magnitude = s.value+x, s.magnitude+math.Abs(x) }

func (p *problem) String() string {
	text := fmt.Sprintf("%v mode=%d accumulate=%t relu=%t window=%v", p.instr.Op, p.mode, p.accumulate, p.instr.ReLU, p.instr.Window)
	for _, t := range slices.Concat(p.in, p.out) {
		text += fmt.Sprintf(" %v/%v", t.shape, t.strides)
	}
	return text
}

func (p *problem) adds() bool { return (&program.Step{Accumulate: p.accumulate}).Adds(p.mode) }

type dice struct{ *rand.Rand }

func newDice(seed uint64) dice { return dice{rand.New(rand.NewPCG(seed, 1))} }

func (d dice) between(low, high int) int { return low + d.IntN(high-low+1) }
func (d dice) coin() bool                { return d.IntN(2) == 0 }
func (d dice) oneOf(choices ...int) int  { return choices[d.IntN(len(choices))] }

func (d dice) contiguous(shape ...int) tensor { return d.strided(shape, prim.RowMajor(shape)) }

// strided draws values that float32 holds exactly, and that agree where a stride is 0.
func (d dice) strided(shape, strides []int) tensor {
	t := tensor{shape: shape, strides: strides, values: make([]float64, prim.Count(shape))}
	key := d.Uint64()
	t.each(func(i, offset int) { t.values[i] = float64(float32(2*prim.Uniform.Draw(key, uint64(offset)) - 1)) })
	return t
}

// scattered lays the axes out in the given order, innermost first, with gaps.
// Axes of size 1, and those not listed, get a stride that must not be used, or 0.
func (d dice) scattered(shape []int, order ...int) tensor {
	strides, stride := make([]int, len(shape)), 1
	for _, axis := range order {
		strides[axis] = stride
		stride = stride*shape[axis] + d.oneOf(0, 0, 1, 5)
		if shape[axis] == 1 {
			strides[axis] = d.oneOf(0, 1, 1<<20)
		}
	}
	return d.strided(shape, strides)
}

func (d dice) anyMode(p *problem) { p.mode, p.accumulate = program.Mode(d.IntN(3)), d.coin() }

// each visits every point with its row-major index and its offset in memory.
func (t tensor) each(visit func(i, offset int)) {
	point, offset := make([]int, len(t.shape)), 0
	for i := range prim.Count(t.shape) {
		visit(i, offset)
		for axis := len(point) - 1; axis >= 0; axis-- {
			offset += t.strides[axis]
			point[axis]++
			if point[axis] < t.shape[axis] {
				break
			}
			offset, point[axis] = offset-point[axis]*t.strides[axis], 0
		}
	}
}

func (p *problem) typed(dtype prim.DType) (*program.Instr, []*device.Arg) {
	instr := p.instr
	var args []*device.Arg
	for i, t := range slices.Concat(p.in, p.out) {
		view := program.Operand{Buffer: &program.Buffer{DType: dtype, Constant: p.constant}, Shape: t.shape, Strides: t.strides}
		if i < len(p.in) {
			instr.In = append(instr.In, view)
		} else {
			view.Mode = p.mode
			instr.Out = append(instr.Out, view)
		}
		args = append(args, &device.Arg{})
	}
	return &instr, args
}

// guardElements come before each operand; what follows it cannot be touched at all.
const guardElements = 19

// bind gives the operands fresh memory, which holds NaN wherever it must not be read.
func (p *problem) bind(tb testing.TB, dtype prim.DType, args []*device.Arg) {
	for i, t := range slices.Concat(p.in, p.out) {
		span := program.Operand{Shape: t.shape, Strides: t.strides}.Span()
		memory := fenced(tb, (guardElements+span)*dtype.Size())
		copy(memory, bytes.Repeat([]byte{0xff}, len(memory)))
		if i < len(p.in) || p.adds() {
			t.each(func(i, offset int) { dtype.Set(memory, guardElements+offset, t.values[i]) })
		}
		*args[i] = device.Arg{Block: &device.Block{Host: memory}, Offset: guardElements * dtype.Size()}
	}
}

// verify checks problems against their references at every level and type,
// that nothing else is written, and that threads change no bit.
func verify(t *testing.T, problems ...*problem) {
	t.Helper()
	pools := []*workers.Pool{workers.New(1), workers.New(2), workers.New(3)}
	for _, pool := range pools {
		defer pool.Close()
	}
	levels := isa.Available()
	if testing.Short() {
		levels, pools = levels[len(levels)-1:], pools[:2]
	}
	for i, p := range problems {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			want := p.reference(p)
			for _, level := range levels {
				for _, dtype := range []prim.DType{prim.Float32, prim.Float64} {
					if err := p.verifyAt(t, level, dtype, pools, want); err != nil {
						t.Fatalf("%v %v %v: %v", level, dtype, p, err)
					}
				}
			}
		})
	}
}

func (p *problem) verifyAt(t *testing.T, level isa.Level, dtype prim.DType, pools []*workers.Pool, want [][]sum) error {
	instr, args := p.typed(dtype)
	p.bind(t, dtype, args)
	before, alone := snapshot(args), [][]byte(nil)
	for _, pool := range pools {
		kernel, err := CompileSharing(instr, args, pool, level, new(PackedWeights))
		if err != nil {
			return err
		}
		for i, memory := range before {
			copy(args[i].Block.Host, memory)
		}
		poison(pool)
		kernel.Launch(&program.Step{Accumulate: p.accumulate})
		if alone == nil {
			alone = snapshot(args)
		} else if !slices.EqualFunc(alone, snapshot(args), bytes.Equal) {
			return fmt.Errorf("%d threads give other bits than one", pool.Threads())
		}
	}
	for i, out := range p.out {
		if err := compare(dtype, out, alone[len(p.in)+i], before[len(p.in)+i], want[i]); err != nil {
			return fmt.Errorf("output %d: %w", i, err)
		}
	}
	if !slices.EqualFunc(alone, before, bytes.Equal) {
		return fmt.Errorf("memory outside the outputs changed")
	}
	return nil
}

func snapshot(args []*device.Arg) (memory [][]byte) {
	for _, arg := range args {
		memory = append(memory, slices.Clone(arg.Block.Host))
	}
	return memory
}

var nans = bytes.Repeat([]byte{0xff}, 64<<10)

// poison fills the start of the scratch memory with NaN.
func poison(pool *workers.Pool) {
	copy(pool.Shared(len(nans)), nans)
	for worker := range pool.Threads() {
		copy(pool.Scratch(worker, len(nans)), nans)
	}
}

// compare checks an output, and then gives its elements their old bytes back.
func compare(dtype prim.DType, out tensor, memory, old []byte, want []sum) (err error) {
	// Eight roundings of the terms' total size; the float64 reference rounds too.
	tolerance := 8 * 0x1p-24
	if dtype == prim.Float64 {
		tolerance = 32 * 0x1p-53
	}
	out.each(func(i, offset int) {
		at := guardElements + offset
		got, w := dtype.Get(memory, at), want[i]
		near := math.Abs(got-w.value) <= tolerance*w.magnitude && !math.IsInf(w.value, 0)
		if err == nil && !near && got != w.value && (!math.IsNaN(got) || !math.IsNaN(w.value)) {
			err = fmt.Errorf("element %d is %g, want %g (terms of size %g)", i, got, w.value, w.magnitude)
		}
		copy(memory[at*dtype.Size():][:dtype.Size()], old[at*dtype.Size():])
	})
	return err
}

// draw makes seeded problems; a short run gets a tenth of them.
func draw(count int, one func(d dice) *problem) []*problem {
	if testing.Short() {
		count = prim.CeilDiv(count, 10)
	}
	problems := make([]*problem, count)
	for i := range problems {
		problems[i] = one(newDice(uint64(i)))
	}
	return problems
}

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("too large for a short run")
	}
}
