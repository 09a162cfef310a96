package schedule

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// role says which pass may move an instruction.
type role uint8

const (
	anchor role = iota
	early       // a start, or something cheap that only feeds starts
	late        // a wait, or something cheap that only follows from waits
)

func isCheap(in *program.Instr) bool { return in.Op == program.Map || in.Op == program.Convert }

// assignRoles finds what may move. Heavy instructions never do, so their order,
// and with it the use of the cache, stays as lowering chose it.
func (s *scheduler) assignRoles() {
	s.roles = make([]role, len(s.program))
	// only reports whether there are edges of at least the given kind, all to one role.
	only := func(edges []edge, least hazard, want role) bool {
		found := false
		for _, e := range edges {
			if e.kind >= least {
				if s.roles[e.other] != want {
					return false
				}
				found = true
			}
		}
		return found
	}
	for i, in := range s.program {
		// What reads gathered weights stays put, or it would keep them past the rate limit.
		readsGather := slices.ContainsFunc(s.before[i], func(e edge) bool {
			collective := s.program[e.other].Collective
			return collective != nil && collective.Limited
		})
		if in.Op == program.Wait || isCheap(in) && !readsGather && only(s.before[i], readingResults, late) {
			s.roles[i] = late
		}
	}
	for i, in := range slices.Backward(s.program) {
		if in.Op == program.Start || s.roles[i] == anchor && isCheap(in) && only(s.after[i], overwriting, early) {
			s.roles[i] = early
		}
	}
	s.earliest = make([]int, len(s.program))
	for i, edges := range s.before {
		s.earliest[i] = i
		if s.roles[i] == early {
			s.earliest[i] = -1
			for _, e := range edges {
				s.earliest[i] = max(s.earliest[i], s.earliest[e.other])
			}
		}
	}
}
