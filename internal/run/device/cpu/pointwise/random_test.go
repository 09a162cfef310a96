package pointwise

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// mapMaker draws a Map. Its inputs are small integers, and it keeps every term
// an integer that float32 holds, so that the result is exact however it is
// contracted or summed, and any slip shows.
type mapMaker struct {
	*rand.Rand
	formula
	memory memory
	dtype  prim.DType
	shape  []int
	bounds []float64 // of each term's magnitude
}

func (m *mapMaker) drawShape() {
	sizes := []int{1, 1, 2, 2, 3, 4, 5, 7, 8, 10, 16, 17, 32, 33, 64, 100, 257, 1024, 1030, 2500, 9000, 140_000}
	limit := []int{100, 3000, 3000, 30_000, 30_000, 300_000}[m.IntN(6)]
	if testing.Short() {
		limit = min(limit, 6000)
	}
	for range []int{0, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5, 8}[m.IntN(12)] {
		room, _ := slices.BinarySearch(sizes, limit/prim.Count(m.shape)+1)
		m.shape = append(m.shape, sizes[m.IntN(room)])
	}
	m.Shuffle(len(m.shape), func(i, j int) { m.shape[i], m.shape[j] = m.shape[j], m.shape[i] })
}

func (m *mapMaker) drawAxes(oneIn int) []bool {
	axes := make([]bool, len(m.shape))
	for i := range axes {
		axes[i] = m.IntN(oneIn) == 0
	}
	return axes
}

// drawOperand lays out a view, perhaps permuted or with gaps, that has stride 0
// on the flat axes.
func (m *mapMaker) drawOperand(flat []bool) program.Operand {
	o := program.Operand{Offset: m.IntN(4), Shape: m.shape, Strides: make([]int, len(m.shape))}
	order := m.Perm(len(m.shape))
	if m.IntN(4) > 0 {
		slices.Sort(order)
	}
	stride, gaps := 1, m.IntN(4) == 0
	for _, axis := range slices.Backward(order) {
		switch {
		case m.shape[axis] == 1:
			o.Strides[axis] = m.IntN(50)
		case flat == nil || !flat[axis]:
			if gaps {
				stride += m.IntN(3)
			}
			o.Strides[axis] = stride
			stride *= m.shape[axis]
		}
	}
	o.Buffer = m.memory.tensor(m.dtype, func(int) float64 { return float64(m.IntN(7) - 3) }, o.Offset+o.Span()+m.IntN(2)*20).Buffer
	return o
}

func (m *mapMaker) drawTerm(inputs int) {
	fns := []prim.Fn{
		prim.Add, prim.Add, prim.Sub, prim.Sub, prim.Mul, prim.Mul, prim.Mul, prim.Mul, prim.Mul, prim.Neg, prim.Abs, prim.Sign,
		prim.Floor, prim.ReLU, prim.Max, prim.Min, prim.Less, prim.LessEq, prim.Equal, prim.NotEqual, prim.Pow,
	}
	recent := func() int { return len(m.Terms) - 1 - m.IntN(min(len(m.Terms), 1+m.IntN(2)*20)) }
	bound := 3.0
	switch leaf := len(m.Terms) == 0 || m.IntN(3) == 0; {
	case leaf && inputs > 0 && m.IntN(5) > 0:
		m.load(m.IntN(inputs))
	case leaf:
		m.constant(float64(m.IntN(7) - 3))
	default:
		fn, a, b := fns[m.IntN(len(fns))], recent(), m.IntN(len(m.Terms))
		if m.IntN(2) == 0 {
			a, b = b, a
		}
		if fn == prim.Pow {
			b = m.constant(float64(1 + m.IntN(3)))
			m.bounds = append(m.bounds, m.Terms[b].Value)
		}
		bound = m.bounds[a] + m.bounds[b]
		if fn == prim.Mul || fn == prim.Pow {
			bound = fn.Eval(m.bounds[a], m.bounds[b])
		}
		if bound*float64(prim.Count(m.shape)) > 1<<23 {
			fn, bound = prim.Min, max(m.bounds[a], m.bounds[b])
		}
		m.apply(fn, a, b)
	}
	m.bounds = append(m.bounds, bound)
}

func (m *mapMaker) draw() *program.Instr {
	m.drawShape()
	var in, out, overwritable []program.Operand
	for range m.IntN(6) {
		if m.IntN(2) == 0 {
			in = append(in, m.drawOperand(m.drawAxes(2)))
		} else {
			in = append(in, m.drawOperand(nil))
			overwritable = append(overwritable, in[len(in)-1])
		}
	}
	for range 1 + m.IntN([]int{3, 10, 30}[m.IntN(3)]) {
		m.drawTerm(len(in))
	}
	reduced := m.drawAxes(2)
	for i := range 1 + m.IntN(4) {
		reduce := []program.Reduce{program.NoReduce, program.NoReduce, program.ReduceSum, program.ReduceSum, program.ReduceMax}[m.IntN(5)]
		var o program.Operand
		switch {
		case reduce != program.NoReduce:
			o = m.drawOperand(reduced)
		case len(overwritable) > 0 && m.IntN(2) == 0:
			o, overwritable = overwritable[0], overwritable[1:]
		default:
			o = m.drawOperand(nil)
		}
		o.Mode = []program.Mode{program.Overwrite, program.Overwrite, program.Add, program.AddIfAccumulating}[m.IntN(4)]
		out = append(out, o)
		m.result(len(m.Terms)-1-min(i, 1)*m.IntN(len(m.Terms)), reduce)
	}
	return m.instr(in, out...)
}

// evaluate runs a Map one point at a time, in float64.
func evaluate(instr *program.Instr, before memory, step *program.Step) memory {
	shape := instr.Out[0].Shape
	index := make([]int, len(shape))
	address := func(o *program.Operand) int {
		at := o.Offset
		for axis, i := range index {
			at += i * o.Strides[axis]
		}
		return at
	}
	values := make([]float64, len(instr.Expr.Terms))
	inputs := make([][]byte, len(instr.In))
	for i, o := range instr.In {
		inputs[i] = before[o.Buffer]
	}
	totals, seen := make([][]float64, len(instr.Out)), make([][]bool, len(instr.Out))
	for i, o := range instr.Out {
		totals[i], seen[i] = make([]float64, o.Buffer.Len), make([]bool, o.Buffer.Len)
	}
	for range prim.Count(shape) {
		for i, term := range instr.Expr.Terms {
			switch term.Fn {
			case prim.Load:
				values[i] = instr.In[term.A].Buffer.DType.Get(inputs[term.A], address(&instr.In[term.A]))
			case prim.Const:
				values[i] = term.Value
			default:
				values[i] = term.Fn.Eval(values[term.A], values[term.B])
			}
		}
		for i, result := range instr.Expr.Results {
			switch at, x := address(&instr.Out[i]), values[result.Term]; {
			case !seen[i][at]:
				totals[i][at], seen[i][at] = x, true
			case result.Reduce == program.ReduceSum:
				totals[i][at] += x
			default:
				totals[i][at] = max(totals[i][at], x)
			}
		}
		for axis := len(shape) - 1; axis >= 0; axis-- {
			index[axis] = (index[axis] + 1) % shape[axis]
			if index[axis] > 0 {
				break
			}
		}
	}
	after := before.clone()
	for i, o := range instr.Out {
		for at, x := range totals[i] {
			if step.Adds(o.Mode) {
				x += before.get(o, at)
			}
			if seen[i][at] {
				o.DType().Set(after[o.Buffer], at, x)
			}
		}
	}
	return after
}

// requireClose compares all of every buffer, so it also finds stray writes.
func requireClose(t *testing.T, instr *program.Instr, level isa.Level, got, want memory, tolerance float64) {
	t.Helper()
	for buffer, expected := range want {
		actual := got[buffer]
		for i := range buffer.Len {
			x, y := buffer.DType.Get(actual, i), buffer.DType.Get(expected, i)
			if x != y && !(math.Abs(x-y) <= tolerance*(1+math.Abs(y))) && (!math.IsNaN(x) || !math.IsNaN(y)) {
				t.Fatalf("%s at %v: element %d of %p is %v, want %v\nin %v\nout %v\n%v", instr.Label, level, i, buffer, x, y, instr.In, instr.Out, *instr.Expr)
			}
		}
	}
}

func TestRandomMapsAreExact(t *testing.T) {
	cases := 1000
	if testing.Short() {
		cases = 150
	} else if os.Getenv("LOCKSTEP_LONG_TESTS") == "1" {
		cases = 3000
	}
	pools := newPools(t)
	for seed := range cases {
		m := mapMaker{Rand: rand.New(rand.NewPCG(uint64(seed), 1)), memory: memory{}, dtype: floatTypes[seed%2]}
		instr, step := m.draw(), &program.Step{Accumulate: m.IntN(2) == 0}
		instr.Label = fmt.Sprint("seed ", seed)
		want := evaluate(instr, m.memory, step)
		m.memory.run(t, pools, instr, step, func(level isa.Level, got memory) { requireClose(t, instr, level, got, want, 0) })
		if seed%10 == 0 {
			m.memory.requireNoAllocation(t, pools, instr, step)
		}
		if prim.Count(m.shape) >= workPerTask/4 {
			m.blur()
			m.memory.run(t, pools, instr, step, func(isa.Level, memory) {})
		}
	}
}

// blur makes the inputs fractions, so that the order of a sum shows in its bits.
func (m *mapMaker) blur() {
	for buffer, bytes := range m.memory {
		for i := range buffer.Len {
			m.dtype.Set(bytes, i, m.dtype.Get(bytes, i)+1/float64(3+i%1009))
		}
	}
}
