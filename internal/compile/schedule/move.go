package schedule

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// hoistStarts moves each collective's start as early as it can go, with the
// cheap instructions that only serve it.
func hoistStarts(s *scheduler) {
	(&slide{scheduler: s, role: early, leader: program.Start, ahead: s.before, behind: s.after}).run(s.prefetch)
}

// sinkWaits moves each wait to just before the first real use of its result,
// past unrelated collectives and waits.
func sinkWaits(s *scheduler) {
	(&slide{scheduler: s, role: late, leader: program.Wait, ahead: s.after, behind: s.before, backwards: true}).run(s.backlog)
}

// slide is the mechanism of both passes: sinking a wait is hoisting it in the
// mirrored program. Position 0 is the end of the program that instructions move
// towards, and to be at p is to lie just behind the instruction first at p.
//
// A leader, which is a start or a wait, should go as far as it can. A cheap
// instruction in its way should go only as far as that takes, since moving it
// keeps its result alive for longer. Take this program, in which the start of D
// may not pass the start of c:
//
//	0  A = matmul
//	1  B = matmul
//	2  D = matmul
//	3  Y = matmul
//	4  c = convert A    cheap, and only feeds a start
//	5  start c          leader
//	6  start D          leader
//
// run finds the positions in three sweeps over the movers, 4, 5 and 6:
//
//  1. Front to back, it asks how far each could go if memory were free. 4 reads
//     A, so it could be at 0. 5 follows 4 there. 6 needs D, so it could be at 2.
//     These are the leaders' goals.
//  2. Back to front, it gives each cheap instruction the furthest goal of the
//     movers that depend on it, and otherwise leaves it where it is. 4 gets 0.
//  3. Front to back again, it walks each mover towards its goal, and pays for
//     the temporaries that the move keeps alive out of the room at each position
//     passed. If there is no room for c at 1, then 4 stops at 2, and 5, which
//     cannot pass it, stops there too. Both record LimitMemory as the reason.
//
// With room, the order becomes 0 4 5 1 2 6 3: both collectives overlap compute.
type slide struct {
	*scheduler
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
		s.room[p] = s.headroom[i]/2 + allowance
		if s.roles[i] == s.role {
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
			at = positions[e.other]
			if e.limit == LimitData {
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
