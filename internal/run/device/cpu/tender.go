package cpu

import (
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

const (
	// tendEvery is how long short kernels may run before data is moved again.
	tendEvery = 2 * time.Millisecond
	// longKernel is about what a socket's buffer lasts on the fastest link that
	// leaves one core any time to compute. Longer kernels need the goroutine.
	longKernel = 5 * time.Millisecond
)

// tendable is the part of a comm.Comm that a tender uses.
type tendable interface {
	StartTended(*comm.Request)
	Tend()
	HandOver()
}

// tender moves the data of collectives between kernels. On a rank with a single
// core, each wake-up of a group's goroutine would cost two switches of thread,
// and push the running kernel's operands out of the cache.
type tender struct {
	groups []tendable // those that have started a collective in this run
	due    time.Time  // when they must next be tended
}

func (t *tender) start(group tendable, r *comm.Request) {
	if !slices.Contains(t.groups, group) {
		t.groups = append(t.groups, group)
	}
	group.StartTended(r)
}

// before prepares for a kernel that is expected to take so long, or 0 if that is unknown.
func (t *tender) before(now time.Time, expected time.Duration) {
	switch {
	case expected == 0 || expected > longKernel:
		t.handOver(nil)
	case now.Add(expected).After(t.due):
		for _, group := range t.groups {
			group.Tend()
		}
		t.due = now.Add(tendEvery)
	}
}

// handOver wakes the goroutines of all groups but one.
func (t *tender) handOver(except tendable) {
	for _, group := range t.groups {
		if group != except {
			group.HandOver()
		}
	}
}

// stop leaves all work to the goroutines, until the next start.
func (t *tender) stop() {
	t.handOver(nil)
	t.groups = t.groups[:0]
}

// tendedKernel gives the tender its turn before each launch.
type tendedKernel struct {
	device.Kernel
	tender   *tender
	quickest time.Duration
}

func (k *tendedKernel) Launch(step *program.Step) {
	if len(k.tender.groups) == 0 {
		k.Kernel.Launch(step)
		return
	}
	k.tender.before(time.Now(), k.quickest)
	began := time.Now()
	k.Kernel.Launch(step)
	if took := max(time.Since(began), 1); k.quickest == 0 || took < k.quickest {
		k.quickest = took
	}
}
