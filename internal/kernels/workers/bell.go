package workers

import (
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/kernels/cores"
)

const (
	// spinFor spans the wait for another thread's last task, and the usual gap
	// between two steps. Waking a thread on an idle virtual core can take a
	// quarter of a millisecond.
	spinFor = 3 * time.Millisecond
	// pollsPerYield keeps a waiting thread from holding a core that another
	// needs for more than a few microseconds.
	pollsPerYield = 128
)

// bell lets one thread wait for a condition that others bring about. The
// waiter stores asleep and then tests the condition; the waker does the reverse.
// One sees the other only if the condition too is kept in atomics.
type bell struct {
	asleep atomic.Bool
	ring   chan struct{}
}

// await spins, and then sleeps, until ready holds.
func (b *bell) await(ready func() bool) {
	if poll(ready) {
		return
	}
	for start := time.Now(); time.Since(start) < spinFor; {
		cores.Yield()
		if poll(ready) {
			return
		}
	}
	for !ready() {
		b.asleep.Store(true)
		if ready() && b.asleep.CompareAndSwap(true, false) {
			return
		}
		<-b.ring
	}
}

// wake is called after making the condition hold.
func (b *bell) wake() {
	if b.asleep.Load() && b.asleep.CompareAndSwap(true, false) {
		b.ring <- struct{}{}
	}
}

func poll(ready func() bool) bool {
	for range pollsPerYield {
		if ready() {
			return true
		}
		pause()
	}
	return false
}
