package exec

import (
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// hostCall runs a Host instruction, through copies if the device has memory of its own.
type hostCall struct {
	device  device.Device
	instr   *program.Instr
	args    []*device.Arg
	sizes   []int
	memory  [][]byte
	inPlace bool
}

func newHostCall(dev device.Device, in *program.Instr, args []*device.Arg) *hostCall {
	h := &hostCall{device: dev, instr: in, args: args, memory: make([][]byte, len(args)), inPlace: dev.Traits().HostMemory}
	for operand := range in.Operands() {
		size := operand.Count() * operand.DType().Size()
		if !h.inPlace {
			h.memory[len(h.sizes)] = make([]byte, size)
		}
		h.sizes = append(h.sizes, size)
	}
	return h
}

func (h *hostCall) call() error {
	if h.inPlace { // otherwise the downloads wait
		if err := h.device.Compute().Synchronize(); err != nil {
			return err
		}
	}
	inputs := len(h.instr.In)
	for i, arg := range h.args {
		if h.inPlace {
			h.memory[i] = arg.Block.Host[arg.Offset:][:h.sizes[i]]
		} else if i < inputs {
			if err := h.device.Download(h.memory[i], *arg); err != nil {
				return err
			}
		}
	}
	if err := h.instr.Host(h.memory[:inputs], h.memory[inputs:]); err != nil {
		return err
	}
	for i := inputs; i < len(h.args) && !h.inPlace; i++ {
		if err := h.device.Upload(*h.args[i], h.memory[i]); err != nil {
			return err
		}
	}
	return nil
}
