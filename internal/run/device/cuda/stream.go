//go:build gpu && linux && cgo

package cuda

import (
	"errors"
	"time"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

type stream struct {
	gpu   *gpu
	queue cu.Stream
}

func (s *stream) Record(e device.Event) {
	if !s.gpu.ready() {
		return
	}
	recorded := e.(*event)
	recorded.known, s.gpu.clock.inUse = false, false
	_ = s.gpu.fail("recording an event", recorded.marker.Record(s.queue))
}

func (s *stream) Wait(e device.Event) {
	if s.gpu.err() == nil {
		_ = s.gpu.fail("waiting for an event", s.queue.Wait(e.(*event).marker, 0))
	}
}

func (s *stream) Synchronize() error {
	err := s.gpu.await(native.Point{Stream: s.queue})
	if s == &s.gpu.compute {
		s.gpu.staging.deliver(allSlabs, err)
	}
	return err
}

func (s *stream) Err() error { return s.gpu.err() }

type event struct {
	gpu    *gpu
	marker cu.Event
	known  bool
	fired  time.Time
}

func (d *gpu) NewEvent() (device.Event, error) {
	marker, err := cu.MakeEvent(cu.DefaultEvent)
	if err != nil {
		return nil, d.fail("making an event", err)
	}
	e := &event{gpu: d, marker: marker, known: true}
	d.events = append(d.events, e)
	return e, nil
}

// Time is zero for an event that has not fired.
func (e *event) Time() time.Time {
	d := e.gpu
	if e.known {
		return e.fired
	}
	if d.err() != nil {
		return time.Time{}
	}
	d.Enter()
	defer d.Leave()
	if d.setClock() != nil {
		return time.Time{}
	}
	millis, err := d.clock.anchor.Elapsed(e.marker) // negative for an earlier event
	if errors.Is(err, cu.NotReady) || d.fail("timing an event", err) != nil {
		return time.Time{}
	}
	e.known, e.fired = true, d.clock.anchored.Add(time.Duration(millis*float64(time.Millisecond)))
	return e.fired
}

// clock ties the GPU's time to the host's by an event on an idle stream. The
// driver gives intervals as float32, so the anchor is renewed often enough
// to keep them exact to a microsecond, and seldom enough that steps do not wait for it.
type clock struct {
	idle     cu.Stream
	anchor   cu.Event
	anchored time.Time
	// inUse means that times were read since the latest record. They are compared, so they keep one anchor.
	inUse bool
}

const anchorLife = 5 * time.Second

func (c *clock) open() (err error) {
	c.idle, err = native.NewStream(false)
	if err == nil {
		c.anchor, err = cu.MakeEvent(cu.DefaultEvent)
	}
	return err
}

func (c *clock) close() error {
	return errors.Join(native.DestroyEvent(&c.anchor), native.DestroyStream(&c.idle))
}

func (d *gpu) setClock() error {
	c := &d.clock
	fresh := c.inUse || time.Since(c.anchored) < anchorLife
	c.inUse = true
	// The anchor fires some time during the wait, so a long wait is tried again.
	for tries := 0; !fresh && tries < 8; tries++ {
		c.anchored = time.Now()
		if err := c.anchor.Record(c.idle); err != nil {
			return d.fail("reading the clock", err)
		}
		if err := d.await(native.Point{Event: c.anchor}); err != nil {
			return err
		}
		fresh = time.Since(c.anchored) < 500*time.Microsecond
	}
	return nil
}
