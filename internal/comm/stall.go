package comm

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/mesh"
)

const (
	// DefaultStallWarning is how long a rank waits before it says for whom. It repeats that at twice the interval.
	DefaultStallWarning = 30 * time.Second
	// stallPoll is how long it then waits to learn who has not started.
	stallPoll = time.Second
	// stallPollLife lets answers cross a busy job, though one rank after another begins to ask.
	stallPollLife = 10 * time.Second
)

// stall times a wait for ranks that are alive but do not come. One goroutine at a time uses it.
type stall struct {
	group    *group
	watch    link.Stopwatch
	warnings int
	expired  bool
}

func (s *stall) reset() { *s = stall{group: s.group} }

// tick counts more waiting, and reports whether it is time to call report.
func (s *stall) tick() bool {
	s.watch.Tick()
	j, waited := s.group.job, s.watch.Elapsed()
	return !s.expired && (waited >= j.collectiveTimeout || waited >= time.Duration(1+2*s.warnings)*j.stallWarning)
}

// report warns of the wait, or fails the job if it has been too long. It does not
// block. suspect is named if every rank has started, and current says whether the wait goes on.
func (s *stall) report(q mesh.Question, what string, suspect int, current func() bool) {
	g, j, waited := s.group, s.group.job, s.watch.Elapsed()
	s.warnings++
	s.expired = waited >= j.collectiveTimeout
	expired := s.expired
	go func() {
		var late []int
		for _, answer := range j.mesh.Poll(q, len(g.members), stallPoll, stallPollLife) {
			if answer.Kind == "" {
				late = append(late, answer.Rank)
			}
		}
		if !current() || g.life.Err() != nil {
			return
		}
		text := fmt.Sprintf("rank %d has waited %v for data from rank %d in %s", j.rank, waited.Round(time.Second), suspect, what)
		if len(late) > 0 {
			names := fault.ListRanks(late)
			if len(late) >= mesh.AnswersOfAKind {
				names += " and perhaps more"
			}
			suspect, text = late[0], fmt.Sprintf("rank %d has waited %v for %s to start %s", j.rank, waited.Round(time.Second), names, what)
		}
		if !expired {
			j.logger.Warn().Msgf("%s; it gives up after %v (DDP_COLLECTIVE_TIMEOUT)", text, j.collectiveTimeout)
			return
		}
		j.fail(fault.New(suspect, fault.ErrCollectiveTimeout,
			"%s; all ranks must call the same collectives, and to allow longer waits, raise DDP_COLLECTIVE_TIMEOUT", text))
	}()
}

// Progress counts collectives that do not pass through the group's queue, such
// as NCCL's, so that a rank that waits can name those that are behind.
type Progress struct {
	counter int
	count   *atomic.Uint64
	awaited atomic.Uint64
	stall   stall
}

// NewProgress returns a count of zero. All ranks make theirs in the same order.
func (c *Comm) NewProgress() *Progress {
	c.mu.Lock()
	defer c.mu.Unlock()
	count := new(atomic.Uint64)
	c.counters = append(c.counters, count)
	return &Progress{counter: len(c.counters), count: count, stall: stall{group: c.group}}
}

// Set records that this rank has started n collectives.
func (p *Progress) Set(n uint64) { p.count.Store(n) }

// Waiting says that this rank is waiting for the nth collective, counted from 1,
// to finish. One goroutine calls it at least once a second for as long as that
// lasts. It never blocks; it warns, and in the end fails the group, as Wait does.
func (p *Progress) Waiting(n uint64, what string) {
	if p.awaited.Swap(n) != n {
		p.stall.reset()
	}
	g := p.stall.group
	if g.engine != nil && p.stall.tick() {
		next := g.members[(g.rank+1)%len(g.members)]
		p.stall.report(mesh.Question{Group: g.id, Counter: p.counter, Seq: n}, what, next, func() bool { return p.awaited.Load() == n })
	}
}
