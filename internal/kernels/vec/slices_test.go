package vec

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/x448/float16"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

func TestSumInOrder(t *testing.T) { everywhere(t, testSumInOrder[float32], testSumInOrder[float64]) }

func testSumInOrder[T Float](t *testing.T, level isa.Level) {
	random := newRandom()
	for round, n := range append([]int{0, stretch + 5}, lengths...) {
		srcs := make([][]T, 1+round%5)
		for i := range srcs {
			srcs[i] = sprinkle(random, guarded[T](t, random, n))
		}
		want, scale := slices.Clone(srcs[0]), 1/T(len(srcs))
		for i := range want {
			for _, src := range srcs[1:] {
				want[i] += src[i]
			}
			want[i] *= scale
		}
		for _, dst := range [][]T{guarded[T](t, random, n), srcs[random.IntN(len(srcs))]} {
			For[T](level).SumInOrder(dst, srcs, scale)
			if !slices.EqualFunc(dst, want, same) {
				t.Fatalf("%d sources of %d: wrong bits", len(srcs), n)
			}
		}
	}
}

func TestOverwrite(t *testing.T) {
	random := newRandom()
	const room = 16 << 10
	src := make([]byte, room)
	for i := range src {
		src[i] = byte(1 + random.IntN(255))
	}
	for range 2000 {
		// Half of the offsets are aligned, as a string move needs.
		offset := func() int { return random.IntN(128) << (5 * random.IntN(2)) }
		from, at, n := src[offset():][:random.IntN(room/2)], offset(), random.IntN(room/2)
		got, want := make([]byte, room), make([]byte, room)
		if moved := Overwrite(got[at:at+n], from); moved != copy(want[at:at+n], from) || !bytes.Equal(got, want) {
			t.Fatalf("%d bytes into %d at %d: moved %d, and the result differs from copy's", len(from), n, at, moved)
		}
	}
}

var rules = []prim.Rule{
	{LearningRate: 0.1},
	{LearningRate: 0.1, WeightDecay: 0.2, Momentum: 0.9},
	{LearningRate: 0.1, WeightDecay: 0.2, Momentum: 0.9, Nesterov: true},
	{LearningRate: 0.1, WeightDecay: 0.2, Decoupled: true},
	{Method: prim.Adam, LearningRate: 0.01, WeightDecay: 0.2, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-2, Step: 1},
	{Method: prim.Adam, LearningRate: 0.01, WeightDecay: 0.2, Beta1: 0.8, Beta2: 0.99, Epsilon: 1e-8, Step: 7, Decoupled: true},
}

func TestUpdate(t *testing.T) { everywhere(t, testUpdate[float32], testUpdate[float64]) }

func testUpdate[T Float](t *testing.T, level isa.Level) {
	const scale = 0.75
	random := newRandom()
	for round, n := range append([]int{0, stretch + 5}, lengths...) {
		for index, rule := range rules {
			if n > stretch && index != len(rules)-1 {
				continue
			}
			clearGrad := (round+index)%2 == 0
			var state, before [4][]T // w, g, m and v
			for i := range 2 + rule.Moments() {
				state[i] = guarded[T](t, random, n)
			}
			for i, x := range state[3] {
				state[3][i] = x*x + 0.01
			}
			for i := range before {
				before[i] = append(slices.Clone(state[i]), make([]T, n-len(state[i]))...)
			}
			For[T](level).Update(&rule, scale, state[0], state[1], state[2], state[3], clearGrad)
			for i := range n {
				w, g, m, v := before[0][i:i+1], before[1][i:i+1], before[2][i:i+1], before[3][i:i+1]
				var want [4]float64
				want[0], want[2], want[3] = rule.Apply(float64(w[0]), float64(g[0])*scale, float64(m[0]), float64(v[0]))
				if !clearGrad {
					want[1] = float64(g[0])
				}
				if n < stretch {
					For[T](level).Update(&rule, scale, w, g, m, v, clearGrad)
				}
				for part := range 2 + rule.Moments() {
					got := state[part][i]
					if !near(got, want[part], 4*epsilon[T]()*(1+math.Abs(want[part]))) || n < stretch && !same(got, before[part][i]) {
						t.Fatalf("%+v, part %d, element %d of %d: got %v, alone %v, want %v", rule, part, i, n, got, before[part][i], want[part])
					}
				}
			}
		}
	}
}

func TestSoftmax(t *testing.T) { everywhere(t, testSoftmax[float32], testSoftmax[float64]) }

func testSoftmax[T Float](t *testing.T, level isa.Level) {
	const scale = 1.5
	random := newRandom()
	for _, n := range lengths {
		hiding := guarded[T](t, random, n)
		for i := 1; i < n; i += 2 {
			hiding[i] = T([]float64{-1e9, math.Inf(-1), -1000}[i%3])
		}
		for _, mask := range [][]T{nil, hiding} {
			row, want, sum := guarded[T](t, random, n), make([]float64, n), 0.0
			for i := range row {
				want[i] = math.Exp(scale * float64(row[i]))
				if mask != nil {
					want[i] *= math.Exp(float64(mask[i]))
				}
				sum += want[i]
			}
			For[T](level).Softmax(row, mask, scale)
			grads, mean := guarded[T](t, random, n), 0.0
			for i, got := range row {
				if !near(got, want[i]/sum, 20*epsilon[T]()*want[i]/sum) {
					t.Fatalf("softmax, element %d of %d: got %v, want %v", i, n, got, want[i]/sum)
				}
				mean += float64(grads[i]) * float64(got)
			}
			before := slices.Clone(grads)
			For[T](level).SoftmaxGrad(grads, row, scale)
			for i, got := range grads {
				if want := scale * float64(row[i]) * (float64(before[i]) - mean); !near(got, want, 20*epsilon[T]()*float64(row[i])) {
					t.Fatalf("gradient, element %d of %d: got %v, want %v", i, n, got, want)
				}
			}
		}
		for _, x := range []T{-1e30, 1e30} {
			row := slices.Repeat([]T{x}, n)
			if For[T](level).Softmax(row, nil, 1); !near(row[n-1], 1/float64(n), epsilon[T]()) {
				t.Fatalf("%d entries of %v give %v", n, x, row)
			}
			row[random.IntN(n)] = T(math.NaN())
			if For[T](level).Softmax(row, nil, 1); slices.ContainsFunc(row, func(p T) bool { return !math.IsNaN(float64(p)) }) {
				t.Fatalf("a NaN among %d entries gives %v", n, row)
			}
		}
	}
}

func TestFloat16(t *testing.T) {
	testHalf(t, prim.Float16, 0x7C00, func(x uint16) float32 { return float16.Frombits(x).Float32() })
}

func TestBFloat16(t *testing.T) {
	testHalf(t, prim.BFloat16, 0x7F80, func(x uint16) float32 { return math.Float32frombits(uint32(x) << 16) })
}

func testHalf(t *testing.T, half prim.DType, infinity uint16, value func(uint16) float32) {
	const nan = 0x7FFF
	in := []float32{math.Float32frombits(0x7F80_0001), math.Float32frombits(0xFFFF_FFFF), math.MaxFloat32}
	want := []uint16{nan, nan, infinity}
	// Each half goes back to itself, and each midpoint to its even neighbour.
	halves := make([]uint16, 1<<16+3)
	for i := range halves {
		x := uint16(i)
		low, high := value(x), value(x+1)
		halves[i], in, want = x, append(in, low), append(want, x)
		if middle := low + (high-low)/2; !math.IsNaN(float64(middle)) && !math.IsInf(float64(middle), 0) {
			in = append(in, math.Nextafter32(middle, low), middle, math.Nextafter32(middle, high))
			want = append(want, x, x+x&1, x+1)
		}
	}

	portable := make([]uint16, len(in))
	SetFor(prim.Float32, isa.Portable).Narrow(half, portable, in)
	for _, level := range isa.Available() {
		set := SetFor(prim.Float32, level)
		narrow, wide := make([]uint16, len(in)), guarded[float32](t, newRandom(), len(halves))
		set.Narrow(half, narrow, in)
		for i, got := range narrow {
			if !same(value(got), value(want[i])) || got != portable[i] {
				t.Fatalf("%v: %v narrows to %#x, want %#x", level, in[i], got, want[i])
			}
		}
		set.Widen(half, wide, halves)
		for i, got := range wide {
			if !same(got, value(halves[i])) {
				t.Fatalf("%v: %#x widens to %v", level, halves[i], got)
			}
		}
	}
}

func TestFunctionsWorkAndAllocateNothing(t *testing.T) {
	a, b, halves := make([]float32, 40), make([]float32, 40), make([]uint16, 40)
	allocations := testing.AllocsPerRun(10, func() {
		clear(a)
		For[float32](active).Softmax(a[:32], nil, 1)
		SumInOrder(b, [][]float32{a, a}, 16)
		Update(&prim.Rule{LearningRate: 32}, 2, b, a, nil, nil, true)
		ToFloat16(halves, b)
		FromFloat16(a, halves)
		ToBFloat16(halves, a)
		FromBFloat16(b, halves)
		For[float32](active).SoftmaxGrad(a, b, 2)
	})
	if allocations != 0 || b[0] != -1 || a[0] != 66 {
		t.Errorf("%v allocations, and results %v and %v; want none, -1 and 66", allocations, b[0], a[0])
	}
}
