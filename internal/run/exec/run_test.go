package exec

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

func same[T comparable](t *testing.T, got T, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestBoundMemoryIsReadAndWrittenByTheRun(t *testing.T) {
	onBoth(t, func(t *testing.T, e *Executor) {
		in, both, out, temp, state := vector(program.External, 2), vector(program.External, 2), vector(program.External, 2), vector(program.Temp, 2), vector(program.State, 2)
		x := load(t, e, plus("", 0, temp, in, 1), plus("", 0, out, temp, 10), plus("", 0, both, both, 5), plus("", 0, state, state, 1))
		same(t, [3]External(x.Externals), [3]External{{in.Buffer, true, false}, {out.Buffer, false, true}, {both.Buffer, true, true}})

		input, updated, output, read := []float32{1, 2}, []float32{3, 4}, make([]float32, 2), make([]float32, 1)
		must(t, errors.Join(e.Bind(in.Buffer, prim.Bytes(input)), e.Bind(both.Buffer, prim.Bytes(updated)), e.Point(out.Buffer, prim.Bytes(output))))
		must(t, e.ReadAfterRun(prim.Bytes(read), state.Buffer, 1))
		run(t, x, Kind{})
		same(t, fmt.Sprint(output, updated, read), "[12 13] [8 9] [1]")

		must(t, e.Bind(in.Buffer, prim.Bytes([]float32{7, 8})))
		same(t, fmt.Sprint(contents(t, e, in)), "[7 8]")
		run(t, x, Kind{})
		same(t, fmt.Sprint(input, output, updated, read), "[1 2] [18 19] [13 14] [1]")
	})
}

func TestCopiesSurroundOneWait(t *testing.T) {
	f, e := newFake(t)
	first, second, out, unused := vector(program.External, 1), vector(program.External, 2), vector(program.External, 2), vector(program.External, 3)
	x := load(t, e, plus("a", 0, first, first, 1), plus("b", 0, out, second, 1), plus("c", 0, out, second, 1), plus("skipped", program.Idle, unused, unused, 1))
	for _, v := range []program.Operand{first, second, unused} {
		must(t, e.Bind(v.Buffer, make([]byte, v.Buffer.Bytes())))
	}
	must(t, e.Point(out.Buffer, make([]byte, 8)))
	run(t, x, Kind{})
	same(t, f.take(), "finish comm; upload 4; a; upload 8; b; c; download 4; download 8; finish compute")
	run(t, x, Kind{})
	same(t, f.take(), "a; b; c; download 4; download 8; finish compute")
}

func TestSteadyMemoryIsSentOnlyWhenItChanges(t *testing.T) {
	for _, n := range []int{3, 3 * digestChunk / 4} {
		f, e := newFake(t)
		frozen, values := vector(program.External, n), make([]float32, n)
		x := load(t, e, plus("a", 0, vector(program.Temp, n), frozen, 1))
		sent := func() bool {
			must(t, e.BindSteady(frozen.Buffer, prim.Bytes(values)))
			run(t, x, Kind{})
			return strings.Contains(f.take(), "upload")
		}
		same(t, [2]bool{sent(), sent()}, [2]bool{true, false})
		for _, at := range []int{0, n / 2, n - 1} {
			values[at]++
			same(t, [2]bool{sent(), sent()}, [2]bool{true, false})
		}
		must(t, e.Write(frozen.Buffer, 0, prim.Bytes([]float32{9})))
		same(t, sent(), true)
	}
}

func TestAChecksumCoversItsRange(t *testing.T) {
	onBoth(t, func(t *testing.T, e *Executor) {
		state, seen := vector(program.State, 5), map[uint32]bool{}
		for at := range 5 {
			must(t, e.Write(state.Buffer, at, prim.Bytes([]float32{1.1})))
			sum, err := e.Checksum(state.Buffer, 1, 3)
			must(t, err)
			same(t, seen[sum], at == 4)
			seen[sum] = true
		}
	})
}

func TestKindsPickPhases(t *testing.T) {
	f, e := newFake(t)
	v := vector(program.State, 1)
	start, wait := exchange("statistics", program.Forward, v)
	x := load(t, e, plus("forward", program.Forward, v, v, 1), start, wait, plus("backward", program.Backward, v, v, 1),
		plus("idle", program.Idle, v, v, 1), plus("sync", program.Sync, v, v, 1), plus("always", program.Always, v, v, 1))
	run(t, x, Kind{})
	f.take()
	for kind, want := range map[Kind]string{
		{}:                       "forward; start statistics; backward; always",
		{Sync: true}:             "forward; start statistics; backward; sync; always",
		{Idle: true}:             "start statistics; idle; always",
		{Sync: true, Idle: true}: "start statistics; idle; sync; always",
	} {
		run(t, x, kind)
		same(t, f.take(), want+"; finish compute")
	}
}

func TestOperandsFollowTheirSlices(t *testing.T) {
	onBoth(t, func(t *testing.T, e *Executor) {
		table := vector(program.State, 6)
		rows, _ := table.Reshape([]int{3, 2})
		x := load(t, e, program.Fill(rows.Slice(0, 1, 1, 1, 1).With(program.Add), 1))
		for _, move := range []int{1, 1, -1} {
			run(t, x, Kind{}, 0, move)
		}
		same(t, fmt.Sprint(contents(t, e, table)), "[1 1 0 0 2 2]")
		must(t, e.Clear(table.Buffer))
		same(t, fmt.Sprint(contents(t, e, table)), "[0 0 0 0 0 0]")
	})
}

func TestProgramsShareAnArenaThatGrows(t *testing.T) {
	onBoth(t, func(t *testing.T, e *Executor) {
		through := func(n int) (*Executable, program.Operand) {
			temp, state := vector(program.Temp, n), vector(program.State, n)
			return load(t, e, plus("", 0, temp, state, 1), plus("", 0, state, temp, 1)), state
		}
		small, first := through(4)
		large, second := through(5000)
		run(t, small, Kind{})
		run(t, large, Kind{})
		run(t, small, Kind{})
		same(t, [3]float32{contents(t, e, first)[3], contents(t, e, second)[4999], float32(e.arena.Size / 1000)}, [3]float32{4, 2, 20})
	})
}

func TestHostInstructions(t *testing.T) {
	onBoth(t, func(t *testing.T, e *Executor) {
		before, after, state := vector(program.Temp, 2), vector(program.Temp, 2), vector(program.State, 2)
		var failure error
		swap := &program.Instr{Op: program.Host, In: []program.Operand{before}, Out: []program.Operand{after}, Host: func(in, out [][]byte) error {
			copy(out[0], in[0])
			slices.Reverse(prim.As[float32](out[0]))
			return failure
		}}
		x := load(t, e, plus("", 0, before, state, 1), swap, plus("", 0, state, after, 0))
		must(t, e.Write(state.Buffer, 1, prim.Bytes([]float32{5})))
		run(t, x, Kind{})
		failure = errors.New("no such class")
		read := []float32{-1}
		must(t, e.ReadAfterRun(prim.Bytes(read), state.Buffer, 0))
		same(t, x.Run(&program.Step{}, Kind{}, nil), failure)
		same(t, fmt.Sprint(contents(t, e, state)), "[6 1]")
		failure = nil
		run(t, x, Kind{})
		same(t, read[0], -1) // it belonged to the run that failed
	})
}

func TestAFailedCollectiveStopsTheRunAtItsWait(t *testing.T) {
	f, e := newFake(t)
	v := vector(program.State, 1)
	start, wait := exchange("bucket", program.Sync, v)
	x := load(t, e, start, wait, plus("update", program.Sync, v, v, 1))
	run(t, x, Kind{Sync: true})
	f.take()
	f.failure = errors.New("rank 1 died")
	same(t, x.Run(&program.Step{}, Kind{Sync: true}, nil), f.failure)
	same(t, f.take(), "start bucket")
}

func TestAnOperandPastItsBufferIsRefused(t *testing.T) {
	_, e := newFake(t)
	v := vector(program.State, 4)
	v.Offset++
	if _, err := e.Load(program.Program{plus("layer 3", 0, v, v, 1)}, false); err == nil || !strings.Contains(err.Error(), "layer 3") {
		t.Error(err)
	}
}

// timeline prints spans as index:start-end, in seconds of the run.
func timeline(x *Executable, spans iter.Seq[Span]) string {
	var parts []string
	for span := range spans {
		parts = append(parts, fmt.Sprintf("%d:%v-%v", span.Index, span.Start.Sub(x.Began()).Seconds(), span.End.Sub(x.Began()).Seconds()))
	}
	return strings.Join(parts, " ")
}

func TestCollectivesOverlapCompute(t *testing.T) {
	a, b, other := vector(program.State, 1), vector(program.State, 1), vector(program.State, 1)
	startA, waitA := exchange("a", program.Sync, a)
	startB, waitB := exchange("b", program.Sync, b)
	p := program.Program{plus("", 0, a, a, 1), startA, plus("", 0, b, b, 1), startB, plus("", 0, other, other, 1), waitA, plus("", program.Sync, a, a, 1), waitB}
	_, e := newFake(t)
	x := load(t, e, p...)
	run(t, x, Kind{Sync: true})
	same(t, x.Timing(), Timing{Total: 21 * time.Second, Comm: 20 * time.Second, Exposed: 17 * time.Second})
	same(t, timeline(x, x.CommSpans()), "1:1-11 3:11-21")
	same(t, timeline(x, x.ComputeSpans()), "0:0-3 6:11-12 8:21-21")

	must(t, x.Mark([]int{0, 2, 6}))
	run(t, x, Kind{Sync: true})
	same(t, timeline(x, x.ComputeSpans()), "0:0-1 2:1-3 6:11-12 8:21-21")
	run(t, x, Kind{})
	same(t, x.Timing(), Timing{Total: 3 * time.Second})
	same(t, timeline(x, x.ComputeSpans()), "0:0-1 2:1-3 6:3-3")

	traced, err := e.Load(p, true)
	must(t, err)
	run(t, traced, Kind{})
	same(t, timeline(traced, traced.ComputeSpans()), "0:0-1 2:1-2 4:2-3")
}

func TestACollectiveMayOutlastItsRun(t *testing.T) {
	f, e := newFake(t)
	weights := vector(program.State, 1)
	start, wait := exchange("gather", program.Always, weights)
	x, other := load(t, e, wait, plus("step", 0, weights, weights, 1), start), load(t, e, plus("evaluate", 0, weights, weights, 0))
	run(t, x, Kind{})
	same(t, x.Timing(), Timing{Total: time.Second})
	run(t, x, Kind{})
	same(t, x.Timing(), Timing{Total: 11 * time.Second, Comm: 10 * time.Second, Exposed: 10 * time.Second})
	f.take()
	run(t, other, Kind{})
	same(t, f.take(), "finish comm; evaluate; finish compute")
}

func TestASteadyRunAllocatesNothing(t *testing.T) {
	d := cpu.New(1)
	defer d.Close()
	e := New(d, Groups{})
	in, state, memory, step := vector(program.External, 8), vector(program.State, 8), make([]byte, 32), &program.Step{}
	x := load(t, e, plus("", 0, state, in, 1))
	same(t, testing.AllocsPerRun(10, func() {
		must(t, e.Bind(in.Buffer, memory))
		must(t, e.ReadAfterRun(memory, state.Buffer, 0))
		must(t, x.Run(step, Kind{}, nil))
		x.Timing()
	}), 0)
}
