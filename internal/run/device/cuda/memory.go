//go:build gpu && linux && cgo

package cuda

import (
	"context"
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"
	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/codegen"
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

// reserve grows a block that all instructions share.
func (d *gpu) reserve(block **device.Block, size int) error {
	if size == 0 || *block != nil && size <= (*block).Size {
		return nil
	}
	larger, err := d.Alloc(prim.RoundUp(size, 1<<20))
	if err != nil {
		return err
	}
	d.Free(*block)
	*block = larger
	return nil
}

func addressOf(arg *device.Arg) uintptr { return arg.Block.Addr + uintptr(arg.Offset) }

func (d *gpu) Checksum(src device.Arg, size int) (sum uint32, err error) {
	plan, parts := codegen.Checksum(size / 4)
	kernel, err := d.prepare(plan, "checksum", []*device.Arg{&src}, d.compute.queue)
	if err != nil {
		return 0, err
	}
	kernel.Launch(nil)
	sums := make([]int32, parts)
	err = d.Download(prim.Bytes(sums), device.Arg{Block: d.scratch})
	for _, part := range sums {
		sum += uint32(part)
	}
	return sum, err
}
