//go:build gpu && linux && cgo

package nccl

import (
	"slices"
	"sync"

	"gorgonia.org/cu"
)

// turn keeps a process's communicators from working at the same time. NCCL's
// kernels wait for their peers, so two that ranks launch in different orders
// can each keep the other from ever running. Communicators that share a stream
// are safe together, since one goroutine feeds it and it runs them in order.
// All others take turns: a stream gets its turn once the one before has nothing
// unfinished.
var turn struct {
	mu     sync.Mutex
	stream cu.Stream
	// holds counts the takes that are not yet released.
	holds int
	// users are the communicators that have had this turn.
	users []*Communicator
}

// takeTurn reports whether the communicator may now use the stream. If so,
// releaseTurn follows once its collectives are queued. It does not wait.
func (c *Communicator) takeTurn(stream cu.Stream) bool {
	turn.mu.Lock()
	defer turn.mu.Unlock()
	if turn.stream != stream {
		if turn.holds > 0 || slices.ContainsFunc(turn.users, (*Communicator).isAtWork) {
			return false
		}
		turn.stream, turn.users = stream, slices.Delete(turn.users, 0, len(turn.users))
	}
	if !slices.Contains(turn.users, c) {
		turn.users = append(turn.users, c)
	}
	turn.holds++
	return true
}

func releaseTurn() {
	turn.mu.Lock()
	defer turn.mu.Unlock()
	turn.holds--
}

func (c *Communicator) isAtWork() bool {
	_ = c.ledger.retire() // its own poller reports a failure
	return c.Err() == nil && c.ledger.unfinished() > 0
}
