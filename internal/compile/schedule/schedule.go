// Package schedule decides what travels together and when: it chooses buckets,
// starts collectives early and waits for them late. It does no I/O, and its
// passes read no costs, so ranks with one program get one order.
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
	run  func(*board)
}{
	{"reorder", hoistStarts},
	{"sink waits", sinkWaits},
}

// Run schedules a program, and verifies the order after each pass.
func Run(p program.Program, opts Options) (Schedule, error) {
	if opts.Off || !slices.ContainsFunc(p, func(in *program.Instr) bool { return in.Op == program.Start }) {
		return Schedule{Program: p}, nil
	}
	b := newBoard(p, opts)
	for _, pass := range passes {
		pass.run(b)
		if err := b.verify(); err != nil {
			return Schedule{}, fmt.Errorf("internal error after the pass %q: %w", pass.name, err)
		}
	}
	return Schedule{b.ordered(), b.moves}, nil
}

// board holds a program in its first order, and where the passes have put each instruction.
type board struct {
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

func newBoard(p program.Program, opts Options) *board {
	b := &board{program: p, graph: dependencies(p), places: make([]int, len(p)), moves: map[*program.Instr]Move{}, lives: arena.Lives(p)}
	for i := range p {
		b.places[i] = 3 * i
	}
	b.limitGathers(opts.GatherLimit)
	b.assignRoles()
	b.headroom = arena.Profile(p)
	allowed := int(min(float64(slices.Max(b.headroom))*(1+opts.Budget), 1<<60))
	for i, live := range b.headroom {
		b.headroom[i] = allowed - live
	}
	b.ceiling = allowed + b.prefetch + b.backlog
	return b
}

func (b *board) compare(i, j int) int { return cmp.Or(b.places[i]-b.places[j], i-j) }

func (b *board) ordered() program.Program {
	order := make([]int, len(b.program))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, b.compare)
	ordered := make(program.Program, len(order))
	for at, i := range order {
		ordered[at] = b.program[i]
	}
	return ordered
}

func (b *board) verify() error {
	for i, edges := range b.before {
		for _, e := range edges {
			if b.compare(e.other, i) > 0 {
				return fmt.Errorf("%v now precedes %v, against its %s", b.program[i], b.program[e.other], e.limit)
			}
		}
	}
	if peak := slices.Max(arena.Profile(b.ordered())); peak > b.ceiling {
		return fmt.Errorf("peak memory rose to %d bytes, past %d", peak, b.ceiling)
	}
	return nil
}
