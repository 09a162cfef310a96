// Package exec runs programs on a device: the instructions on its compute
// stream, the collectives on its communication stream, and events between them.
package exec

import (
	"context"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// Groups holds the ranks of each scope.
type Groups [program.ScopeCount]*comm.Comm

// Executor owns the memory that programs on one device share. Its methods are
// called between the device's Enter and Leave.
type Executor struct {
	Device device.Device
	// accelerator is the Device, or nil if that computes in host memory.
	accelerator device.Accelerator
	groups      Groups
	blocks      map[*program.Buffer]*device.Block
	mirrors     map[*program.Buffer]*mirror
	reads       []read // for the end of the next run
	// arena holds the temporaries of whichever program is running. Operands
	// point at the field, so it can grow after they were compiled.
	arena     device.Block
	allocated *device.Block
	latest    *Executable
}

// New returns an executor with no memory yet.
func New(dev device.Device, groups Groups) *Executor {
	e := &Executor{Device: dev, groups: groups, blocks: map[*program.Buffer]*device.Block{}, mirrors: map[*program.Buffer]*mirror{}}
	e.accelerator, _ = dev.(device.Accelerator)
	return e
}

// Block returns the memory of a State or External buffer. Where the device
// computes in host memory, an External's is empty until Bind points it somewhere.
func (e *Executor) Block(buffer *program.Buffer) (*device.Block, error) {
	if block := e.blocks[buffer]; block != nil {
		return block, nil
	}
	if buffer.Class == program.External && e.accelerator == nil {
		e.blocks[buffer] = &device.Block{Size: buffer.Bytes()}
		return e.blocks[buffer], nil
	}
	block, err := e.Device.Alloc(buffer.Bytes())
	if err != nil {
		return nil, err
	}
	e.blocks[buffer] = block
	if buffer.Class == program.External {
		e.mirrors[buffer] = &mirror{block: block}
	}
	return block, nil
}

// Share allocates a State buffer where collectives reach it fastest. All ranks call it together.
func (e *Executor) Share(buffer *program.Buffer, scope program.Scope) (err error) {
	if e.groups[scope].WorldSize() > 1 {
		e.blocks[buffer], err = e.Device.AllocShared(context.Background(), buffer.Bytes(), e.groups[scope])
	}
	return err
}

// Settle waits for the collectives that a run left in flight.
func (e *Executor) Settle() error { return e.Device.Comm().Synchronize() }

func (e *Executor) growArena(size int) error {
	if size <= e.arena.Size {
		return nil
	}
	if e.allocated != nil {
		e.Device.Free(e.allocated)
	}
	e.arena = device.Block{}
	block, err := e.Device.Alloc(size)
	e.allocated = block
	if err == nil {
		e.arena = *block
	}
	return err
}

// Release frees all memory, and leaves the device open.
func (e *Executor) Release() {
	for buffer, block := range e.blocks {
		if block != nil {
			e.Device.Free(block)
		}
		delete(e.blocks, buffer)
	}
	if e.allocated != nil {
		e.Device.Free(e.allocated)
	}
	clear(e.mirrors)
	e.arena, e.allocated, e.reads = device.Block{}, nil, nil
}
