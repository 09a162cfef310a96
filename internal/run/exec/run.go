package exec

import "github.com/lockstep/lockstep/internal/program"

// Kind picks the phases of a program that one run includes.
type Kind struct {
	// Sync averages the gradients; Idle is for a rank that has no data.
	Sync, Idle bool
}

func (k Kind) includes(in *program.Instr) bool {
	switch in.Phase {
	case program.Sync:
		return k.Sync
	case program.Idle:
		return k.Idle
	case program.Forward, program.Backward:
		return !k.Idle || in.Collective != nil
	}
	return true
}

// Run runs the program once, and returns when its compute stream has finished.
// That is its only wait for the device, unless the program has Host
// instructions. moves holds, by slot, how far each slice has moved. Run
// allocates nothing.
func (x *Executable) Run(step *program.Step, kind Kind, moves []int) error {
	defer x.forgetReads()
	if x.latest != x { // only the program that started a collective waits for it
		if err := x.Settle(); err != nil {
			return err
		}
	}
	x.latest, x.latestKind = x, kind
	for _, m := range x.movable {
		m.arg.Offset = m.offset
		for _, shift := range m.operand.Shifts {
			m.arg.Offset += moves[shift.Slot] * shift.Stride * m.operand.DType().Size()
		}
	}
	compute := x.Device.Compute()
	compute.Record(x.begin)
	for i := range x.tasks {
		t := &x.tasks[i]
		if t.marked != nil {
			compute.Record(t.marked)
		}
		if !kind.includes(t.instr) {
			continue
		}
		if err := x.sendInputs(t); err != nil {
			return err
		}
		if err := x.launch(t, step); err != nil {
			return err
		}
		if x.traced {
			compute.Record(t.finished)
		}
	}
	compute.Record(x.end)
	return x.finish()
}

func (x *Executable) launch(t *task, step *program.Step) error {
	switch transfer := t.transfer; t.instr.Op {
	case program.Start:
		compute, comm := x.Device.Compute(), x.Device.Comm()
		transfer.launches++
		transfer.current ^= 1
		compute.Record(transfer.ready[transfer.current])
		comm.Wait(transfer.ready[transfer.current])
		t.kernel.Launch(step)
		comm.Record(transfer.done[transfer.current])
	case program.Wait:
		compute := x.Device.Compute()
		compute.Record(transfer.stalled)
		if transfer.launches > 0 {
			compute.Wait(transfer.done[transfer.current])
		}
		compute.Record(transfer.resumed)
		return compute.Err()
	case program.Host:
		return t.host.call()
	default:
		t.kernel.Launch(step)
	}
	return nil
}
