package comm

import (
	"fmt"
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/mesh"
)

const (
	// mismatchPoll is how long a rank that has seen a mismatch waits to learn what
	// the other ranks called, so as to blame the minority.
	mismatchPoll = 400 * time.Millisecond
	// mismatchPollLife is short, since an older poll may have found a rank not yet started.
	mismatchPollLife = time.Second
	// answerDelay is how long a rank that is asked about a collective has to start it.
	answerDelay = 300 * time.Millisecond
)

func answerOf(rank int, h *header) mesh.Answer {
	return mesh.Answer{Rank: rank, Kind: fmt.Sprint(h.signature), Text: h.String()}
}

// diagnose fails the job, since odd's header is not own.
func (e *engine) diagnose(own header, odd peer) {
	x := e.exchange
	// A rank that is ahead of the mismatch may meet the header of another collective.
	seq := min(own.seq, odd.header.seq)
	var polled []mesh.Answer
	if own.signature != odd.header.signature {
		polled = e.mesh.Poll(mesh.Question{Group: e.group, Seq: seq}, x.world, mismatchPoll, mismatchPollLife)
	}
	e.mesh.Fail(mismatch(seq, x.jobRank, &own, &odd, polled))
}

// mismatch explains why rank refused odd's header.
func mismatch(seq uint64, rank int, own *header, odd *peer, polled []mesh.Answer) *fault.Error {
	if own.signature == odd.header.signature {
		return fault.New(odd.jobRank, fault.ErrMismatch, "rank %d called %v on a shared buffer that rank %d has released", odd.jobRank, &odd.header, rank)
	}
	calls := slices.DeleteFunc(polled, func(a mesh.Answer) bool { return a.Kind == "" })
	if own.seq == odd.header.seq || !slices.ContainsFunc(calls, func(a mesh.Answer) bool { return a.Kind != calls[0].Kind }) {
		calls = append([]mesh.Answer{answerOf(rank, own), answerOf(odd.jobRank, &odd.header)}, calls...)
	}
	slices.SortStableFunc(calls, func(a, b mesh.Answer) int { return a.Rank - b.Rank })
	calls = slices.CompactFunc(calls, func(a, b mesh.Answer) bool { return a.Rank == b.Rank })
	votes := map[string]int{}
	for _, call := range calls {
		votes[call.Kind]++
	}
	usual := slices.MaxFunc(calls, func(a, b mesh.Answer) int { return votes[a.Kind] - votes[b.Kind] })
	rare := calls[slices.IndexFunc(calls, func(a mesh.Answer) bool { return a.Kind != usual.Kind })]
	return fault.New(rare.Rank, fault.ErrMismatch,
		"mismatch in collective %d: rank %d called %s, but rank %d called %s; all ranks must call the same collectives in the same order",
		seq, rare.Rank, rare.Text, usual.Rank, usual.Text)
}

// answer tells a poll what this rank has done.
func (j *job) answer(q mesh.Question) (_ mesh.Answer, concerned bool) {
	j.mu.Lock()
	g := j.groups[q.Group]
	j.mu.Unlock()
	if g == nil {
		return mesh.Answer{}, false
	}
	for deadline := time.Now().Add(answerDelay); !g.hasStarted(q); time.Sleep(5 * time.Millisecond) {
		if g.life.Err() != nil || time.Now().After(deadline) {
			return mesh.Answer{Rank: j.rank}, g.life.Err() == nil
		}
	}
	if q.Counter > 0 {
		return mesh.Answer{Rank: j.rank, Kind: "started"}, true
	}
	g.engine.mu.Lock()
	defer g.engine.mu.Unlock()
	x := g.engine.exchange
	h := &x.slot(q.Seq).header
	return answerOf(j.rank, h), q.Seq < x.admitted && h.seq == q.Seq
}

func (g *group) hasStarted(q mesh.Question) bool {
	if q.Counter == 0 {
		return q.Seq < g.engine.started.Load()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return q.Counter <= len(g.counters) && q.Seq <= g.counters[q.Counter-1].Load()
}

// started counts this rank's collectives in each group that it shares with rank.
func (j *job) started(rank int) map[string]uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	counts := map[string]uint64{}
	for id, g := range j.groups {
		if slices.Contains(g.members, rank) {
			counts[id] = g.engine.started.Load()
		}
	}
	return counts
}

// oldest describes the oldest request for an error message.
func (x *exchange) oldest() string {
	return fmt.Sprintf("collective %d, %v", x.retired, &x.slot(x.retired).header)
}

// lost explains that the oldest request cannot finish without a rank.
func (x *exchange) lost(jobRank int, how string) *fault.Error {
	return fault.New(jobRank, fault.ErrPeerLost, "rank %d %s, while rank %d needed it for %s", jobRank, how, x.jobRank, x.oldest())
}
