package mesh

import (
	"maps"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

const (
	// farewellTimeout is how long a broken link waits for its peer's explanation.
	farewellTimeout = 500 * time.Millisecond
	catchUpTimeout  = 300 * time.Millisecond
	announceTimeout = 2 * time.Second
)

// news is a message on a control connection. A goodbye or a failure is the last.
type news struct {
	Goodbye   bool          `json:",omitempty"`
	Failure   *fault.Report `json:",omitempty"`
	Completed uint64        `json:",omitempty"` // by the rank that failed first
	Departure *Departure    `json:",omitempty"`
	Ballot    *ballot       `json:",omitempty"`
}

// Departure says that a rank has left. That alone is no failure, since it may have done its work.
type Departure struct {
	Rank   int
	Closed bool
	// Started counts, by group, the collectives that a neighbour had started by
	// then. No rank finishes one before all have started it, so the rest never will.
	Started map[string]uint64
}

// How returns words that follow the rank's name.
func (d *Departure) How() string {
	if d.Closed {
		return "has closed its group"
	}
	return "has exited or was killed"
}

// FirstDeparture returns the first departure that this rank has heard of, or nil.
func (m *Mesh) FirstDeparture() *Departure { return m.departure.Load() }

// noteDeparture passes on news of the first rank to leave only, or the end of a job
// would cost the square of its size. Whoever needs a later one is its neighbour, and sees it go.
func (m *Mesh) noteDeparture(d *Departure) {
	for {
		known := m.departure.Load()
		merged := known.with(d)
		if merged == known {
			return
		}
		if m.departure.CompareAndSwap(known, merged) {
			m.gossip(news{Departure: merged})
			m.Departed()
			return
		}
	}
}

// with adds another neighbour's report, and returns d itself if that says nothing new.
// The lowest count holds, since the neighbour that reports first may be ahead of the rest.
func (d *Departure) with(other *Departure) *Departure {
	if d == nil {
		return other
	}
	merged := d
	for group, count := range other.Started {
		known, listed := d.Started[group]
		if other.Rank != d.Rank || listed && known <= count {
			continue
		}
		if merged == d {
			merged = &Departure{Rank: d.Rank, Closed: d.Closed, Started: map[string]uint64{}}
			maps.Copy(merged.Started, d.Started)
		}
		merged.Started[group] = count
	}
	return merged
}

// gossip queues a message for every neighbour.
func (m *Mesh) gossip(message news) {
	encoded, _ := wire.Encode(message) // news has nothing that JSON refuses
	for _, p := range m.watched() {
		p.post(encoded)
	}
}

// announce writes the last message to every neighbour, before this process can exit.
func (m *Mesh) announce(last news) {
	encoded, _ := wire.Encode(last)
	for _, p := range m.watched() {
		_ = p.conn.SetWriteDeadline(time.Now().Add(announceTimeout))
		_, _ = p.conn.Write(encoded)
	}
}

// Completed records how many of the whole job's collectives this rank has completed.
func (m *Mesh) Completed(n uint64) { m.completed.Store(n) }

// Fail ends the job on every rank, unless it has ended. Neighbours are told
// first, so that they learn the cause before they see this process exit.
func (m *Mesh) Fail(failure *fault.Error) {
	m.end(m.settle(failure, m.completed.Load()))
}

// settle announces failure, unless another came first, and returns the one that holds.
func (m *Mesh) settle(failure *fault.Error, completed uint64) error {
	m.lastNews.Do(func() {
		m.outcome = failure
		m.membership.Report(failure)
		m.announce(news{Failure: fault.Encode(failure), Completed: completed})
	})
	return m.outcome
}

// passOn takes up another rank's failure. This rank first gets a moment to
// finish the collectives that that one had completed, so that a failure does
// not reach back in time.
func (m *Mesh) passOn(last news) {
	outcome := m.settle(last.Failure.Decode(), last.Completed)
	deadline := time.Now().Add(catchUpTimeout)
	for m.completed.Load() < last.Completed && m.life.Err() == nil && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
	m.end(outcome)
}

func (p *peer) hasLeft() bool {
	select {
	case <-p.left:
		return true
	default:
		return false
	}
}

// leaving is closed when rank has left, if it is a neighbour.
func (m *Mesh) leaving(rank int) <-chan struct{} {
	if rank < 0 || rank >= len(m.peers) || m.peers[rank].Load() == nil {
		return nil
	}
	return m.peers[rank].Load().left
}

// Left reports whether rank is known to have left, and how, in words that follow its name.
func (m *Mesh) Left(rank int) (how string, left bool) {
	p, first := m.peers[rank].Load(), m.departure.Load()
	switch {
	case p != nil && p.hasLeft():
		return (&Departure{Closed: p.closed.Load()}).How(), true
	case first != nil && first.Rank == rank:
		return first.How(), true
	}
	return "broke off its connection", false
}

// AwaitFarewell waits a moment for the last words of a rank whose link has
// broken, because it may have reported that another is to blame.
func (m *Mesh) AwaitFarewell(rank int) {
	select {
	case <-m.leaving(rank):
	case <-m.life.Done():
	case <-m.closing:
	case <-time.After(farewellTimeout):
	}
}
