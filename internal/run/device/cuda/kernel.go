//go:build gpu && linux && cgo

package cuda

import (
	"context"
	"fmt"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/codegen"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
	"github.com/lockstep/lockstep/internal/run/device/cuda/nccl"
)

// kernel is an instruction for the compute stream.
type kernel struct {
	gpu   *gpu
	label string
	args  []*device.Arg
	calls []call
}

// call is a product, or else a launch.
type call struct {
	gemm *codegen.Gemm

	module *module
	blocks int
	params []codegen.Param // whose Bits are brought up to date before each launch
	slots  []unsafe.Pointer
}

// Compile returns before NVRTC does, so that a program's kernels are compiled
// in parallel. The first launch or event waits for them all.
func (d *gpu) Compile(instr *program.Instr, args []*device.Arg) (device.Kernel, error) {
	plan, err := codegen.Lower(instr)
	if err != nil {
		return nil, err
	}
	if err := d.reserveScratch(plan.Scratch); err != nil {
		return nil, fmt.Errorf("%s: %w", instr.Label, err)
	}
	k := &kernel{gpu: d, label: instr.Op.String() + " " + instr.Label, args: slices.Clone(args)}
	for _, planned := range plan.Calls {
		c := call{gemm: planned.Gemm}
		if launch := planned.Kernel; launch != nil {
			c.module, c.blocks, c.params = d.modules.request(launch, k.label), launch.Blocks, launch.Params
			for i := range c.params {
				c.slots = append(c.slots, unsafe.Pointer(&c.params[i].Bits))
			}
		}
		k.calls = append(k.calls, c)
	}
	return k, nil
}

// ready loads new kernels, and reports whether the device takes work.
func (d *gpu) ready() bool {
	return d.err() == nil && d.fail("preparing kernels", d.modules.load()) == nil
}

func (k *kernel) Launch(step *program.Step) {
	if !k.gpu.ready() {
		return
	}
	for i := range k.calls {
		if k.gpu.fail(k.label, k.launch(&k.calls[i], step)) != nil {
			return
		}
	}
}

func (k *kernel) launch(c *call, step *program.Step) error {
	if g := c.gemm; g != nil {
		return k.gpu.blas.Multiply(g, k.address(&g.A.Ref), k.address(&g.B.Ref), k.address(&g.C.Ref), step.Adds(g.Mode))
	}
	for i := range c.params {
		if p := &c.params[i]; p.Ref != nil {
			p.Bits = uint64(k.address(p.Ref))
		} else if p.OfStep != nil {
			p.Bits = p.OfStep(step)
		}
	}
	return c.module.function.Launch(c.blocks, 1, 1, codegen.Threads, 1, 1, 0, k.gpu.compute.queue, c.slots)
}

func (k *kernel) address(ref *codegen.Ref) uintptr {
	if ref.Operand == codegen.Scratch {
		return k.gpu.scratch.Addr + uintptr(ref.Offset)
	}
	return addressOf(k.args[ref.Operand]) + uintptr(ref.Offset)
}

// collective is a Start instruction. A group of one has no communicator, and
// nothing to do.
type collective struct {
	gpu          *gpu
	communicator *nccl.Communicator
	arg          *device.Arg
	nccl.Collective
}

func (d *gpu) Collective(instr *program.Instr, arg *device.Arg, ranks *comm.Comm) (device.Kernel, error) {
	c := &collective{gpu: d, arg: arg, Collective: nccl.Collective{
		Label: instr.Collective.Name,
		Data:  native.Vector{Len: instr.Out[0].Count(), DType: instr.Out[0].DType()},
	}}
	c.Kind, c.Op = device.PatternOf(instr.Collective)
	var err error
	if ranks.WorldSize() > 1 {
		c.communicator, err = d.communicator(ranks)
	}
	return c, err
}

func (d *gpu) communicator(ranks *comm.Comm) (*nccl.Communicator, error) {
	for _, g := range d.groups {
		if g.ranks == ranks {
			return g.communicator, nil
		}
	}
	communicator, err := nccl.Join(context.Background(), d.hold, ranks)
	if err == nil {
		d.groups = append(d.groups, group{ranks, communicator})
	}
	return communicator, err
}

func (c *collective) Launch(*program.Step) {
	if c.communicator != nil && c.gpu.ready() {
		c.Data.Addr = addressOf(c.arg)
		_ = c.gpu.fail(c.Label, c.communicator.Start(&c.Collective, c.gpu.comm.queue))
	}
}
