// Package device is the boundary between the executor and hardware: memory,
// kernels, a compute stream, a communication stream, and events between them.
package device

import (
	"context"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/program"
)

// Device runs instructions. One goroutine at a time uses it, and makes every
// call other than Traits and Close between Enter and Leave.
type Device interface {
	Traits() Traits
	// Enter ties the calling goroutine to its thread and that thread to the
	// device; Leave undoes it. Pairs may nest.
	Enter()
	Leave()

	// Alloc returns zeroed memory, aligned to 256 bytes.
	Alloc(size int) (*Block, error)
	// AllocShared is Alloc for memory that the group's collectives work on.
	// All ranks of the group call it together.
	AllocShared(ctx context.Context, size int, group *comm.Comm) (*Block, error)
	Free(*Block)
	// Upload copies to the device in the compute stream's order. The caller
	// may reuse src as soon as it returns.
	Upload(dst Arg, src []byte) error
	// Download copies from the device in the compute stream's order, and waits.
	Download(dst []byte, src Arg) error

	// Compile prepares an instruction for the compute stream. args holds the
	// addresses of its inputs, then its outputs. Their fields may change
	// between launches, so a kernel reads them anew each time.
	Compile(instr *program.Instr, args []*Arg) (Kernel, error)
	// Collective prepares a Start instruction for the communication stream.
	// All ranks of the group prepare their collectives in the same order.
	Collective(instr *program.Instr, arg *Arg, group *comm.Comm) (Kernel, error)

	Compute() Stream
	Comm() Stream
	NewEvent() (Event, error)

	// Close frees all that the device still holds. It returns after a failure too.
	Close() error
}

// Accelerator is a Device with memory of its own. There every launch and every
// wait has a price, so it has ways to make fewer.
type Accelerator interface {
	Device
	// UploadAhead is Upload beside the compute stream: the copy waits only for
	// the event, and compute work that is queued later waits for the copy.
	UploadAhead(dst Arg, src []byte, after Event) error
	// DownloadLater is Download without the wait. dst is filled by the time
	// that the compute stream has next been synchronized.
	DownloadLater(dst []byte, src Arg) error
	// Checksum tells versions of some memory apart without copying it to the
	// host. size is a positive multiple of 4. It waits.
	Checksum(src Arg, size int) (uint32, error)
	// CompileBatch is Compile for instructions that may run at the same time.
	CompileBatch(instrs []*program.Instr, args [][]*Arg) (Kernel, error)
}

// Precision is what a GPU may round the operands of float32 products to.
type Precision uint8

// Sums are float32 under all of them.
const (
	FullPrecision Precision = iota
	TF32
	BF16
)

func (p Precision) String() string { return [...]string{"float32", "tf32", "bfloat16"}[p] }

// Traits tells the compiler and the executor how a device differs from others.
type Traits struct {
	Name string
	// HostMemory means that Block.Host is the memory itself, so that the
	// executor can point a block at a user's tensor in place of copying it.
	// A device without it is an Accelerator.
	HostMemory bool
	// FusesAttention means that the device takes the Attention ops.
	FusesAttention bool
}

// Block is one allocation: Host on a device with HostMemory, else Addr.
type Block struct {
	Host []byte
	Addr uintptr
	Size int
}

// Arg is the address of an operand's first element; Offset is in bytes.
type Arg struct {
	Block  *Block
	Offset int
	// Length, of a collective's vector, is where its Start's In[0] lies, if it has one.
	Length *Arg
}

// Kernel is a prepared instruction or collective.
type Kernel interface {
	// Launch queues the work on the stream that it was prepared for. It
	// allocates nothing, and does not keep step. A failure is reported by the
	// streams' Err and Synchronize.
	Launch(step *program.Step)
}

// Stream runs what is queued on it in order. After a failure it drops all work.
type Stream interface {
	// Record makes the event fire once all work queued so far has finished.
	Record(Event)
	// Wait holds later work until the event's latest Record has fired.
	Wait(Event)
	// Synchronize waits for all queued work. A dead peer is an error, never a hang.
	Synchronize() error
	// Err returns the failure so far, without waiting.
	Err() error
}

// Event is a point in a stream.
type Event interface {
	// Time returns when the event fired, on the host's clock. It is valid once
	// the stream that recorded it has been synchronized.
	Time() time.Time
}

// PatternOf says what a Start instruction asks of a group.
func PatternOf(collective *program.Collective) (comm.Kind, comm.Op) {
	kind := [...]comm.Kind{
		program.AllReduce: comm.AllReduce, program.AllGather: comm.AllGather, program.ReduceScatter: comm.ReduceScatter,
	}[collective.Kind]
	if collective.Mean {
		return kind, comm.Mean
	}
	return kind, comm.Sum
}
