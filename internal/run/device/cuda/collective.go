//go:build gpu && linux && cgo

package cuda

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/codegen"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
	"github.com/lockstep/lockstep/internal/run/device/cuda/nccl"
)

// collective is a Start instruction. A group of one has no communicator, and
// nothing to do.
type collective struct {
	gpu          *gpu
	communicator *nccl.Communicator
	arg          *device.Arg
	// divide comes first if NCCL only sums for a mean.
	divide device.Kernel
	nccl.Collective
}

func (d *gpu) Collective(instr *program.Instr, arg *device.Arg, ranks *comm.Comm) (_ device.Kernel, err error) {
	if arg.Length != nil {
		return nil, fmt.Errorf("%s: NCCL needs a collective's length before the step", instr.Label)
	}
	vector := instr.Out[0]
	c := &collective{gpu: d, arg: arg, Collective: nccl.Collective{
		Label: instr.Collective.Name,
		Data:  native.Vector{Len: vector.Count(), DType: vector.DType()},
	}}
	c.Kind, c.Op = device.PatternOf(instr.Collective)
	if ranks.WorldSize() == 1 {
		return c, nil
	}
	if c.Op == comm.Mean && nccl.MeanIsBiased(vector.DType(), ranks.WorldSize()) {
		c.Op = comm.Sum
		c.divide, err = d.prepare(codegen.Divide(vector, ranks.WorldSize()), c.Label, []*device.Arg{arg}, d.comm.queue)
		if err != nil {
			return nil, err
		}
	}
	c.communicator, err = d.communicator(ranks)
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

func (c *collective) Launch(step *program.Step) {
	if c.divide != nil {
		c.divide.Launch(step)
	}
	if c.communicator != nil && c.gpu.ready() {
		c.Data.Addr = addressOf(c.arg)
		_ = c.gpu.fail(c.Label, c.communicator.Start(&c.Collective, c.gpu.comm.queue))
	}
}
