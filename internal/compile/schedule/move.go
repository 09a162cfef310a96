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

func (b *board) assignRoles() {
	b.roles = make([]role, len(b.program))
	// only reports whether there are edges of at least the given kind, all to one role.
	only := func(edges []edge, least hazard, want role) bool {
		found := false
		for _, e := range edges {
			if e.kind >= least {
				if found = true; b.roles[e.other] != want {
					return false
				}
			}
		}
		return found
	}
	for i, in := range b.program {
		// What reads gathered weights stays put, or it would keep them past the rate limit.
		readsGather := slices.ContainsFunc(b.before[i], func(e edge) bool {
			collective := b.program[e.other].Collective
			return collective != nil && collective.Limited
		})
		if in.Op == program.Wait || isCheap(in) && !readsGather && only(b.before[i], readingResults, late) {
			b.roles[i] = late
		}
	}
	for i, in := range slices.Backward(b.program) {
		if in.Op == program.Start || b.roles[i] == anchor && isCheap(in) && only(b.after[i], overwriting, early) {
			b.roles[i] = early
		}
	}
	b.earliest = make([]int, len(b.program))
	for i, edges := range b.before {
		if b.earliest[i] = i; b.roles[i] == early {
			b.earliest[i] = -1
			for _, e := range edges {
				b.earliest[i] = max(b.earliest[i], b.earliest[e.other])
			}
		}
	}
}

// slide is the mechanism of both passes. It works in the direction of travel:
// position 0 is the end of the program that instructions move towards, and to
// be at p is to lie just behind the instruction first at p.
type slide struct {
	*board
	role   role
	leader program.Op
	// ahead holds the edges that stop an instruction, and behind the opposite ones.
	ahead, behind [][]edge
	backwards     bool
	room          []int                   // by position
	edgeOfLife    map[*program.Buffer]int // of buffers whose life has been stretched
}

// mirror converts between an index and a position.
func (s *slide) mirror(i int) int {
	if s.backwards {
		return len(s.program) - 1 - i
	}
	return i
}

// run moves each leader as far as its dependencies and memory allow, and the
// cheap instructions in its way as far as it needs them to go.
func (s *slide) run(allowance int) {
	n := len(s.program)
	s.room, s.edgeOfLife = make([]int, n), map[*program.Buffer]int{}
	var movers []int
	for p := range n {
		i := s.mirror(p)
		if s.room[p] = s.headroom[i]/2 + allowance; s.roles[i] == s.role {
			movers = append(movers, i)
		}
	}
	goals, limits := make([]int, n), make([]Limit, n)
	for _, i := range movers {
		goals[i], limits[i] = s.reach(i, goals, limits)
	}
	for _, i := range slices.Backward(movers) {
		if s.program[i].Op == s.leader {
			continue
		}
		goals[i] = s.mirror(i)
		for _, e := range s.behind[i] {
			if s.roles[e.other] == s.role {
				goals[i] = min(goals[i], goals[e.other])
			}
		}
	}
	reached := make([]int, n)
	for _, i := range movers {
		to, limit := s.reach(i, reached, limits)
		if goals[i] > to {
			to, limit = goals[i], limits[i]
		}
		if afforded := s.afford(i, to); afforded > to {
			to, limit = afforded, LimitMemory
		}
		reached[i], limits[i] = to, limit
		s.put(i, to, limit)
	}
}

// reach returns the furthest position that an instruction's edges allow, given
// where the movers ahead of it are.
func (s *slide) reach(i int, positions []int, limits []Limit) (int, Limit) {
	furthest, limit := -1, LimitStep
	for _, e := range s.ahead[i] {
		at, why := s.mirror(e.other), e.limit
		switch s.roles[e.other] {
		case s.role:
			if at = positions[e.other]; e.limit == LimitData {
				why = limits[e.other]
			}
		case early: // it may come up to meet this one
			at = min(s.mirror(i), s.mirror(s.earliest[e.other]))
		}
		if at > furthest {
			furthest, limit = at, why
		}
	}
	return furthest, limit
}

// afford walks an instruction towards a position while there is room for the
// buffers that it keeps alive for longer, and takes that room.
func (s *slide) afford(i, to int) int {
	from := s.mirror(i)
	stretched := map[*program.Buffer]int{}
	for operand := range s.program[i].Operands() {
		if life, isTemp := s.lives[operand.Buffer]; isTemp {
			edge, known := s.edgeOfLife[operand.Buffer]
			if !known {
				edge = min(s.mirror(life.First), s.mirror(life.Last))
			}
			if edge > to {
				stretched[operand.Buffer] = edge
			}
		}
	}
	if len(stretched) == 0 {
		return to
	}
	for p := from - 1; p >= max(to, 0); p-- {
		need := 0
		for buffer, edge := range stretched {
			if edge > p {
				need += buffer.Bytes()
			}
		}
		if need > s.room[p] {
			to = p + 1
			break
		}
		s.room[p] -= need
	}
	for buffer, edge := range stretched {
		s.edgeOfLife[buffer] = min(edge, to)
	}
	return to
}

func (s *slide) put(i, to int, limit Limit) {
	from := s.mirror(i)
	s.moves[s.program[i]] = Move{max(0, from-to-1), limit}
	switch {
	case to >= from:
	case s.backwards:
		s.places[i] = 3*s.mirror(to) - 1
	default:
		s.places[i] = 3*to + 1
	}
}
