//go:build gpu && linux && cgo

package cuda

import (
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/dustin/go-humanize"
	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

func (d *gpu) Alloc(size int) (*device.Block, error) {
	if err := d.err(); err != nil {
		return nil, err
	}
	bytes := int64(max(size, 1)) // the driver refuses 0
	address, err := cu.MemAlloc(bytes)
	if errors.Is(err, cu.OutOfMemory) {
		free, total, _ := cu.MemInfo() // only for the message
		return nil, fmt.Errorf("GPU %d is out of memory: %s is needed, and %s of %s is free; use a smaller batch, or sharding",
			d.hold.Ordinal, humanize.IBytes(uint64(size)), humanize.IBytes(uint64(free)), humanize.IBytes(uint64(total)))
	}
	if err != nil {
		return nil, d.fail("allocating memory", err)
	}
	block := &device.Block{Addr: uintptr(address), Size: size}
	d.blocks[block] = struct{}{}
	if err := cu.MemsetD8Async(address, 0, bytes, d.compute.queue); err != nil {
		return nil, d.fail("clearing memory", err)
	}
	// The communication stream may be the first to use it.
	return block, d.compute.Synchronize()
}

// AllocShared is Alloc: NCCL works on any device memory.
func (d *gpu) AllocShared(_ context.Context, size int, _ *comm.Comm) (*device.Block, error) {
	return d.Alloc(size)
}

// Free waits for queued work, which may use the block. After a failure it
// leaves the block to Close.
func (d *gpu) Free(block *device.Block) {
	if _, held := d.blocks[block]; held && d.err() == nil && d.compute.Synchronize() == nil && d.comm.Synchronize() == nil {
		_ = d.fail("freeing memory", d.free(block))
	}
}

func (d *gpu) free(block *device.Block) error {
	delete(d.blocks, block)
	return cu.MemFree(cu.DevicePtr(block.Addr))
}

// reserveScratch grows the working memory that all instructions share.
func (d *gpu) reserveScratch(size int) error {
	if size == 0 || d.scratch != nil && size <= d.scratch.Size {
		return nil
	}
	larger, err := d.Alloc(prim.RoundUp(size, 1<<20))
	if err != nil {
		return err
	}
	d.Free(d.scratch)
	d.scratch = larger
	return nil
}

func addressOf(arg *device.Arg) uintptr { return arg.Block.Addr + uintptr(arg.Offset) }

const (
	slabCount = 4
	slabBytes = 4 << 20
)

// staging is a ring of pinned slabs. Only copies from pinned memory are
// asynchronous, and while the GPU reads one slab the host fills the next.
type staging struct {
	memory []byte
	// released fires when a slab's copies have finished.
	released   [slabCount]cu.Event
	slab, used int
}

func (s *staging) open() (err error) {
	s.memory, err = native.AllocPinned(slabCount * slabBytes)
	for i := 0; i < slabCount && err == nil; i++ {
		s.released[i], err = cu.MakeEvent(cu.DisableTiming)
	}
	return err
}

func (s *staging) close() error {
	errs := []error{native.FreePinned(s.memory)}
	for i := range s.released {
		errs = append(errs, native.DestroyEvent(&s.released[i]))
	}
	return errors.Join(errs...)
}

// stage returns pinned memory for the next piece of a copy of size bytes.
func (d *gpu) stage(size int) ([]byte, error) {
	if err := d.err(); err != nil {
		return nil, err
	}
	s, size := &d.staging, min(size, slabBytes)
	if s.used+size > slabBytes {
		if err := s.released[s.slab].Record(d.compute.queue); err != nil {
			return nil, d.fail("recording an event", err)
		}
		s.slab, s.used = (s.slab+1)%slabCount, 0
		if err := d.await(native.Point{Event: s.released[s.slab]}); err != nil {
			return nil, err
		}
	}
	piece := s.memory[s.slab*slabBytes+s.used:][:size]
	s.used += prim.RoundUp(size, 256)
	return piece, nil
}

func (d *gpu) Upload(dst device.Arg, src []byte) error {
	for len(src) > 0 {
		piece, err := d.stage(len(src))
		if err != nil {
			return err
		}
		copy(piece, src)
		err = cu.MemcpyHtoDAsync(cu.DevicePtr(addressOf(&dst)), unsafe.Pointer(&piece[0]), int64(len(piece)), d.compute.queue)
		if err != nil {
			return d.fail("copying to the GPU", err)
		}
		src, dst.Offset = src[len(piece):], dst.Offset+len(piece)
	}
	return nil
}

func (d *gpu) Download(dst []byte, src device.Arg) error {
	for len(dst) > 0 {
		piece, err := d.stage(len(dst))
		if err != nil {
			return err
		}
		err = cu.MemcpyDtoHAsync(unsafe.Pointer(&piece[0]), cu.DevicePtr(addressOf(&src)), int64(len(piece)), d.compute.queue)
		if err != nil {
			return d.fail("copying from the GPU", err)
		}
		if err := d.compute.Synchronize(); err != nil {
			return err
		}
		dst, src.Offset = dst[copy(dst, piece):], src.Offset+len(piece)
	}
	return nil
}
