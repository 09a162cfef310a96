package comm

import (
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
)

// pollOfRanks is how long a rank that has seen a mismatch waits for the other
// ranks' headers, so as to blame the minority.
const pollOfRanks = 400 * time.Millisecond

// mismatch explains why x.odd's header was refused.
func (x *exchange) mismatch() *fault.Error {
	s, odd := x.slot(x.folding), x.odd
	if odd.header.signature == s.header.signature {
		return fault.New(odd.jobRank, fault.ErrMismatch,
			"rank %d called %v on a shared buffer that rank %d has released", odd.jobRank, &odd.header, x.jobRank)
	}
	for deadline := time.Now().Add(pollOfRanks); x.heard < len(x.peers) && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
		x.hear(s)
	}
	calls := []*peer{{jobRank: x.jobRank, header: s.header}}
	votes := map[signature]int{s.header.signature: 1}
	for _, p := range x.peers {
		if p.heard {
			calls = append(calls, p)
			votes[p.header.signature]++
		}
	}
	slices.SortFunc(calls, func(a, b *peer) int { return a.jobRank - b.jobRank })
	usual := slices.MaxFunc(calls, func(a, b *peer) int { return votes[a.header.signature] - votes[b.header.signature] })
	odd = calls[slices.IndexFunc(calls, func(p *peer) bool { return p.header.signature != usual.header.signature })]
	return fault.New(odd.jobRank, fault.ErrMismatch,
		"mismatch in collective %d: rank %d called %v, but rank %d called %v; all ranks must call the same collectives in the same order",
		x.folding, odd.jobRank, &odd.header, usual.jobRank, &usual.header)
}

// lost explains that the oldest request cannot finish without p.
func (x *exchange) lost(p *peer, how string) *fault.Error {
	return fault.New(p.jobRank, fault.ErrPeerLost, "rank %d %s, while rank %d needed it for collective %d, %v",
		p.jobRank, how, x.jobRank, x.retired, &x.slot(x.retired).header)
}
