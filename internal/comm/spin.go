package comm

import (
	"time"

	"github.com/lockstep/lockstep/internal/kernels/cores"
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
	polling bool
	since   time.Time
}

func (s *spinner) reset() { s.polling = false }

// again reports whether to poll once more rather than sleep.
func (s *spinner) again() bool {
	if !s.polling {
		s.polling, s.since = true, time.Now()
	}
	busy, polite := busySpin, politeSpin
	if s.crowded {
		busy, polite = 0, crowdedSpin
	}
	idle := time.Since(s.since)
	if idle >= busy && idle < polite {
		cores.Yield()
	}
	return idle < polite
}

// procsPerEngine is what an engine adds to GOMAXPROCS: one processor for its
// goroutine, since assembly kernels are not preempted, and an idle one, without
// which the runtime would take the first away at every sleep.
const procsPerEngine = 2
