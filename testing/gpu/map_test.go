//go:build gpu

package gpu

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// product has the terms x0, x1, x0·x1, 0.25 and x0·x1 + 0.25.
func product(results ...program.Result) *program.Expr {
	return &program.Expr{Results: results, Terms: []program.Term{
		{Fn: prim.Load}, {Fn: prim.Load, A: 1}, {Fn: prim.Mul, B: 1}, {Fn: prim.Const, Value: 0.25}, {Fn: prim.Add, A: 2, B: 3},
	}}
}

func reduction(how program.Reduce) *program.Expr {
	return &program.Expr{Terms: []program.Term{{Fn: prim.Load}}, Results: []program.Result{{Reduce: how}}}
}

func TestEveryFunctionMatchesItsDefinition(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		values := []float64{0, math.Copysign(0, -1), 1, -1, 0.5, -0.5, 2, -3, 2.75, -7.25, 0x1p-20, 40, -40, 1000, -1000, math.Inf(1), math.Inf(-1), math.NaN()}
		n := len(values)
		x := b.fill(b.dense(n*n), func(i int) float64 { return values[i/n] })
		y := b.fill(b.dense(n*n), func(i int) float64 { return values[i%n] })
		for _, fns := range [][2]prim.Fn{{prim.Neg, prim.Add}, {prim.Add, prim.FnCount}} {
			expr := &program.Expr{Terms: []program.Term{{Fn: prim.Load}, {Fn: prim.Load, A: 1}}}
			instr := &program.Instr{Op: program.Map, Expr: expr, In: operands(x, y)}
			for fn := fns[0]; fn < fns[1]; fn++ {
				expr.Results = append(expr.Results, program.Result{Term: len(expr.Terms)})
				expr.Terms = append(expr.Terms, program.Term{Fn: fn, B: 1})
				instr.Out = append(instr.Out, b.dense(n*n))
			}
			after := b.run(b.gpu, instr, &program.Step{})
			for j, out := range instr.Out {
				fn := fns[0] + prim.Fn(j)
				for i := range n * n {
					got, want := b.dtype.Get(after[out.Buffer], out.Offset+i), fn.Eval(values[i/n], values[i%n])
					if b.dtype == prim.Float32 {
						want = float64(float32(want))
					}
					if !b.near(got, want, 1e-30) || want == 0 && math.Signbit(got) != math.Signbit(want) {
						b.Errorf("%v(%v, %v) = %v, want %v", fn, values[i/n], values[i%n], got, want)
					}
				}
			}
		}
	})
}

func TestMapOverAnyLayout(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		for _, shape := range [][]int{{}, {1}, {1025}, {37, 70}, {5, 1, 7, 33}, {2, 3, 2, 2, 3, 2, 2, 3}} {
			step, mode := b.anyMode()
			b.check(&program.Instr{
				Op: program.Map, Expr: product(program.Result{Term: 4}, program.Result{Term: 0}, program.Result{Term: 3}),
				In:  operands(b.scattered(shape), b.scattered(shape, 0, 3)),
				Out: operands(b.inMode(b.scattered(shape), mode, step), b.scattered(shape), b.dense(shape...)),
			}, step, 1)
		}
		x := b.scattered([]int{50, 60})
		b.check(&program.Instr{Op: program.Map, Expr: product(program.Result{Term: 4}), In: operands(x, b.dense(50, 60)), Out: operands(x)}, &program.Step{}, 1)
	})
}

func TestReductions(t *testing.T) {
	cases := []struct{ shape, over []int }{
		{[]int{1}, []int{0}}, {[]int{3}, []int{0}}, {[]int{100_003}, []int{0}},
		{[]int{300, 10}, []int{1}}, {[]int{7, 257}, []int{1}}, {[]int{3, 9001}, []int{1}}, {[]int{9, 1}, []int{1}},
		{[]int{10, 300}, []int{0}}, {[]int{2, 1000}, []int{0}}, {[]int{3001, 33}, []int{0}}, {[]int{20_000, 3}, []int{0}},
		{[]int{5, 300, 7}, []int{1}}, {[]int{6, 5, 2000}, []int{0, 2}}, {[]int{4, 3, 5, 6}, []int{0, 1, 2, 3}},
	}
	inBothTypes(t, func(b *bench) {
		for i, c := range cases {
			terms := 1
			for _, axis := range c.over {
				terms *= c.shape[axis]
			}
			for _, dense := range []bool{true, false}[:1+i%2] {
				x := b.scattered(c.shape)
				if dense {
					x = b.dense(c.shape...)
				}
				step := &program.Step{Accumulate: i%3 == 0}
				b.check(&program.Instr{
					Op:   program.Map,
					Expr: product(program.Result{Term: 4, Reduce: program.ReduceSum}, program.Result{Term: 2, Reduce: program.ReduceMax}, program.Result{Term: 2}),
					In:   operands(x, b.dense(c.shape...)),
					Out:  operands(b.inMode(b.scattered(c.shape, c.over...), program.AddIfAccumulating, step), b.scattered(c.shape, c.over...), b.dense(c.shape...)),
				}, step, terms)
			}
		}
	})
}

func TestMaximumPassesOnNaNAndInfinity(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		const length = 9000
		x := b.fill(b.dense(3, length), func(i int) float64 {
			if i == length-7 {
				return math.NaN()
			}
			return []float64{1, math.Inf(-1), -2}[i/length]
		})
		b.check(&program.Instr{Op: program.Map, Expr: reduction(program.ReduceMax), In: operands(x), Out: operands(b.scattered(x.Shape, 1))}, &program.Step{}, 1)
	})
}

func TestLongSumsStayAccurate(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		const length = 1 << 21
		// Broadcast down the first axis, two neighbouring values make a sum of columns.
		for _, layout := range [][2][]int{{{length}, {0}}, {{length, 2}, {0, 1}}} {
			x, out := b.strided(layout[0], layout[1]), b.strided(layout[0], layout[1])
			b.dtype.Set(b.contents[x.Buffer], x.Offset, 0.1)
			after := b.run(b.gpu, &program.Instr{Op: program.Map, Expr: reduction(program.ReduceSum), In: operands(x), Out: operands(out)}, &program.Step{})
			if got := b.dtype.Get(after[out.Buffer], out.Offset); !b.near(got, 0.1*length, 1) {
				b.Errorf("%d times 0.1 is %v", length, got)
			}
		}
	})
}

func TestARowsSumIgnoresTheOtherRows(t *testing.T) {
	inBothTypes(t, func(b *bench) {
		for _, length := range []int{7, 700, 20_000} {
			x := b.dense(40, length)
			var first []byte
			for _, rows := range []int{1, 2, 40} {
				x.Shape = []int{rows, length}
				out := b.strided(x.Shape, []int{1, 0})
				after := b.run(b.gpu, &program.Instr{Op: program.Map, Expr: reduction(program.ReduceSum), In: operands(x), Out: operands(out)}, &program.Step{})
				sum := after[out.Buffer][out.Offset*b.dtype.Size():][:b.dtype.Size()]
				if rows == 1 {
					first = sum
				} else if !bytes.Equal(sum, first) {
					b.Errorf("a row of %d sums differently among %d rows", length, rows)
				}
			}
		}
	})
}

func TestIndicesBeyond32Bits(t *testing.T) {
	d := open(t, 0, 1)
	const stride = 1<<30 + 5
	far, err := d.Alloc(4 * (2*stride + 2))
	if err != nil {
		t.Skip(err)
	}
	for row := range 3 {
		must(t, d.Upload(device.Arg{Block: far, Offset: 4 * row * stride}, prim.Bytes([]float32{float32(row + 1), float32(10 * row)})))
	}
	buffer := &program.Buffer{DType: prim.Float32}
	view := func(strides ...int) []program.Operand {
		return operands(program.Operand{Buffer: buffer, Shape: []int{3, 2}, Strides: strides})
	}
	for _, c := range []struct {
		how  program.Reduce
		out  []program.Operand
		want []float32
	}{
		{program.NoReduce, view(2, 1), []float32{1, 0, 2, 10, 3, 20}},
		{program.ReduceSum, view(0, 1), []float32{6, 30}},
	} {
		out := upload(t, d, make([]float32, len(c.want)))
		kernel, err := d.Compile(&program.Instr{Op: program.Map, Expr: reduction(c.how), In: view(stride, 1), Out: c.out}, []*device.Arg{{Block: far}, {Block: out}})
		must(t, err)
		kernel.Launch(&program.Step{})
		if got := download[float32](t, d, out); !slices.Equal(got, c.want) {
			t.Errorf("got %v, want %v", got, c.want)
		}
	}
}
