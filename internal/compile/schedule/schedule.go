// Package schedule starts collectives early and waits for them late, and
// predicts the step that results. Its passes read no costs, so ranks with one
// program get one order.
package schedule

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/program"
)

// Options bound what the passes may do.
type Options struct {
	// Budget is the share by which peak temporary memory may rise.
	Budget float64
	// GatherLimit bounds the Limited gathers that hold memory at once; 0 is no bound.
	GatherLimit int
	// Off leaves the order as it is.
	Off bool
}

// Limit is what kept an instruction from moving further.
type Limit string

// The limits, as the plan prints them.
const (
	LimitData   Limit = "data dependency"
	LimitOrder  Limit = "collective order"
	LimitMemory Limit = "peak memory"
	LimitRate   Limit = "rate limit"
	LimitStep   Limit = "edge of the step"
)

// Move says how many instructions one was moved past, and what stopped it.
type Move struct {
	Distance int
	Limit    Limit
}

// Schedule is a program in its final order.
type Schedule struct {
	Program program.Program
	Moves   map[*program.Instr]Move
}

// passes run in either order with the same result: each moves its own
// instructions, among those that neither moves, within its own share of memory.
var passes = []struct {
	name string
	run  func(*scheduler)
}{
	{"hoist starts", hoistStarts},
	{"sink waits", sinkWaits},
}

// Run schedules a program, and verifies the order after each pass.
func Run(p program.Program, opts Options) (Schedule, error) {
	if opts.Off || !slices.ContainsFunc(p, func(in *program.Instr) bool { return in.Op == program.Start }) {
		return Schedule{Program: p}, nil
	}
	s := newScheduler(p, opts)
	for _, pass := range passes {
		pass.run(s)
		if err := s.verify(); err != nil {
			return Schedule{}, fmt.Errorf("internal error after the pass %q: %w", pass.name, err)
		}
	}
	return Schedule{s.ordered(), s.moves}, nil
}

// scheduler holds a program in its first order, and where the passes have put each instruction.
type scheduler struct {
	program program.Program
	*graph
	roles []role
	// earliest is the instruction that each can at best be hoisted to follow.
	earliest []int
	// places order the instructions: 3i is the place of instruction i, 3i+1 is
	// just after it and 3i-1 just before. Ties keep their first order.
	places []int
	moves  map[*program.Instr]Move
	lives  map[*program.Buffer]arena.Life
	// headroom is what may be added to memory at each instruction; the passes
	// take half each, and their own allowance.
	headroom          []int
	prefetch, backlog int
	ceiling           int
}

func newScheduler(p program.Program, opts Options) *scheduler {
	s := &scheduler{program: p, graph: dependencies(p), places: make([]int, len(p)), moves: map[*program.Instr]Move{}, lives: arena.Lives(p)}
	for i := range p {
		s.places[i] = 3 * i
	}
	s.limitGathers(opts.GatherLimit)
	s.assignRoles()
	s.headroom = arena.Profile(p)
	allowed := int(min(float64(slices.Max(s.headroom))*(1+opts.Budget), 1<<60))
	for i, live := range s.headroom {
		s.headroom[i] = allowed - live
	}
	s.ceiling = allowed + s.prefetch + s.backlog
	return s
}

func (s *scheduler) compare(i, j int) int { return cmp.Or(s.places[i]-s.places[j], i-j) }

func (s *scheduler) ordered() program.Program {
	order := make([]int, len(s.program))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, s.compare)
	ordered := make(program.Program, len(order))
	for at, i := range order {
		ordered[at] = s.program[i]
	}
	return ordered
}

func (s *scheduler) verify() error {
	for i, edges := range s.before {
		for _, e := range edges {
			if s.compare(e.other, i) > 0 {
				return fmt.Errorf("%v now precedes %v, against its %s", s.program[i], s.program[e.other], e.limit)
			}
		}
	}
	if peak := slices.Max(arena.Profile(s.ordered())); peak > s.ceiling {
		return fmt.Errorf("peak memory rose to %d bytes, past %d", peak, s.ceiling)
	}
	return nil
}
