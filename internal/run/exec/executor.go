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
	groups Groups
	blocks map[*program.Buffer]*device.Block
	// arena holds the temporaries of whichever program is running. Operands
	// point at the field, so it can grow after they were compiled.
	arena     device.Block
	allocated *device.Block
	latest    *Executable
}

// New returns an executor with no memory yet.
func New(dev device.Device, groups Groups) *Executor {
	return &Executor{Device: dev, groups: groups, blocks: map[*program.Buffer]*device.Block{}}
}

// Block returns the memory of a State or External buffer. Where the device
// computes in host memory, an External's is empty until Bind points it somewhere.
func (e *Executor) Block(buffer *program.Buffer) (*device.Block, error) {
	if e.blocks[buffer] == nil {
		block := &device.Block{Size: buffer.Bytes()}
		if buffer.Class != program.External || !e.Device.Traits().HostMemory {
			var err error
			if block, err = e.Device.Alloc(buffer.Bytes()); err != nil {
				return nil, err
			}
		}
		e.blocks[buffer] = block
	}
	return e.blocks[buffer], nil
}

// Share allocates a State buffer where collectives reach it fastest. All ranks call it together.
func (e *Executor) Share(buffer *program.Buffer, scope program.Scope) (err error) {
	if e.groups[scope].WorldSize() > 1 {
		e.blocks[buffer], err = e.Device.AllocShared(context.Background(), buffer.Bytes(), e.groups[scope])
	}
	return err
}

// Point gives an External buffer the host memory that a run's output is meant for.
func (e *Executor) Point(buffer *program.Buffer, memory []byte) error {
	block, err := e.Block(buffer)
	if err == nil && e.Device.Traits().HostMemory {
		block.Host = memory
	}
	return err
}

// Bind makes host memory the contents of an External buffer.
func (e *Executor) Bind(buffer *program.Buffer, memory []byte) error {
	if e.Device.Traits().HostMemory {
		return e.Point(buffer, memory)
	}
	return e.Write(buffer, 0, memory)
}

// Fetch brings what a run wrote to an External buffer into the memory bound to it.
func (e *Executor) Fetch(buffer *program.Buffer, memory []byte) error {
	if e.Device.Traits().HostMemory {
		return nil
	}
	return e.Read(memory, buffer, 0)
}

// Read copies from a buffer, starting at an element.
func (e *Executor) Read(dst []byte, buffer *program.Buffer, offset int) error {
	block, err := e.Block(buffer)
	if err != nil {
		return err
	}
	return e.Device.Download(dst, device.Arg{Block: block, Offset: offset * buffer.DType.Size()})
}

// Write copies to a buffer, starting at an element.
func (e *Executor) Write(buffer *program.Buffer, offset int, src []byte) error {
	block, err := e.Block(buffer)
	if err != nil {
		return err
	}
	return e.Device.Upload(device.Arg{Block: block, Offset: offset * buffer.DType.Size()}, src)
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
	var err error
	if e.allocated, err = e.Device.Alloc(size); err == nil {
		e.arena = *e.allocated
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
	e.arena, e.allocated = device.Block{}, nil
}

// Clear zeroes a State buffer.
func (e *Executor) Clear(buffer *program.Buffer) error {
	zeros := make([]byte, min(buffer.Bytes(), 1<<20))
	for done := 0; done < buffer.Bytes(); done += len(zeros) {
		if err := e.Write(buffer, done/buffer.DType.Size(), zeros[:min(len(zeros), buffer.Bytes()-done)]); err != nil {
			return err
		}
	}
	return nil
}
