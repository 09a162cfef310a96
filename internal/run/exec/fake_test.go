package exec

import (
	"context"
	"fmt"
	"hash/adler32"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

// fake is an accelerator that computes with the CPU device, in memory of its
// own, and keeps a transcript. Its clock counts: a kernel takes a second, and a
// collective ten, during which the compute stream goes on.
type fake struct {
	device.Device
	transcript    []string
	compute, comm fakeStream
	arriving      []func()
	failure       error
}

func newFake(t *testing.T) (*fake, *Executor) {
	f := &fake{Device: cpu.New(1)}
	f.compute, f.comm = fakeStream{fake: f, name: "compute"}, fakeStream{fake: f, name: "comm"}
	t.Cleanup(func() { must(t, f.Close()) })
	return f, New(f, Groups{})
}

func (f *fake) note(format string, args ...any) {
	f.transcript = append(f.transcript, fmt.Sprintf(format, args...))
}

// take returns the transcript since it was last taken.
func (f *fake) take() string {
	lines := f.transcript
	f.transcript = nil
	return strings.Join(lines, "; ")
}

func (f *fake) Traits() device.Traits  { return device.Traits{Name: "fake"} }
func (f *fake) Compute() device.Stream { return &f.compute }
func (f *fake) Comm() device.Stream    { return &f.comm }

func (f *fake) AllocShared(_ context.Context, size int, _ *comm.Comm) (*device.Block, error) {
	return f.Alloc(size)
}

func (f *fake) UploadAhead(dst device.Arg, src []byte, _ device.Event) error {
	f.note("upload %d", len(src))
	return f.Upload(dst, src)
}

func (f *fake) DownloadLater(dst []byte, src device.Arg) error {
	f.note("download %d", len(dst))
	contents := slices.Clone(src.Block.Host[src.Offset:][:len(dst)])
	f.arriving = append(f.arriving, func() { copy(dst, contents) })
	return nil
}

func (f *fake) Checksum(src device.Arg, size int) (uint32, error) {
	return adler32.Checksum(src.Block.Host[src.Offset:][:size]), nil
}

type launcher func(*program.Step)

func (l launcher) Launch(step *program.Step) { l(step) }

func (f *fake) Compile(in *program.Instr, args []*device.Arg) (device.Kernel, error) {
	return f.CompileBatch(program.Program{in}, [][]*device.Arg{args})
}

// CompileBatch runs a batch backwards, which shows if its members depend on each other.
func (f *fake) CompileBatch(instrs []*program.Instr, args [][]*device.Arg) (device.Kernel, error) {
	kernels, labels := make([]device.Kernel, len(instrs)), make([]string, len(instrs))
	for i, in := range instrs {
		kernel, err := f.Device.Compile(in, args[i])
		if err != nil {
			return nil, err
		}
		kernels[i], labels[i] = kernel, in.Label
	}
	return launcher(func(step *program.Step) {
		f.note("%s", strings.Join(labels, "+"))
		f.compute.now = f.compute.now.Add(time.Second)
		for _, kernel := range slices.Backward(kernels) {
			kernel.Launch(step)
		}
	}), nil
}

func (f *fake) Collective(in *program.Instr, _ *device.Arg, _ *comm.Comm) (device.Kernel, error) {
	return launcher(func(*program.Step) {
		f.note("start %s", in.Label)
		f.comm.now = f.comm.now.Add(10 * time.Second)
	}), nil
}

type fakeEvent struct{ at time.Time }

func (e *fakeEvent) Time() time.Time { return e.at }

func (f *fake) NewEvent() (device.Event, error) { return &fakeEvent{}, nil }

type fakeStream struct {
	*fake
	name string
	now  time.Time
}

func (s *fakeStream) Record(e device.Event) { e.(*fakeEvent).at = s.now }
func (s *fakeStream) Err() error            { return s.failure }

func (s *fakeStream) Wait(e device.Event) {
	if e.Time().After(s.now) {
		s.now = e.Time()
	}
}

func (s *fakeStream) Synchronize() error {
	s.note("finish %s", s.name)
	if s.name == "compute" {
		for _, deliver := range s.arriving {
			deliver()
		}
		s.arriving = nil
	}
	return s.failure
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func vector(class program.Class, n int) program.Operand {
	return program.Contiguous(&program.Buffer{DType: prim.Float32, Len: n, Class: class}, 0, n)
}

// plus returns the instruction dst = src + constant.
func plus(label string, phase program.Phase, dst, src program.Operand, constant float64) *program.Instr {
	in := program.NewMap()
	in.Label, in.Phase = label, phase
	return in.Yield(dst, in.Apply(prim.Add, in.Load(src), in.Const(constant)), program.NoReduce)
}

func exchange(name string, phase program.Phase, v program.Operand) (start, wait *program.Instr) {
	start, wait = program.Exchange(&program.Collective{Name: name}, v)
	start.Phase, wait.Phase = phase, phase
	return start, wait
}

func load(t *testing.T, e *Executor, p ...*program.Instr) *Executable {
	t.Helper()
	x, err := e.Load(p, false)
	must(t, err)
	return x
}

func run(t *testing.T, x *Executable, kind Kind, moves ...int) {
	t.Helper()
	must(t, x.Run(&program.Step{}, kind, moves))
}

func contents(t *testing.T, e *Executor, v program.Operand) []float32 {
	t.Helper()
	values := make([]float32, v.Buffer.Len)
	must(t, e.Read(prim.Bytes(values), v.Buffer, 0))
	return values
}

// onBoth runs a test on the CPU device and on the accelerator.
func onBoth(t *testing.T, test func(*testing.T, *Executor)) {
	t.Run("cpu", func(t *testing.T) {
		d := cpu.New(1)
		defer d.Close()
		test(t, New(d, Groups{}))
	})
	t.Run("accelerator", func(t *testing.T) {
		_, e := newFake(t)
		test(t, e)
	})
}
