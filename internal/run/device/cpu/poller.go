package cpu

import (
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

const (
	// pollEvery is how long short kernels may run before data is moved again.
	pollEvery = 2 * time.Millisecond
	// longKernel is about what a socket's buffer lasts on the fastest link that
	// leaves one core any time to compute. Longer kernels need the goroutine.
	longKernel = 5 * time.Millisecond
)

// pollable is the part of a comm.Comm that a poller uses.
type pollable interface {
	StartPolled(*comm.Request)
	Poll()
	HandOver()
}

// poller moves the data of collectives between kernels. On a rank with a single
// core, each wake-up of a group's goroutine would cost two switches of thread,
// and push the running kernel's operands out of the cache.
type poller struct {
	groups []pollable // those that have started a collective in this run
	due    time.Time  // when they must next be polled
}

func (p *poller) start(group pollable, r *comm.Request) {
	if !slices.Contains(p.groups, group) {
		p.groups = append(p.groups, group)
	}
	group.StartPolled(r)
}

// before prepares for a kernel that is expected to take so long, or 0 if that is unknown.
func (p *poller) before(now time.Time, expected time.Duration) {
	switch {
	case expected == 0 || expected > longKernel:
		p.handOver(nil)
	case now.Add(expected).After(p.due):
		for _, group := range p.groups {
			group.Poll()
		}
		p.due = now.Add(pollEvery)
	}
}

// handOver wakes the goroutines of all groups but one.
func (p *poller) handOver(except pollable) {
	for _, group := range p.groups {
		if group != except {
			group.HandOver()
		}
	}
}

// stop leaves all work to the goroutines, until the next start.
func (p *poller) stop() {
	p.handOver(nil)
	p.groups = p.groups[:0]
}

// polledKernel gives the poller its turn before each launch.
type polledKernel struct {
	device.Kernel
	poller   *poller
	quickest time.Duration
}

func (k *polledKernel) Launch(step *program.Step) {
	if len(k.poller.groups) == 0 {
		k.Kernel.Launch(step)
		return
	}
	k.poller.before(time.Now(), k.quickest)
	began := time.Now()
	k.Kernel.Launch(step)
	if took := max(time.Since(began), 1); k.quickest == 0 || took < k.quickest {
		k.quickest = took
	}
}
