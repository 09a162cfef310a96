package comm

import "runtime"

// Pollable reports whether a caller that computes on one thread does better to
// call Poll between its kernels than to leave the work to the goroutine. That is
// so where the goroutine could only run by interrupting those kernels, and the
// system's buffers keep the links busy between two calls.
func (c *Comm) Pollable() bool {
	return c.engine != nil && !c.job.spareCore && c.job.backend != MPI && c.job.backend != NCCL && runtime.GOOS == "linux"
}

// StartPolled is Start followed by Poll, without waking the goroutine in between.
func (c *Comm) StartPolled(r *Request) {
	c.engine.polled.Store(true)
	c.submit(r)
	c.Poll()
}

// Poll moves all that can move now, on the caller's thread. From then until
// HandOver, requests progress only in Poll and while somebody waits for one.
func (c *Comm) Poll() {
	e := c.engine
	e.polled.Store(true)
	for moved := true; moved && e.unfinished.Load() > 0; {
		moved = e.advance(false)
	}
}

// HandOver gives the work back to the goroutine.
func (c *Comm) HandOver() {
	if e := c.engine; e.polled.Swap(false) && e.unfinished.Load() > 0 {
		e.kick()
	}
}
