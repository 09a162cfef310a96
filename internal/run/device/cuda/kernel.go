//go:build gpu && linux && cgo

package cuda

import (
	"fmt"
	"slices"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/codegen"
)

// kernel is the calls of an instruction, or of a batch.
type kernel struct {
	gpu   *gpu
	queue cu.Stream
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
	table  table
}

// table holds the arguments of a batch on the GPU, and a copy of what it holds.
type table struct {
	params []codegen.Param
	block  *device.Block
	sent   []int64
}

// Compile returns before NVRTC does, so that a program's kernels are compiled
// in parallel. The first launch or event waits for them all.
func (d *gpu) Compile(instr *program.Instr, args []*device.Arg) (device.Kernel, error) {
	plan, err := codegen.Lower(instr, d.precision)
	if err != nil {
		return nil, err
	}
	return d.prepare(plan, instr.Op.String()+" "+instr.Label, slices.Clone(args), d.compute.queue)
}

func (d *gpu) CompileBatch(instrs []*program.Instr, args [][]*device.Arg) (device.Kernel, error) {
	plan, err := codegen.LowerBatch(instrs, d.precision)
	if err != nil {
		return nil, err
	}
	label := fmt.Sprintf("%v %s and %d more", instrs[0].Op, instrs[0].Label, len(instrs)-1)
	return d.prepare(plan, label, slices.Concat(args...), d.compute.queue)
}

func (d *gpu) prepare(plan *codegen.Plan, label string, args []*device.Arg, queue cu.Stream) (device.Kernel, error) {
	if err := d.reserve(&d.scratch, plan.Scratch); err != nil {
		return nil, fmt.Errorf("%s: %w", label, err)
	}
	if err := d.reserve(&d.counters, plan.Counters); err != nil {
		return nil, fmt.Errorf("%s: %w", label, err)
	}
	k := &kernel{gpu: d, queue: queue, label: label, args: args, calls: make([]call, len(plan.Calls))}
	for i, planned := range plan.Calls {
		if planned.Gemm != nil {
			k.calls[i].gemm = planned.Gemm
		} else if err := k.prepareLaunch(&k.calls[i], planned.Kernel); err != nil {
			return nil, err
		}
	}
	return k, nil
}

func (k *kernel) prepareLaunch(c *call, launch *codegen.Kernel) error {
	c.module, c.blocks, c.params = k.gpu.modules.request(launch, k.label), launch.Blocks, launch.Params
	for i := range c.params {
		p := &c.params[i]
		c.slots = append(c.slots, unsafe.Pointer(&p.Bits))
		if p.Table == nil {
			continue
		}
		block, err := k.gpu.Alloc(8 * len(p.Table))
		if err != nil {
			return err
		}
		p.Bits, c.table = uint64(block.Addr), table{p.Table, block, make([]int64, len(p.Table))}
	}
	return nil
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
	if err := k.refresh(&c.table, step); err != nil {
		return err
	}
	for i := range c.params {
		c.params[i].Bits = k.value(&c.params[i], step)
	}
	return c.module.function.Launch(c.blocks, 1, 1, codegen.Threads, 1, 1, 0, k.queue, c.slots)
}

// refresh sends a table again if an address in it has moved, which in steady steps none does.
func (k *kernel) refresh(t *table, step *program.Step) error {
	moved := false
	for i := range t.params {
		value := int64(k.value(&t.params[i], step))
		t.sent[i], moved = value, moved || value != t.sent[i]
	}
	if !moved {
		return nil
	}
	return k.gpu.Upload(device.Arg{Block: t.block}, prim.Bytes(t.sent))
}

func (k *kernel) value(p *codegen.Param, step *program.Step) uint64 {
	switch {
	case p.Ref != nil:
		return uint64(k.address(p.Ref))
	case p.OfStep != nil:
		return p.OfStep(step)
	}
	return p.Bits
}

func (k *kernel) address(ref *codegen.Ref) uintptr {
	switch ref.Operand {
	case codegen.Scratch:
		return k.gpu.scratch.Addr + uintptr(ref.Offset)
	case codegen.Counters:
		return k.gpu.counters.Addr + uintptr(ref.Offset)
	}
	return addressOf(k.args[ref.Operand]) + uintptr(ref.Offset)
}
