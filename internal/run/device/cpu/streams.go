package cpu

import (
	"cmp"
	"context"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

type collective struct {
	device   *cpu
	group    *comm.Comm
	request  comm.Request
	arg      *device.Arg
	size     int
	inFlight bool
	done     *event // recorded after this collective, and not yet given its time
}

func (d *cpu) Collective(instr *program.Instr, arg *device.Arg, group *comm.Comm) (device.Kernel, error) {
	vector := instr.Out[0]
	c := &collective{device: d, group: group, arg: arg, size: vector.Count() * vector.DType().Size()}
	c.request.Kind, c.request.Op = device.PatternOf(instr.Collective)
	c.request.Elem, c.request.Label = comm.ElemOf(vector.DType()), instr.Collective.Name
	d.collectives = append(d.collectives, c)
	return c, nil
}

func (c *collective) Launch(*program.Step) {
	if c.finish(); c.device.err != nil {
		return
	}
	size := c.size
	if length := c.arg.Length; length != nil {
		size = int(prim.As[int64](length.Block.Host[length.Offset:][:8])[0]) * c.request.Elem.Size()
	}
	if size == 0 {
		return
	}
	c.request.Data = c.arg.Block.Host[c.arg.Offset:][:size]
	c.inFlight, c.device.latest = true, c
	if c.device.onOneThread() && c.group.Pollable() {
		c.device.poller.start(c.group, &c.request)
	} else {
		c.group.Start(&c.request)
	}
}

func (c *collective) finish() {
	if !c.inFlight {
		return
	}
	if !c.request.Done() {
		c.device.poller.handOver(c.group)
	}
	c.device.err = cmp.Or(c.device.err, c.group.Wait(context.Background(), &c.request))
	if c.done != nil {
		*c.done = event{at: c.request.Ended}
	}
	c.inFlight, c.done, c.request.Data = false, nil, nil
}

type event struct {
	at    time.Time
	after *collective // nil once it has fired
}

func (e *event) Time() time.Time { return e.at }

func (*cpu) NewEvent() (device.Event, error) { return &event{}, nil }

type computeStream struct{ *cpu }

func (d *cpu) Compute() device.Stream { return computeStream{d} }

func (computeStream) Record(e device.Event) { *e.(*event) = event{at: time.Now()} }

func (computeStream) Wait(e device.Event) {
	if after := e.(*event).after; after != nil {
		after.finish()
	}
}

// Synchronize has nothing to wait for, but its caller may now stay away for long.
func (s computeStream) Synchronize() error {
	s.poller.stop()
	return s.err
}

func (s computeStream) Err() error { return s.err }

// commStream's events mark the end of the latest collective. Each group has a
// queue of its own, so that says nothing of other groups' earlier ones.
type commStream struct{ *cpu }

func (d *cpu) Comm() device.Stream { return commStream{d} }

func (s commStream) Record(e device.Event) {
	*e.(*event) = event{at: time.Now()}
	if s.latest != nil && s.latest.inFlight {
		s.latest.done = e.(*event)
		s.latest.done.after = s.latest
	}
}

// Wait has nothing to do: compute events fire as they are recorded.
func (commStream) Wait(device.Event) {}

func (s commStream) Synchronize() error {
	s.poller.stop()
	for _, c := range s.collectives {
		c.finish()
	}
	return s.err
}

func (s commStream) Err() error { return s.err }
