package comm

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/mesh"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// engine decides which thread steps the exchange. A caller that waits does so
// itself, which costs no wake-up, and so may one that computes (see Poll). At all
// other times a goroutine does, and it sleeps whenever nothing can move, so as to
// take little from the caller's core.
type engine struct {
	life    context.Context // ends when the group fails or is closed
	mesh    *mesh.Mesh
	poller  *link.Poller
	crowded bool
	group   string // its id
	whole   bool   // the group is the whole job, not a subgroup
	stopped chan struct{}

	queueMu     sync.Mutex
	first, last *Request
	queued      atomic.Int64 // requests in the list above
	unfinished  atomic.Int64
	started     atomic.Uint64 // requests so far
	finished    atomic.Uint64

	mu         sync.Mutex
	exchange   *exchange
	abandoned  link.Stopwatch // how long a peer that has exited has been awaited in vain
	stall      stall
	diagnosing bool

	driven   atomic.Bool  // a waiter is stepping
	polled   atomic.Bool  // the caller steps between its kernels
	blocked  atomic.Int32 // waiters that have gone to sleep
	sleeping atomic.Bool  // the goroutine is in the poller
	kicks    chan struct{}
}

// stallCheck is how often a sleeping engine looks at the clock. Each time rouses
// the runtime's monitor for a while, which adds up on a host of many ranks.
const stallCheck = time.Second

// enqueue appends r, unless the group has ended.
func (e *engine) enqueue(r *Request) bool {
	e.queueMu.Lock()
	defer e.queueMu.Unlock()
	if e.life.Err() != nil {
		return false
	}
	if e.first == nil {
		e.first = r
	} else {
		e.last.next = r
	}
	e.last = r
	e.started.Add(1)
	e.queued.Add(1)
	e.unfinished.Add(1)
	return true
}

// dequeue removes requests for as long as take accepts them.
func (e *engine) dequeue(take func(*Request) bool) {
	e.queueMu.Lock()
	defer e.queueMu.Unlock()
	for e.first != nil {
		next := e.first.next
		if !take(e.first) {
			return
		}
		e.first = next
		e.queued.Add(-1)
	}
	e.last = nil
}

// kick tells the goroutine that there may be work.
func (e *engine) kick() {
	nudge(e.kicks)
	if e.sleeping.Load() {
		e.poller.Wake()
	}
}

// advance steps the exchange once, and reports whether it moved. If it did
// not and watch is set, the poller is told what the exchange waits for.
func (e *engine) advance(watch bool) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	x := e.exchange
	if e.life.Err() != nil {
		e.drain()
		return true
	}
	if e.queued.Load() > 0 {
		e.dequeue(x.admit)
	}
	moved := x.step()
	for x.oldestIsComplete() {
		now := time.Now()
		e.unfinished.Add(-1)
		e.finished.Store(x.retired + 1)
		if e.whole {
			e.mesh.Completed(x.retired + 1)
		}
		x.retire(now).finish(now, nil)
	}
	switch {
	case x.odd != nil && !e.diagnosing:
		e.diagnosing = true
		go e.diagnose(x.slot(x.folding.seq).header, *x.odd)
	case x.broken != nil && x.odd == nil:
		e.blameLink()
	case moved:
		e.abandoned.Reset()
		e.stall.reset()
	case watch:
		e.watch()
		return false
	default:
		return false
	}
	return true
}

func (e *engine) blameLink() {
	x := e.exchange
	rank := x.broken.jobRank
	if errors.Is(x.err, wire.ErrAltered) {
		e.mesh.Fail(mesh.Altered(rank, x.jobRank, x.err))
		return
	}
	e.mesh.AwaitFarewell(rank)
	how, _ := e.mesh.Left(rank)
	e.mesh.Fail(x.lost(rank, how))
}

// watch prepares the poller, and looks for reasons to stop waiting.
func (e *engine) watch() {
	x := e.exchange
	e.poller.Within(stallCheck)
	if x.retired == x.admitted || x.odd != nil {
		return
	}
	awaited := x.peers[0]
	for _, p := range x.peers {
		p.link.Watch(e.poller)
		if !p.starved {
			continue
		}
		awaited = p
		// If it has left, its heartbeats have ended, and its link may never report that.
		if how, left := e.mesh.Left(p.jobRank); left {
			e.abandoned.Tick()
			if e.abandoned.Elapsed() > e.mesh.Patience() {
				e.mesh.Fail(x.lost(p.jobRank, how))
			}
		}
	}
	if gone := e.mesh.FirstDeparture(); gone != nil {
		if started, member := gone.Started[e.group]; member && x.retired >= started {
			e.mesh.Fail(x.lost(gone.Rank, gone.How()))
		}
	}
	if e.blocked.Load() > 0 && e.stall.tick() {
		seq := x.retired
		e.stall.report(mesh.Question{Group: e.group, Seq: seq}, x.oldest(), awaited.jobRank, func() bool { return e.finished.Load() == seq })
	}
}

// drain fails every unfinished request. The caller holds mu.
func (e *engine) drain() {
	now, err := time.Now(), context.Cause(e.life)
	for x := e.exchange; x.retired < x.admitted; {
		x.retire(now).finish(now, err)
	}
	e.dequeue(func(r *Request) bool {
		r.Began = now
		r.finish(now, err)
		return true
	})
	e.unfinished.Store(0)
}

func (e *engine) needsGoroutine() bool {
	return e.unfinished.Load() > 0 && (!e.polled.Load() || e.blocked.Load() > 0)
}

// run is the goroutine that makes progress while no caller waits.
func (e *engine) run() {
	defer close(e.stopped)
	defer context.AfterFunc(e.life, e.kick)()
	spin := spinner{crowded: e.crowded}
	var scheduled time.Time
	for e.life.Err() == nil {
		if e.driven.Load() || !e.needsGoroutine() {
			<-e.kicks
			scheduled = time.Now()
			continue
		}
		// Spinning is free only while the caller has nothing to compute.
		mustSleep := e.blocked.Load() == 0 || !spin.again()
		if e.advance(mustSleep) {
			spin.reset()
		} else if mustSleep {
			e.sleep()
			// A goroutine that stays on its processor for 10 ms loses it in the next
			// system call, and the runtime's monitor then wakes every 20 µs for a while.
			if time.Since(scheduled) > 4*time.Millisecond {
				runtime.Gosched()
				scheduled = time.Now()
			}
		}
	}
	e.advance(false)
}

func (e *engine) sleep() {
	e.sleeping.Store(true)
	select {
	case <-e.kicks:
		e.poller.Within(0)
	default:
	}
	e.poller.Wait()
	e.sleeping.Store(false)
}

// wait returns once r has finished, or false once ctx has ended.
func (e *engine) wait(ctx context.Context, r *Request) bool {
	if e.driven.CompareAndSwap(false, true) {
		e.drive(ctx, r)
		e.driven.Store(false)
	}
	if r.Done() {
		if e.needsGoroutine() {
			e.kick()
		}
		return true
	}
	e.blocked.Add(1)
	defer e.blocked.Add(-1)
	e.kick()
	for !r.Done() {
		select {
		case <-r.finished:
		case <-ctx.Done():
			return r.Done()
		}
	}
	nudge(r.finished) // another goroutine may wait for the same request
	return true
}

// drive steps the exchange until r finishes, ctx ends or nothing has moved for a while.
func (e *engine) drive(ctx context.Context, r *Request) {
	spin := spinner{crowded: e.crowded}
	for !r.Done() && ctx.Err() == nil {
		if e.advance(false) {
			spin.reset()
		} else if !spin.again() {
			return
		}
	}
}

// close frees the links. The engine's life must have ended.
func (e *engine) close() {
	<-e.stopped
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, p := range e.exchange.peers {
		_ = p.link.Close()
	}
	e.poller.Close()
}
