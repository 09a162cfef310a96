//go:build gpu && linux && cgo

package nccl

import (
	"sync"
	"time"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

// window is how many collectives may be unfinished at once. Without a bound
// the driver's queue could fill behind a dead peer, and block a launch inside
// NCCL, where no abort is safe.
const window = 128

// ledger lists a communicator's unfinished calls. Any call into the driver may
// block for as long as a peer is missing, so mu is never held across one, and
// the watchdog can always read the ledger.
type ledger struct {
	mu                sync.Mutex
	calls             [window]call
	started, finished uint64
	// oldestSince is when the oldest unfinished call became the oldest.
	oldestSince time.Time

	retiring sync.Mutex
}

// call is one that involves the other ranks.
type call struct {
	kind, label string
	// done follows it in the stream, once queued is set.
	done   cu.Event
	queued bool
}

func (l *ledger) unfinished() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.started - l.finished
}

// oldest returns the oldest unfinished call, if there is one, its number from
// 1, and how long it has been the oldest.
func (l *ledger) oldest() (_ call, number uint64, waited time.Duration, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.calls[l.finished%window], l.finished + 1, time.Since(l.oldestSince), l.started > l.finished
}

// begin enters a call, and returns its number.
func (l *ledger) begin(kind, label string) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.started == l.finished {
		l.oldestSince = time.Now()
	}
	c := &l.calls[l.started%window]
	c.kind, c.label, c.queued = kind, label, false
	l.started++
	return l.started
}

// markEnd notes that the latest call is in the stream. Only begin's caller calls it.
func (l *ledger) markEnd(stream cu.Stream) (err error) {
	c := &l.calls[(l.started-1)%window]
	done := c.done
	if done == (cu.Event{}) {
		done, err = cu.MakeEvent(cu.DisableTiming)
	}
	if err == nil {
		err = done.Record(stream)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	c.done, c.queued = done, err == nil
	return err
}

func (l *ledger) finishOldest() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.finished, l.oldestSince = l.finished+1, time.Now()
}

// retire asks the driver which calls have finished.
func (l *ledger) retire() error {
	l.retiring.Lock()
	defer l.retiring.Unlock()
	for {
		c, _, _, ok := l.oldest()
		if !ok || !c.queued {
			return nil
		}
		if done, err := (native.Point{Event: c.done}).Done(); !done {
			return err
		}
		l.finishOldest()
	}
}

// close frees the events. No call is unfinished afterwards.
func (l *ledger) close() {
	l.retiring.Lock()
	defer l.retiring.Unlock()
	l.mu.Lock()
	l.finished = l.started
	calls := l.calls
	l.mu.Unlock()
	for i := range calls {
		_ = native.DestroyEvent(&calls[i].done) // nothing depends on it now
	}
}
