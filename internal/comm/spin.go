package comm

import (
	"runtime"
	"sync"
	"time"
)

const (
	// A rank with a core to itself polls flat out for busySpin, and then offers
	// the core to other threads between polls until politeSpin.
	busySpin   = 10 * time.Microsecond
	politeSpin = time.Millisecond
	// Where ranks outnumber cores, the one awaited probably needs this core.
	crowdedSpin = 50 * time.Microsecond
)

// spinner paces a loop that polls for a peer.
type spinner struct {
	crowded bool
	polls   int
	since   time.Time
	polite  bool
}

func (s *spinner) reset() { s.polls, s.polite = 0, false }

// again reports whether to poll once more rather than sleep.
func (s *spinner) again() bool {
	const pollsPerClock = 8
	s.polls++
	first := s.polls == pollsPerClock
	limit := politeSpin
	if s.crowded {
		first, limit, s.polite = s.polls == 1, crowdedSpin, true
	}
	switch {
	case first:
		s.since = time.Now()
	case s.polite || s.polls%pollsPerClock == 0:
		idle := time.Since(s.since)
		if idle > limit {
			return false
		}
		s.polite = s.polite || idle > busySpin
	}
	if s.polite {
		yield()
	}
	return true
}

// procsPerEngine is what an engine adds to GOMAXPROCS: one processor for its
// goroutine, since assembly kernels are not preempted, and an idle one, without
// which the runtime would take the first away at every sleep.
const procsPerEngine = 2

var reserved struct {
	sync.Mutex
	procs int
}

func reserveProcs(n int) {
	reserved.Lock()
	defer reserved.Unlock()
	reserved.procs += n
	runtime.GOMAXPROCS(max(1, runtime.GOMAXPROCS(0)+n))
}

// ComputeProcs returns GOMAXPROCS without what open groups have added to it.
func ComputeProcs() int {
	reserved.Lock()
	defer reserved.Unlock()
	return max(1, runtime.GOMAXPROCS(0)-reserved.procs)
}
