package comm

import "runtime"

// Tendable reports whether a caller that computes on one thread does better to
// call Tend between its kernels than to leave the work to the goroutine. That is
// so where the goroutine could only run by interrupting those kernels, and the
// system's buffers keep the links busy between two calls.
func (c *Comm) Tendable() bool {
	return c.engine != nil && !c.job.spareCore && c.job.backend != MPI && c.job.backend != NCCL && runtime.GOOS == "linux"
}

// StartTended is Start followed by Tend, without waking the goroutine in between.
func (c *Comm) StartTended(r *Request) {
	c.engine.tended.Store(true)
	c.submit(r)
	c.Tend()
}

// Tend moves all that can move now, on the caller's thread. From then until
// HandOver, requests progress only in Tend and while somebody waits for one.
func (c *Comm) Tend() {
	e := c.engine
	e.tended.Store(true)
	for moved := true; moved && e.unfinished.Load() > 0; {
		moved = e.advance(false)
	}
}

// HandOver gives the work back to the goroutine.
func (c *Comm) HandOver() {
	if e := c.engine; e.tended.Swap(false) && e.unfinished.Load() > 0 {
		e.kick()
	}
}
