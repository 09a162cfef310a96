package pointwise

import (
	"math"
	"testing"

	"github.com/x448/float16"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// long is enough elements for several tasks, except under emulation.
func long() int {
	if testing.Short() {
		return 2501
	}
	return 200_001
}

// expect runs an instruction and compares its outputs, element by element.
func (m memory) expect(t *testing.T, instr *program.Instr, step *program.Step, tolerance float64, want func(out, i int) float64) {
	t.Helper()
	pools := newPools(t)
	m.run(t, pools, instr, step, func(level isa.Level, got memory) {
		for out, o := range instr.Out {
			for i := range o.Count() {
				if x, y := got.get(o, i), want(out, i); !(math.Abs(x-y) <= tolerance*(1+math.Abs(y))) {
					t.Fatalf("%v of %v%v at %v: element %d of output %d is %v, want %v", instr.Op, o.DType(), o.Shape, level, i, out, x, y)
				}
			}
		}
	})
	m.requireNoAllocation(t, pools, instr, step)
}

func TestGatherAndScatterAdd(t *testing.T) {
	for _, dtype := range floatTypes {
		for _, size := range [][4]int{{1, 1, 1, 1}, {3, 5, 9, 1}, {2, 7, 3, 33}, {5, 11, long() / 200, 40}} {
			batches, rows, picks, width := size[0], size[1], size[2], size[3]
			m, small := memory{}, func(i int) float64 { return float64(i%101 - 50) }
			table, picked := m.tensor(dtype, small, batches, rows, width), m.tensor(dtype, small, batches, picks, width)
			indices := program.Contiguous(m.add(prim.Int64, picks), 0, picks)
			for i := range picks {
				prim.As[int64](m[indices.Buffer])[i] = int64(i * i % rows)
			}
			source := func(i int) int {
				pick := i / width % picks
				return (i/width/picks*rows+pick*pick%rows)*width + i%width
			}
			gather := &program.Instr{Op: program.Gather, In: []program.Operand{table, indices}, Out: []program.Operand{picked}}
			m.expect(t, gather, new(program.Step), 0, func(_, i int) float64 { return small(source(i)) })

			sums := make([]float64, table.Count())
			for i := range picked.Count() {
				sums[source(i)] += small(i)
			}
			table.Mode = program.AddIfAccumulating
			scatter := &program.Instr{Op: program.ScatterAdd, In: []program.Operand{picked, indices}, Out: []program.Operand{table}}
			m.expect(t, scatter, new(program.Step), 0, func(_, i int) float64 { return sums[i] })
			m.expect(t, scatter, &program.Step{Accumulate: true}, 0, func(_, i int) float64 { return sums[i] + small(i) })
		}
	}
}

func TestRandom(t *testing.T) {
	for _, dtype := range floatTypes {
		for distribution, tolerance := range map[prim.Distribution]float64{prim.Uniform: 0, prim.Normal: 1e-7} {
			m, step := memory{}, &program.Step{Seed: 5}
			out := m.tensor(dtype, notANumber, long()/10)
			instr := &program.Instr{Op: program.Random, Out: []program.Operand{out}, Distribution: distribution, Stream: 3}
			m.expect(t, instr, step, tolerance, func(_, i int) float64 { return distribution.Draw(step.Key(3), uint64(i)) })
		}
	}
}

func TestConvertThereAndBack(t *testing.T) {
	for _, dtype := range floatTypes {
		for half, precision := range map[prim.DType]float64{prim.Float16: 0x1p-12, prim.BFloat16: 0x1p-9} {
			m := memory{}
			floats, halves := m.tensor(dtype, wave, long()), program.Contiguous(m.add(half, long()), 0, long())
			narrow := &program.Instr{Op: program.Convert, In: []program.Operand{floats}, Out: []program.Operand{halves}}
			value := func(i int) float64 {
				bits := prim.As[uint16](m[halves.Buffer])[i]
				if half == prim.Float16 {
					return float64(float16.Frombits(bits).Float32())
				}
				return float64(math.Float32frombits(uint32(bits) << 16))
			}
			m.run(t, newPools(t), narrow, new(program.Step), func(level isa.Level, got memory) {
				defer func(blank []byte) { m[halves.Buffer] = blank }(m[halves.Buffer])
				m[halves.Buffer] = got[halves.Buffer]
				for i := range long() {
					if !(math.Abs(value(i)-float64(float32(wave(i)))) <= precision) {
						t.Fatalf("%v: %v %v became %v %v", level, dtype, wave(i), half, value(i))
					}
				}
			})
			m.compile(t, narrow, newPools(t)[0], isa.Active()).Launch(new(program.Step))
			widen := &program.Instr{Op: program.Convert, In: narrow.Out, Out: narrow.In}
			m.expect(t, widen, new(program.Step), 0, func(_, i int) float64 { return value(i) })
		}
	}
}

func TestUpdate(t *testing.T) {
	for dtype, tolerance := range map[prim.DType]float64{prim.Float32: 1e-6, prim.Float64: 1e-14} {
		for _, rule := range []prim.Rule{
			{LearningRate: 0.1},
			{LearningRate: 0.1, Momentum: 0.9, WeightDecay: 0.1},
			{Method: prim.Adam, LearningRate: 0.01, Beta1: 0.9, Beta2: 0.99, Epsilon: 1e-8, Step: 3},
		} {
			for _, scale := range []float64{0.5, math.NaN()} {
				m, n := memory{}, long()/4
				instr := &program.Instr{Op: program.Update}
				instr.In = []program.Operand{m.tensor(dtype, wave, n), m.tensor(dtype, func(int) float64 { return scale })}
				for part := range 1 + rule.Moments() {
					instr.Out = append(instr.Out, m.tensor(dtype, func(i int) float64 { return 2 + wave(i+part+1) }, n))
				}
				m.expect(t, instr, &program.Step{Rule: rule}, tolerance, func(out, i int) float64 {
					var x [3]float64
					for part, o := range instr.Out {
						x[part] = m.get(o, i)
					}
					if !math.IsNaN(scale) {
						x[0], x[1], x[2] = rule.Apply(x[0], m.get(instr.In[0], i)*scale, x[1], x[2])
					}
					return x[out]
				})
			}
		}
	}
}
