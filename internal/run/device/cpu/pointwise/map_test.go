package pointwise

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// matrices makes the operands of a Map over one matrix.
type matrices struct {
	memory
	dtype      prim.DType
	rows, cols int
}

func (m matrices) full() program.Operand { return m.tensor(m.dtype, wave, m.rows, m.cols) }

func (m matrices) perCol() program.Operand {
	return broadcast(m.tensor(m.dtype, wave, m.cols), []int{m.rows, m.cols}, 0, 1)
}

func (m matrices) perRow() program.Operand {
	return broadcast(m.tensor(m.dtype, wave, m.rows), []int{m.rows, m.cols}, 1, 0)
}

func (m matrices) transposed() program.Operand {
	return broadcast(m.full(), []int{m.rows, m.cols}, 1, m.rows)
}

// workload is a Map that training runs often, with a typical shape.
type workload struct {
	name       string
	rows, cols int
	build      func(m matrices, f *formula) *program.Instr
}

func (w workload) instr(m matrices) *program.Instr {
	instr := w.build(m, new(formula))
	instr.Label = w.name
	return instr
}

func geluTanh(f *formula, x int) int {
	cube := f.apply(prim.Mul, f.apply(prim.Mul, x, x), x)
	inner := f.apply(prim.Add, x, f.apply(prim.Mul, cube, f.constant(0.044715)))
	return f.apply(prim.Tanh, f.apply(prim.Mul, inner, f.constant(0.79788456)))
}

func biasReLU(m matrices, f *formula) *program.Instr {
	f.result(f.apply(prim.ReLU, f.apply(prim.Add, f.load(0), f.load(1))), program.NoReduce)
	return f.instr([]program.Operand{m.full(), m.perCol()}, m.full())
}

func reluGrad(m matrices, f *formula) *program.Instr {
	grad := f.apply(prim.ReLUGrad, f.load(0), f.load(1))
	f.result(grad, program.NoReduce)
	f.result(grad, program.ReduceSum)
	return f.instr([]program.Operand{m.full(), m.full()}, m.full(), m.perCol())
}

// scaledGrad is the first pass of a BatchNorm's gradient.
func scaledGrad(m matrices, f *formula) *program.Instr {
	grad := f.apply(prim.ReLUGrad, f.load(0), f.load(1))
	f.result(grad, program.NoReduce)
	f.result(f.apply(prim.Mul, grad, f.apply(prim.Sub, f.load(2), f.load(3))), program.ReduceSum)
	return f.instr([]program.Operand{m.full(), m.full(), m.full(), m.perCol()}, m.full(), m.perCol())
}

func expSum(m matrices, f *formula) *program.Instr {
	e := f.apply(prim.Exp, f.apply(prim.Sub, f.load(0), f.load(1)))
	f.result(e, program.NoReduce)
	f.result(e, program.ReduceSum)
	return f.instr([]program.Operand{m.full(), m.perRow()}, m.full(), m.perRow())
}

func transpose(m matrices, f *formula) *program.Instr {
	f.result(f.load(0), program.NoReduce)
	return f.instr([]program.Operand{m.transposed()}, m.full())
}

func reducing(reduce program.Reduce, out func(matrices) program.Operand) func(matrices, *formula) *program.Instr {
	return func(m matrices, f *formula) *program.Instr {
		f.result(f.load(0), reduce)
		return f.instr([]program.Operand{m.full()}, out(m))
	}
}

func timesZero(m matrices, f *formula) *program.Instr {
	f.result(f.apply(prim.Mul, f.load(0), f.constant(0)), program.ReduceSum)
	return f.instr([]program.Operand{m.full()}, broadcast(m.tensor(m.dtype, wave), []int{m.rows, m.cols}, 0, 0))
}

var workloads = []workload{
	{"gelu", 1024, 1024, func(m matrices, f *formula) *program.Instr {
		x := f.apply(prim.Add, f.load(0), f.load(1))
		gate := f.apply(prim.Add, geluTanh(f, x), f.constant(1))
		f.result(f.apply(prim.Mul, f.apply(prim.Mul, x, f.constant(0.5)), gate), program.NoReduce)
		return f.instr([]program.Operand{m.full(), m.perCol()}, m.full())
	}},
	{"gelu-grad", 1024, 1024, func(m matrices, f *formula) *program.Instr {
		x, one := f.load(0), f.constant(1)
		tanh, half := geluTanh(f, x), f.apply(prim.Mul, f.load(1), f.constant(0.5))
		slope := f.apply(prim.Add, f.apply(prim.Mul, f.apply(prim.Mul, x, x), f.constant(0.107032)), f.constant(0.79788456))
		through := f.apply(prim.Mul, f.apply(prim.Mul, f.apply(prim.Sub, one, f.apply(prim.Mul, tanh, tanh)), x), slope)
		grad := f.apply(prim.Mul, half, f.apply(prim.Add, through, f.apply(prim.Add, tanh, one)))
		f.result(grad, program.NoReduce)
		f.result(grad, program.ReduceSum)
		return f.instr([]program.Operand{m.full(), m.full()}, m.full(), m.perCol())
	}},
	{"normalize", 1024, 256, func(m matrices, f *formula) *program.Instr {
		spread := f.apply(prim.Sqrt, f.apply(prim.Add, f.apply(prim.Abs, f.load(2)), f.constant(0.1)))
		unit := f.apply(prim.Mul, f.apply(prim.Sub, f.load(0), f.load(1)), f.apply(prim.Div, f.constant(1), spread))
		f.result(f.apply(prim.Add, f.apply(prim.Mul, unit, f.load(3)), f.load(4)), program.NoReduce)
		return f.instr([]program.Operand{m.full(), m.perRow(), m.perRow(), m.perCol(), m.perCol()}, m.full())
	}},
	{"normalize-grad-sums", 1024, 256, func(m matrices, f *formula) *program.Instr {
		grad := f.apply(prim.Mul, f.load(0), f.load(1))
		f.result(grad, program.ReduceSum)
		f.result(f.apply(prim.Mul, grad, f.apply(prim.Sub, f.load(2), f.load(3))), program.ReduceSum)
		return f.instr([]program.Operand{m.full(), m.perCol(), m.full(), m.perRow()}, m.perRow(), m.perRow())
	}},
	{"lstm-cell", 32, 256, func(m matrices, f *formula) *program.Instr {
		gates, in := m.tensor(m.dtype, wave, m.rows, 4*m.cols), []program.Operand{m.full()}
		for gate := range 3 {
			gates.Offset = gate * m.cols
			in = append(in, broadcast(gates, []int{m.rows, m.cols}, 4*m.cols, 1))
		}
		kept := f.apply(prim.Mul, f.load(0), f.apply(prim.Sigmoid, f.load(1)))
		fresh := f.apply(prim.Mul, f.apply(prim.Sigmoid, f.load(2)), f.apply(prim.Tanh, f.load(3)))
		f.result(f.apply(prim.Add, kept, fresh), program.NoReduce)
		return f.instr(in, m.full())
	}},
	{"bias-relu", 50176, 32, biasReLU},
	{"bias-relu-tiny", 4, 8, biasReLU},
	{"bias-relu-narrow", 4099, 24, biasReLU},
	{"relu-grad-narrow", 4099, 3, reluGrad},
	{"relu-grad", 50176, 32, reluGrad},
	{"scaled-grad", 50176, 32, scaledGrad},
	{"relu-grad-wide", 128, 1024, reluGrad},
	{"exp-sum", 1024, 256, expSum},
	{"exp-sum-short", 128, 10, expSum},
	{"row-max", 1024, 256, reducing(program.ReduceMax, matrices.perRow)},
	{"row-sum", 1024, 256, reducing(program.ReduceSum, matrices.perRow)},
	{"column-sum", 1024, 256, reducing(program.ReduceSum, matrices.perCol)},
	{"column-sum-short", 50176, 32, reducing(program.ReduceSum, matrices.perCol)},
	{"to-channels-first", 64, 3136, transpose},
	{"to-channels-last", 3136, 64, transpose},
	{"transpose", 1024, 1024, transpose},
	{"times-zero", 1024, 1024, timesZero},
}

func BenchmarkMap(b *testing.B) {
	for _, w := range workloads {
		m := matrices{memory{}, prim.Float32, w.rows, w.cols}
		b.Run(w.name, func(b *testing.B) {
			kernel, step := m.compile(b, w.instr(m), newPools(b)[0], isa.Active()), new(program.Step)
			for b.Loop() {
				kernel.Launch(step)
			}
		})
	}
}

func TestWorkloads(t *testing.T) {
	pools, limit := newPools(t), 150_000
	if testing.Short() {
		limit = 4000
	}
	for _, w := range workloads {
		for _, dtype := range floatTypes {
			m := matrices{memory{}, dtype, min(w.rows, limit/w.cols), w.cols}
			instr, step := w.instr(m), new(program.Step)
			want, tolerance := evaluate(instr, m.memory, step), map[prim.DType]float64{prim.Float32: 2e-5, prim.Float64: 1e-12}[dtype]
			m.run(t, pools, instr, step, func(level isa.Level, got memory) { requireClose(t, instr, level, got, want, tolerance) })
			m.requireNoAllocation(t, pools, instr, step)
		}
	}
}

func TestOperandsLargerThanTheCache(t *testing.T) {
	pools := newPools(t)
	for _, build := range []func(matrices, *formula) *program.Instr{biasReLU, scaledGrad} {
		for _, shape := range [][2]int{{8209, 33}, {1901, 144}, {1, 270_001}} {
			m := matrices{memory{}, prim.Float32, shape[0], shape[1]}
			instr, step := build(m, new(formula)), new(program.Step)
			steps := m.compile(t, instr, pools[0], isa.Active()).(*mapKernel).steps
			if !slices.ContainsFunc(steps, fetches) {
				t.Errorf("%v fetches nothing ahead", instr)
			}
			want := evaluate(instr, m.memory, step)
			m.run(t, pools, instr, step, func(level isa.Level, got memory) { requireClose(t, instr, level, got, want, 2e-5) })
		}
	}
}

func fetches(s step) bool { return len(s.fetches) > 0 }

func TestRowsDoNotDependOnTheirNumber(t *testing.T) {
	pools := newPools(t)
	widths := []int{1, 10, 300, 2500, 140_001}
	if testing.Short() {
		widths = widths[:4]
	}
	for _, w := range workloads {
		for _, cols := range widths {
			if !slices.Contains([]string{"normalize-grad-sums", "exp-sum", "row-sum"}, w.name) {
				continue
			}
			alone := map[isa.Level][]float64{}
			for _, rows := range []int{1, 2, 7} {
				m := matrices{memory{}, prim.Float32, rows, cols}
				instr := w.instr(m)
				m.run(t, pools, instr, new(program.Step), func(level isa.Level, got memory) {
					var first []float64
					for _, out := range instr.Out {
						first = append(first, got.get(out, 0))
					}
					if rows == 1 {
						alone[level] = first
					} else if !slices.Equal(first, alone[level]) {
						t.Errorf("%s at %v, %d×%d: the first row gives %v, but %v alone", w.name, level, rows, cols, first, alone[level])
					}
				})
			}
		}
	}
}

func TestLongSumsStayAccurate(t *testing.T) {
	if testing.Short() {
		t.Skip("needs millions of elements")
	}
	pools := newPools(t)
	const long = 1 << 22
	for _, shape := range [][]int{{long, 2}, {2, long}} {
		m, f := memory{}, new(formula)
		f.result(f.constant(0.1), program.ReduceSum)
		out := broadcast(m.tensor(prim.Float32, notANumber, 2), shape, 2/shape[0], 2/shape[1])
		m.run(t, pools, f.instr(nil, out), new(program.Step), func(level isa.Level, got memory) {
			if sum := got.get(out, 1); !(math.Abs(sum/(0.1*long)-1) < 2e-6) {
				t.Errorf("%v, %v: the sum is %v, want %v", level, shape, sum, 0.1*long)
			}
		})
	}
}

func TestOneBadElementReachesTheResult(t *testing.T) {
	pools := newPools(t)
	for _, c := range []struct {
		build func(matrices, *formula) *program.Instr
		bad   float64
	}{
		{timesZero, math.Inf(1)},
		{timesZero, math.NaN()},
		{reducing(program.ReduceMax, matrices.perRow), math.NaN()},
		{reducing(program.ReduceMax, matrices.perCol), math.NaN()},
	} {
		for _, at := range []int{0, 1234, 67*75 - 1} {
			m := matrices{memory{}, prim.Float32, 67, 75}
			instr, step := c.build(m, new(formula)), new(program.Step)
			m.dtype.Set(m.memory[instr.In[0].Buffer], at, c.bad)
			want := evaluate(instr, m.memory, step)
			m.run(t, pools, instr, step, func(level isa.Level, got memory) { requireClose(t, instr, level, got, want, 0) })
		}
	}
}

func TestTilesAreSweptNoMoreThanNeeded(t *testing.T) {
	type cost struct{ passes, registers int }
	for name, want := range map[string]cost{
		"gelu": {7, 2}, "normalize": {2, 1}, "bias-relu": {2, 1}, "times-zero": {1, 0}, "row-sum": {1, 0}, "transpose": {1, 0},
	} {
		w := workloads[slices.IndexFunc(workloads, func(w workload) bool { return w.name == name })]
		m := matrices{memory{}, prim.Float32, 64, w.cols}
		k := m.compile(t, w.instr(m), newPools(t)[0], isa.Portable).(*mapKernel)
		got := cost{registers: k.scratchBytes / tileBytes}
		for _, s := range k.steps {
			if s.shape >= byBoth {
				got.passes++
			}
		}
		if got != want {
			t.Errorf("%s costs %+v, want %+v", name, got, want)
		}
	}
}

func TestOnlyCostlyMapsAreSplit(t *testing.T) {
	pool := newPools(t)[1]
	for _, w := range workloads {
		if want, ok := map[string]bool{"lstm-cell": true, "row-sum": false}[w.name]; ok {
			m := matrices{memory{}, prim.Float32, 32, w.cols}
			if k := m.compile(t, w.instr(m), pool, isa.Portable).(*mapKernel); k.tasks > 1 != want {
				t.Errorf("%s has %d tasks on two threads", w.name, k.tasks)
			}
		}
	}
}

func TestMalformedInstructionsAreRefused(t *testing.T) {
	pool := newPools(t)[0]
	for complaint, spoil := range map[string]func(*program.Instr){
		"not a pointwise op":  func(i *program.Instr) { i.Op = program.MatMul },
		"a half type":         func(i *program.Instr) { i.Op = program.Convert },
		"addresses":           func(i *program.Instr) { i.In = nil },
		"one result for each": func(i *program.Instr) { i.Expr = nil },
		"must be f32 or f64":  func(i *program.Instr) { i.Out[0].Buffer.DType = prim.Int64 },
		"is f64[4 8]":         func(i *program.Instr) { i.In[0].Buffer.DType = prim.Float64 },
		"is empty":            func(i *program.Instr) { i.Out[0].Shape = []int{0, 8} },
		"term 2 uses":         func(i *program.Instr) { i.Expr.Terms[2].B = 3 },
		"names no term":       func(i *program.Instr) { i.Expr.Results[0].Term = 9 },
	} {
		instr := biasReLU(matrices{memory{}, prim.Float32, 4, 8}, new(formula))
		spoil(instr)
		if _, err := Compile(instr, make([]*device.Arg, 3), pool, isa.Active()); err == nil || !strings.Contains(err.Error(), complaint) {
			t.Errorf("got %v, want an error with %q", err, complaint)
		}
	}
}
