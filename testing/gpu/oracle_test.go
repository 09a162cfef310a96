//go:build gpu

package gpu

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

// bench runs single instructions on the GPU and on the CPU device.
type bench struct {
	*testing.T
	*rand.Rand
	dtype    prim.DType
	gpu, cpu device.Device
	contents map[*program.Buffer][]byte
}

func inBothTypes(t *testing.T, body func(b *bench)) { inBothTypesAt(t, device.FullPrecision, body) }

func inBothTypesAt(t *testing.T, precision device.Precision, body func(b *bench)) {
	for _, dtype := range []prim.DType{prim.Float32, prim.Float64} {
		t.Run(dtype.String(), func(t *testing.T) {
			b := &bench{t, rand.New(rand.NewPCG(1, 2)), dtype, openAt(t, 0, 1, precision), cpu.New(1), map[*program.Buffer][]byte{}}
			b.cpu.Enter()
			defer b.cpu.Close()
			defer b.cpu.Leave()
			body(b)
		})
	}
}

// strided returns a view of new random numbers. They go on before and after
// it, so that it is not aligned and a stray write shows.
func (b *bench) strided(shape, strides []int) program.Operand {
	o := program.Operand{Offset: 1 + b.IntN(3), Shape: shape, Strides: strides}
	o.Buffer = &program.Buffer{DType: b.dtype, Len: o.Offset + o.Span() + 3}
	memory := make([]byte, o.Buffer.Bytes())
	for i := range o.Buffer.Len {
		b.dtype.Set(memory, i, 2*b.Float64()-1)
	}
	b.contents[o.Buffer] = memory
	return o
}

func (b *bench) dense(shape ...int) program.Operand { return b.strided(shape, prim.RowMajor(shape)) }

// scattered lays a view out in a random order of axes, with gaps, and with
// stride 0 on the given axes.
func (b *bench) scattered(shape []int, flat ...int) program.Operand {
	strides, stride := make([]int, len(shape)), 1
	for _, axis := range b.Perm(len(shape)) {
		if !slices.Contains(flat, axis) {
			strides[axis] = stride
			stride *= shape[axis] + b.IntN(3)/2
		}
	}
	return b.strided(shape, strides)
}

func vectorOf[T prim.Element](b *bench, dtype prim.DType, values []T) program.Operand {
	buffer := &program.Buffer{DType: dtype, Len: len(values)}
	b.contents[buffer] = prim.Bytes(values)
	return program.Contiguous(buffer, 0, len(values))
}

// fill sets a contiguous operand's elements.
func (b *bench) fill(o program.Operand, value func(i int) float64) program.Operand {
	for i := range o.Count() {
		b.dtype.Set(b.contents[o.Buffer], o.Offset+i, value(i))
	}
	return o
}

// inMode sets an output's mode, and makes what it may not read NaN.
func (b *bench) inMode(o program.Operand, mode program.Mode, step *program.Step) program.Operand {
	o.Mode = mode
	for i := 0; !step.Adds(mode) && i < o.Buffer.Len; i++ {
		b.dtype.Set(b.contents[o.Buffer], i, math.NaN())
	}
	return o
}

// anyMode returns a random step and mode.
func (b *bench) anyMode() (*program.Step, program.Mode) {
	return &program.Step{Accumulate: b.IntN(2) == 0}, program.Mode(b.IntN(3))
}

// run returns what every buffer holds after the instruction.
func (b *bench) run(d device.Device, instr *program.Instr, step *program.Step) map[*program.Buffer][]byte {
	b.Helper()
	blocks := map[*program.Buffer]*device.Block{}
	var args []*device.Arg
	for _, o := range slices.Concat(instr.In, instr.Out) {
		if blocks[o.Buffer] == nil {
			blocks[o.Buffer] = upload(b, d, b.contents[o.Buffer])
		}
		args = append(args, &device.Arg{Block: blocks[o.Buffer], Offset: o.Offset * o.DType().Size()})
	}
	kernel, err := d.Compile(instr, args)
	must(b, err)
	kernel.Launch(step)
	after := map[*program.Buffer][]byte{}
	for buffer, block := range blocks {
		after[buffer] = download[byte](b, d, block)
		d.Free(block)
	}
	return after
}

func upload[T prim.Element](t testing.TB, d device.Device, values []T) *device.Block {
	t.Helper()
	block, err := d.Alloc(len(prim.Bytes(values)))
	must(t, err)
	must(t, d.Upload(device.Arg{Block: block}, prim.Bytes(values)))
	return block
}

func download[T prim.Element](t testing.TB, d device.Device, block *device.Block) []T {
	t.Helper()
	memory := make([]byte, block.Size)
	must(t, d.Download(memory, device.Arg{Block: block}))
	return prim.As[T](memory)
}

// check compares the devices, for results that each add up about terms values
// of size 1.
func (b *bench) check(instr *program.Instr, step *program.Step, terms int) {
	b.Helper()
	got, want := b.run(b.gpu, instr, step), b.run(b.cpu, instr, step)
	for number, o := range slices.Concat(instr.In, instr.Out) {
		for i := 0; o.DType() == b.dtype && i < o.Buffer.Len; i++ {
			if g, w := b.dtype.Get(got[o.Buffer], i), b.dtype.Get(want[o.Buffer], i); !b.near(g, w, math.Sqrt(float64(terms))) {
				b.Fatalf("%v with %+v: element %d of operand %d is %v on the GPU, but %v on the CPU\n%+v", instr.Op, *step, i-o.Offset, number, g, w, *instr)
			}
		}
	}
	clear(b.contents)
}

// near allows 32 roundings, of want or of a number as large as floor.
func (b *bench) near(got, want, floor float64) bool {
	if math.IsNaN(want) || math.IsInf(want, 0) {
		return got == want || math.IsNaN(got) && math.IsNaN(want)
	}
	rounding := 0x1p-53
	if b.dtype == prim.Float32 {
		rounding = 0x1p-24
	}
	return math.Abs(got-want) <= 32*rounding*max(math.Abs(want), floor)
}

func operands(list ...program.Operand) []program.Operand { return list }
