// Package cpu runs programs on the host. The compute stream is the calling
// thread with its pool; the communication stream is the group's own queue.
package cpu

import (
	"context"
	"runtime"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/pages"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu/matrix"
	"github.com/lockstep/lockstep/internal/run/device/cpu/pointwise"
	"github.com/lockstep/lockstep/internal/run/device/cpu/table"
)

type cpu struct {
	pool        *workers.Pool
	weights     *PackedWeights
	releases    map[*device.Block]func()
	collectives []*collective
	latest      *collective
	poller      poller
	err         error
}

// New returns a device that computes on the given number of threads.
func New(threads int) device.Device { return NewSharing(threads, nil) }

// PackedWeights holds the one packed copy of each Constant weight, for any
// number of devices. When a weight changes they need a new one.
type PackedWeights = matrix.PackedWeights

// NewSharing is New for a device whose products keep their Constant weights packed.
func NewSharing(threads int, weights *PackedWeights) device.Device {
	return &cpu{weights: weights, pool: workers.New(threads), releases: map[*device.Block]func(){}}
}

func (*cpu) Traits() device.Traits {
	return device.Traits{Name: "cpu", HostMemory: true, FusesAttention: true}
}

func (*cpu) Enter() { runtime.LockOSThread() }
func (*cpu) Leave() { runtime.UnlockOSThread() }

func (*cpu) Alloc(size int) (*device.Block, error) {
	return &device.Block{Host: pages.Alloc(size), Size: size}, nil
}

func (d *cpu) AllocShared(ctx context.Context, size int, group *comm.Comm) (*device.Block, error) {
	memory, release, err := group.Share(ctx, size)
	if err != nil {
		return nil, err
	}
	block := &device.Block{Host: memory, Size: size}
	d.releases[block] = release
	return block, nil
}

func (d *cpu) Free(block *device.Block) {
	if release := d.releases[block]; release != nil {
		release()
		delete(d.releases, block)
	}
}

func (*cpu) Upload(dst device.Arg, src []byte) error {
	copy(dst.Block.Host[dst.Offset:][:len(src)], src)
	return nil
}

func (*cpu) Download(dst []byte, src device.Arg) error {
	copy(dst, src.Block.Host[src.Offset:][:len(dst)])
	return nil
}

// onOneThread must hold for polling, during which a pool's other threads would stand idle.
func (d *cpu) onOneThread() bool { return d.pool.Threads() == 1 }

func (d *cpu) Compile(instr *program.Instr, args []*device.Arg) (device.Kernel, error) {
	kernel, err := d.compile(instr, args)
	if err != nil || !d.onOneThread() {
		return kernel, err
	}
	return &polledKernel{Kernel: kernel, poller: &d.poller}, nil
}

func (d *cpu) compile(instr *program.Instr, args []*device.Arg) (device.Kernel, error) {
	if program.MatMul <= instr.Op && instr.Op <= program.AttentionGrad {
		return matrix.CompileSharing(instr, args, d.pool, isa.Active(), d.weights)
	}
	if instr.Op == program.Table {
		return table.Compile(instr, args, isa.Active()), nil
	}
	return pointwise.Compile(instr, args, d.pool, isa.Active())
}

func (d *cpu) Close() error {
	for block := range d.releases {
		d.Free(block)
	}
	d.pool.Close()
	return nil
}
