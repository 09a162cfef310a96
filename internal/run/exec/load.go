package exec

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// Executable is a program that is ready to run.
type Executable struct {
	*Executor
	// Externals are the buffers to bind before each run.
	Externals []External

	tasks      []task
	transfers  []*transfer // in the order that they start
	movable    []movable
	results    []*mirror // those that an instruction writes
	begin, end device.Event
	latestKind Kind
	traced     bool
}

// External is a buffer that the caller binds, and how the program uses it.
type External struct {
	Buffer        *program.Buffer
	Read, Written bool
}

// task is an instruction that is ready to run, or a batch of them of one phase.
type task struct {
	instr *program.Instr // the first of a batch
	// index is its place in the program. One that was put off takes that of the task before it.
	index  int
	marked device.Event // nil unless Mark asked for it
	// touched are the mirrors among the operands, and written those that are outputs.
	touched, written []*mirror
	kernel           device.Kernel
	transfer         *transfer
	host             *hostCall
	finished         device.Event // only when traced
}

// transfer holds a collective's events. One that outlasts the run has two sets
// in use: the next run starts it again before the last one's time is read.
type transfer struct {
	start            *program.Instr
	index            int // of the start
	ready, done      [2]device.Event
	current          int
	launches         int
	stalled, resumed device.Event
	// outlasts means that the wait comes first, and belongs to the run before.
	outlasts bool
}

// movable is an operand that follows slice bounds.
type movable struct {
	arg     *device.Arg
	offset  int
	operand *program.Operand
}

// Load places a program's temporaries and compiles its instructions. A traced
// one records when each instruction ends, so none of them share a launch.
func (e *Executor) Load(p program.Program, traced bool) (*Executable, error) {
	batches := slices.Collect(slices.Chunk(p, 1))
	if e.accelerator != nil && !traced {
		batches = batch(p)
	}
	offsets, size := arena.Place(simultaneous(batches))
	l := loader{
		Executable: &Executable{Executor: e, tasks: make([]task, len(batches)), traced: traced},
		offsets:    offsets, externals: map[*program.Buffer]int{}, transferOf: map[*program.Collective]*transfer{},
	}
	if err := e.growArena(size); err != nil {
		return nil, err
	}
	l.begin, l.end = l.event(), l.event()
	for i, index := range places(p, batches) {
		instrs := batches[i]
		l.tasks[i].index = index
		if err := l.prepare(&l.tasks[i], instrs); err != nil {
			return nil, fmt.Errorf("preparing %v for %s: %w", instrs[0].Op, instrs[0].Label, err)
		}
	}
	return l.Executable, l.err
}

type loader struct {
	*Executable
	offsets    map[*program.Buffer]int
	externals  map[*program.Buffer]int
	transferOf map[*program.Collective]*transfer
	err        error
}

func (l *loader) event() device.Event {
	event, err := l.Device.NewEvent()
	if err != nil {
		l.err = err
	}
	return event
}

func (l *loader) prepareBatch(t *task, instrs program.Program) (err error) {
	args := make([][]*device.Arg, len(instrs))
	for i, in := range instrs {
		args[i], err = l.addresses(t, in)
		if err != nil {
			return err
		}
	}
	t.kernel, err = l.accelerator.CompileBatch(instrs, args)
	return err
}

func (l *loader) prepare(t *task, instrs program.Program) error {
	in := instrs[0]
	t.instr = in
	if len(instrs) > 1 {
		return l.prepareBatch(t, instrs)
	}
	args, err := l.addresses(t, in)
	if err != nil {
		return err
	}
	if l.traced {
		t.finished = l.event()
	}
	if in.Collective != nil {
		if l.transferOf[in.Collective] == nil {
			l.transferOf[in.Collective] = &transfer{
				ready: [2]device.Event{l.event(), l.event()}, done: [2]device.Event{l.event(), l.event()},
				stalled: l.event(), resumed: l.event(), outlasts: in.Op == program.Wait,
			}
		}
		t.transfer = l.transferOf[in.Collective]
	}
	switch in.Op {
	case program.Wait:
	case program.Start:
		t.transfer.start, l.transfers = in, append(l.transfers, t.transfer)
		vector := args[len(args)-1]
		if len(in.In) > 0 {
			vector.Length = args[0]
		}
		t.transfer.index = t.index
		t.kernel, err = l.Device.Collective(in, vector, l.groups[in.Collective.Scope])
	case program.Host:
		t.host = newHostCall(l.Device, in, args)
	default:
		t.kernel, err = l.Device.Compile(in, args)
	}
	return err
}

func (l *loader) addresses(t *task, in *program.Instr) ([]*device.Arg, error) {
	args := make([]*device.Arg, 0, len(in.In)+len(in.Out))
	for operand, isOutput := range in.Operands() {
		buffer := operand.Buffer
		if operand.Offset+operand.Span() > buffer.Len {
			return nil, fmt.Errorf("internal error: %v reaches past its buffer", operand)
		}
		arg := &device.Arg{Block: &l.arena, Offset: l.offsets[buffer] + operand.Offset*buffer.DType.Size()}
		if buffer.Class != program.Temp {
			block, err := l.Block(buffer)
			if err != nil {
				return nil, err
			}
			arg.Block = block
		}
		if buffer.Class == program.External {
			l.noteExternal(t, buffer, isOutput)
		}
		if len(operand.Shifts) > 0 {
			l.movable = append(l.movable, movable{arg, arg.Offset, operand})
		}
		args = append(args, arg)
	}
	return args, nil
}

func (l *loader) noteExternal(t *task, buffer *program.Buffer, isOutput bool) {
	if _, listed := l.externals[buffer]; !listed {
		l.externals[buffer], l.Externals = len(l.Externals), append(l.Externals, External{Buffer: buffer})
	}
	use := &l.Externals[l.externals[buffer]]
	if m := l.mirrors[buffer]; m != nil {
		t.touched = append(t.touched, m)
		if isOutput {
			t.written = append(t.written, m)
		}
		if isOutput && !use.Written {
			l.results = append(l.results, m)
		}
	}
	use.Read, use.Written = use.Read || !isOutput, use.Written || isOutput
}
