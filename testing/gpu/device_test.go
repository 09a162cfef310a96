//go:build gpu

package gpu

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/ebitengine/purego"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda"
)

func floats(shape ...int) program.Operand {
	return program.Contiguous(&program.Buffer{DType: prim.Float32, Len: prim.Count(shape)}, 0, shape...)
}

// scaling compiles the multiplication of n floats by a factor, in place.
func scaling(t testing.TB, d device.Device, arg *device.Arg, n int, factor float64) device.Kernel {
	t.Helper()
	x := floats(n)
	kernel, err := d.Compile(&program.Instr{Op: program.Map, In: operands(x), Out: operands(x), Expr: &program.Expr{
		Terms: []program.Term{{Fn: prim.Load}, {Fn: prim.Const, Value: factor}, {Fn: prim.Mul, B: 1}}, Results: []program.Result{{Term: 2}},
	}}, []*device.Arg{arg, arg})
	must(t, err)
	return kernel
}

func newEvent(t testing.TB, d device.Device) device.Event {
	t.Helper()
	event, err := d.NewEvent()
	must(t, err)
	return event
}

func TestCopiesOutliveTheirSource(t *testing.T) {
	t.Setenv("STANDIN_SCHEDULE", "slow-compute")
	d := open(t, 0, 1)
	want := make([]byte, 40<<20)
	block, err := d.Alloc(len(want))
	must(t, err)
	if block.Addr%256 != 0 || !bytes.Equal(download[byte](t, d, block), want) {
		t.Fatal("new memory is not aligned zeros")
	}
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	// The GPU is kept busy, so that the host goes round the pinned ring ahead of it.
	busy := scaling(t, d, &device.Arg{Block: upload(t, d, []float32{1})}, 1, 1)
	for range 500 {
		busy.Launch(&program.Step{})
	}
	source := make([]byte, len(want))
	for at, i := 0, 0; at < len(want); i++ {
		piece := source[:min([]int{1, 0, 300_001, 4 << 20, 9<<20 + 3}[i%5], len(want)-at)]
		copy(piece, want[at:])
		must(t, d.Upload(device.Arg{Block: block, Offset: at}, piece))
		clear(piece)
		at += len(piece)
	}
	if !bytes.Equal(download[byte](t, d, block), want) {
		t.Error("the bytes came back changed")
	}
}

func TestArgumentsMayMoveBetweenLaunches(t *testing.T) {
	d := open(t, 0, 1)
	first, second := upload(t, d, []float32{1, 2}), upload(t, d, []float32{3, 4})
	arg := &device.Arg{Block: first}
	kernel := scaling(t, d, arg, 1, 10)
	kernel.Launch(&program.Step{})
	*arg = device.Arg{Block: second, Offset: 4}
	kernel.Launch(&program.Step{})
	if got := append(download[float32](t, d, first), download[float32](t, d, second)...); !slices.Equal(got, []float32{10, 2, 3, 40}) {
		t.Error(got)
	}
}

func TestEventsTellTheHostsTime(t *testing.T) {
	d := open(t, 0, 1)
	first, second := newEvent(t, d), newEvent(t, d)
	const gap = 50 * time.Millisecond
	for range 2 {
		before := time.Now()
		d.Compute().Record(first)
		must(t, d.Compute().Synchronize())
		time.Sleep(gap)
		d.Comm().Record(second)
		must(t, d.Comm().Synchronize())
		began, ended := first.Time(), second.Time()
		if began.Before(before.Add(-gap)) || ended.Sub(began) < gap*9/10 || ended.After(time.Now()) {
			t.Errorf("the events fired %v and %v after the start", began.Sub(before), ended.Sub(before))
		}
	}
}

func TestLaunchesDoNotAllocate(t *testing.T) {
	d := open(t, 0, 1)
	in, out := &device.Arg{Block: upload(t, d, make([]float32, 4))}, &device.Arg{Block: upload(t, d, make([]float32, 4))}
	product, err := d.Compile(&program.Instr{Op: program.MatMul, ReLU: true, In: operands(floats(2, 2), floats(2, 2)), Out: operands(floats(2, 2))}, []*device.Arg{in, in, out})
	must(t, err)
	step, event, data := &program.Step{}, newEvent(t, d), make([]byte, 16)
	if n := testing.AllocsPerRun(20, func() {
		d.Enter()
		must(t, d.Upload(*in, data))
		product.Launch(step)
		d.Compute().Record(event)
		d.Comm().Wait(event)
		must(t, d.Download(data, *out))
		d.Leave()
	}); n > 0 {
		t.Errorf("%v allocations in a step", n)
	}
}

func TestAChecksumSeesEveryBitAndPlace(t *testing.T) {
	d := open(t, 0, 1)
	words, seen := make([]int32, 200_003), map[uint32]bool{}
	sum := func() uint32 {
		block := upload(t, d, append(words, int32(len(seen)))) // the last word is not covered
		defer d.Free(block)
		sum, err := d.(device.Accelerator).Checksum(device.Arg{Block: block}, 4*len(words))
		must(t, err)
		return sum
	}
	zeros := sum()
	seen[zeros] = true
	for _, at := range []int{0, 1, 256, 70_000, len(words) - 1} {
		for _, word := range []int32{1, -1 << 31} {
			words[at] = word
			got := sum()
			if seen[got] {
				t.Errorf("%#x at %d goes unseen", word, at)
			}
			words[at], seen[got] = 0, true
		}
	}
	if sum() != zeros {
		t.Error("equal memory has different checksums")
	}
}

func TestRunningOutOfMemorySparesTheDevice(t *testing.T) {
	d := open(t, 0, 1)
	_, err := d.Alloc(1 << 50)
	wantError(t, err, "out of memory", "1.0 PiB", "smaller batch")
	if got := download[int32](t, d, upload(t, d, []int32{7})); got[0] != 7 {
		t.Error(got)
	}
}

func TestKernelsAreCompiledOnce(t *testing.T) {
	needStandIn(t)
	cache := t.TempDir()
	t.Setenv("XDG_CACHE_HOME", cache)
	compiled := func(name string, want int) {
		t.Run(name, func(t *testing.T) {
			before, d := count(compilations), open(t, 0, 1)
			arg := &device.Arg{Block: upload(t, d, slices.Repeat([]float32{1}, 1000))}
			for n := 2; n <= 1000; n++ {
				scaling(t, d, arg, n, float64(n))
			}
			scaling(t, d, arg, 2, 3).Launch(&program.Step{})
			if got := download[float32](t, d, arg.Block)[:3]; !slices.Equal(got, []float32{3, 3, 1}) {
				t.Error(got)
			}
			if got := count(compilations) - before; got != want {
				t.Errorf("%d compilations, want %d", got, want)
			}
		})
	}
	compiled("empty cache", 1)
	compiled("full cache", 0)
	files, err := filepath.Glob(filepath.Join(cache, "lockstep", "cuda", "*"))
	must(t, err)
	must(t, os.Truncate(files[0], 40))
	compiled("damaged cache", 1)
	t.Setenv("XDG_CACHE_HOME", files[0])
	compiled("unusable cache", 1)
}

func TestCloseFreesEverything(t *testing.T) {
	needStandIn(t)
	before := count(liveObjects)
	d, err := cuda.Open(1, 2, device.FullPrecision)
	must(t, err)
	d.Enter()
	arg := &device.Arg{Block: upload(t, d, make([]float32, 9))}
	scaling(t, d, arg, 9, 2).Launch(&program.Step{})
	d.Comm().Record(newEvent(t, d))
	d.Leave()
	must(t, d.Close())
	must(t, d.Close())
	if left := count(liveObjects) - before; left != 0 {
		t.Errorf("%d objects are left in the driver", left)
	}
	wantError(t, d.Compute().Err(), "closed")
}

func TestAFaultIsReportedAndSticks(t *testing.T) {
	needStandIn(t)
	alone(t, func() {
		d := open(t, 0, 1)
		arg := &device.Arg{Block: upload(t, d, []float32{1})}
		kernel := scaling(t, d, arg, 1, 2)
		purego.SyscallN(hook("libcuda.so.1", "standin_fault"))
		kernel.Launch(&program.Step{})
		for _, err := range []error{d.Compute().Err(), d.Comm().Synchronize(), d.Download(make([]byte, 4), *arg)} {
			wantError(t, err, "GPU 0", "map", "IllegalAddress")
		}
	})
}
