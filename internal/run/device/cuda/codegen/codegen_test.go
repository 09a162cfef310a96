package codegen

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// These tests check plans. The kernels run in testing/gpu.

func dense(shape ...int) program.Operand {
	return program.Contiguous(&program.Buffer{Len: prim.Count(shape)}, 0, shape...)
}

func planOf(t *testing.T, instr *program.Instr) *Plan {
	t.Helper()
	plan, err := Lower(instr, device.FullPrecision)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func sum(x program.Operand, kept ...int) *program.Instr {
	instr := program.NewMap()
	return instr.Yield(dense(kept...).Expand(x.Shape), instr.Load(x), program.ReduceSum)
}

func TestMagicDividesEveryIndex(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 100_000 {
		d := 1 + random.IntN(narrowLimit-1)>>random.IntN(31)
		m, near := magic(d), random.IntN(1<<31)/d*d
		for _, n := range []int{0, d - 1, d, max(near-1, 0), near, 1<<31 - 1} {
			high := uint32(uint64(n) * uint64(uint32(m)) >> 32)
			if got := int((high + uint32(n)) >> (m >> 32)); got != n/d {
				t.Fatalf("%d / %d came to %d", n, d, got)
			}
		}
	}
}

func TestSizesAndConstantsShareASource(t *testing.T) {
	sources := map[string]bool{}
	for n := 2; n < 200; n++ {
		instr := program.NewMap()
		value := instr.Apply(prim.Mul, instr.Load(dense(1, n).Expand([]int{3 * n, n})), instr.Const(1/float64(n)))
		sources[planOf(t, instr.Yield(dense(3*n, n), value, program.NoReduce)).Calls[0].Kernel.Source] = true
	}
	if len(sources) != 1 {
		t.Errorf("%d sources", len(sources))
	}
}

func TestIndicesAreNarrowWhereTheyFit(t *testing.T) {
	sparse := dense(2, 2)
	sparse.Strides = []int{1 << 31, 1}
	for _, c := range []struct {
		instr *program.Instr
		index string
	}{
		{program.Fill(dense(1<<10, 1<<19), 0), "int"},
		{program.Fill(dense(1<<10, 1<<21), 0), "i64"},
		{program.Copy(dense(2, 2), sparse), "i64"},
		{sum(dense(1).Expand([]int{1 << 31}), 1), "i64"},
	} {
		if !strings.Contains(planOf(t, c.instr).Calls[0].Kernel.Source, "typedef "+c.index+" I;") {
			t.Errorf("%v is not indexed by %s", c.instr, c.index)
		}
	}
}

func TestContiguousAxesNeedNoDivision(t *testing.T) {
	transposed := func() program.Operand { return dense(4, 5, 6).Select([]int{2, 0, 1}) }
	if source := planOf(t, program.Copy(transposed(), transposed())).Calls[0].Kernel.Source; strings.Contains(source, "PEEL") {
		t.Error(source)
	}
}

func TestLongReductionsFillTheGPU(t *testing.T) {
	for _, instr := range []*program.Instr{sum(dense(1<<22), 1), sum(dense(1<<16, 64), 1, 64), sum(dense(64, 8, 1<<13), 1, 8, 1)} {
		plan := planOf(t, instr)
		if blocks := plan.Calls[0].Kernel.Blocks; len(plan.Calls) != 1 || blocks < enoughBlocks || plan.Scratch > instr.In[0].Buffer.Bytes()/100 {
			t.Errorf("%v: %d launches, the first of %d blocks, and %d bytes", instr, len(plan.Calls), blocks, plan.Scratch)
		}
	}
}

func TestHeadsOfAttentionAreStridedBatches(t *testing.T) {
	heads := func() program.Operand { return dense(8, 10, 2, 6).Select([]int{0, 2, 1, 3}) }
	plan := planOf(t, &program.Instr{
		Op: program.MatMul, In: []program.Operand{heads(), heads().Select([]int{0, 1, 3, 2})}, Out: []program.Operand{dense(8, 2, 10, 10)},
	})
	want := &Plan{}
	for head := range 2 {
		want.Calls = append(want.Calls, Call{Gemm: &Gemm{
			M: 10, N: 10, K: 6, Batch: 8,
			A: Matrix{Ref{1, head * 6 * 4}, true, 12, 120},
			B: Matrix{Ref{0, head * 6 * 4}, false, 12, 120},
			C: Matrix{Ref{2, head * 100 * 4}, false, 10, 200},
		}})
	}
	if difference := cmp.Diff(want.Calls, plan.Calls); difference != "" {
		t.Error(difference)
	}
}

func TestConvolutionsBoundTheirMemory(t *testing.T) {
	window := prim.Window{Size: [2]int{3, 3}, Stride: [2]int{1, 1}, Pad: [2]int{1, 1}, Dilation: [2]int{1, 1}}
	filter := dense(64, 64, 3, 3)
	plan := planOf(t, &program.Instr{
		Op: program.Conv, Window: window, In: []program.Operand{dense(256, 56, 56, 64), filter}, Out: []program.Operand{dense(256, 56, 56, 64)},
	})
	rows := 0
	for _, call := range plan.Calls {
		if call.Gemm != nil {
			rows += call.Gemm.N
		}
	}
	if rows != 256*56*56 || plan.Scratch > patchBytes+filter.Buffer.Bytes() {
		t.Errorf("%d positions in %d bytes", rows, plan.Scratch)
	}
}

func TestWhatCannotRunIsRefused(t *testing.T) {
	bytes := dense(3)
	bytes.Buffer.DType = prim.Byte
	for want, instr := range map[string]*program.Instr{
		"no kernel for host": {Op: program.Host, Out: []program.Operand{dense(1)}},
		"no map on u8":       program.Fill(bytes, 0),
		"smaller batch":      {Op: program.MatMul, In: []program.Operand{dense(1<<31, 2), dense(2, 2)}, Out: []program.Operand{dense(1<<31, 2)}},
	} {
		instr.Label = "layer 7"
		if _, err := Lower(instr, device.FullPrecision); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "layer 7") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAttentionsMemoryIsLinearInTheLength(t *testing.T) {
	for _, length := range []int{1 << 10, 1 << 15} {
		heads := func() program.Operand { return dense(2, length, 4, 64).Select([]int{0, 2, 1, 3}) }
		three := func() []program.Operand { return []program.Operand{heads(), heads(), heads()} }
		plan := planOf(t, &program.Instr{Op: program.AttentionGrad, In: append(three(), heads()), Out: three()})
		if limit := 2*scoreBytes + 7*heads().Buffer.Bytes(); plan.Scratch > limit {
			t.Errorf("%d bytes at length %d", plan.Scratch, length)
		}
	}
}

func TestPrecisionChoosesTheOperandsType(t *testing.T) {
	type choice struct {
		operands prim.DType
		tf32     bool
		lead     int
	}
	for _, c := range []struct {
		precision device.Precision
		rows      int
		want      choice
	}{
		{device.FullPrecision, 100, choice{prim.Float32, false, 99}},
		{device.TF32, 100, choice{prim.Float32, true, 99}},
		{device.BF16, 100, choice{prim.BFloat16, false, 104}},
		{device.BF16, 8, choice{prim.Float32, true, 99}},
	} {
		plan, err := Lower(&program.Instr{Op: program.MatMul, In: []program.Operand{dense(c.rows, 70), dense(70, 99)}, Out: []program.Operand{dense(c.rows, 99)}}, c.precision)
		if err != nil {
			t.Fatal(err)
		}
		g := plan.Calls[len(plan.Calls)-1].Gemm
		if got := (choice{g.Operands, g.TF32, g.A.Lead}); got != c.want || g.DType != prim.Float32 {
			t.Errorf("%v, %d rows: got %+v", c.precision, c.rows, got)
		}
	}
}
