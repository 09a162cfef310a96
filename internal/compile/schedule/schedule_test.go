package schedule

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/program"
)

// parse reads instructions such as "heavy c a b", which writes c and reads a and
// b. "gather" is a Limited start. Capitals are state; a temporary has 100
// elements for each letter.
func parse(text string) program.Program {
	buffers, collectives := map[string]*program.Buffer{}, map[string]*program.Collective{}
	var p program.Program
	for line := range strings.SplitSeq(text, ", ") {
		words := strings.Fields(line)
		ops := map[string]program.Op{"heavy": program.MatMul, "cheap": program.Map, "start": program.Start, "gather": program.Start, "wait": program.Wait}
		in := &program.Instr{Op: ops[words[0]], Label: line}
		for _, name := range words[1:] {
			if buffers[name] == nil {
				buffers[name] = &program.Buffer{Name: name, Len: 100 * len(name)}
				if name == strings.ToUpper(name) {
					buffers[name].Class = program.State
				}
			}
			in.In = append(in.In, program.Contiguous(buffers[name], 0, buffers[name].Len))
		}
		if in.Out, in.In = in.In[:1], in.In[1:]; in.Op == program.Start {
			collectives[words[1]] = &program.Collective{Limited: words[0] == "gather"}
		}
		if in.Op >= program.Start {
			in.Collective = collectives[words[1]]
		}
		p = append(p, in)
	}
	return p
}

func labels(p program.Program) string {
	var lines []string
	for _, in := range p {
		lines = append(lines, in.Label)
	}
	return strings.Join(lines, ", ")
}

func wantOrder(t *testing.T, opts Options, before, after string) map[string]Move {
	t.Helper()
	s, err := Run(parse(before), opts)
	if got := labels(s.Program); err != nil || got != after {
		t.Errorf("got %v and\n%s\nwant\n%s", err, got, after)
	}
	moves := map[string]Move{}
	for in, move := range s.Moves {
		moves[in.Label] = move
	}
	return moves
}

func TestWaitSinksPastUnrelatedCollectivesAndWaits(t *testing.T) {
	moves := wantOrder(t, Options{},
		"heavy A, start A, wait A, heavy B, start B, wait B, heavy X, heavy Y B, heavy Z A",
		"heavy A, start A, heavy B, start B, heavy X, wait B, heavy Y B, wait A, heavy Z A")
	if want := (Move{5, LimitData}); moves["wait A"] != want {
		t.Errorf("the first wait's record is %v, want %v", moves["wait A"], want)
	}
}

func TestWaitOfTheStepBeforeSinksToItsFirstUse(t *testing.T) {
	p := parse("start A, wait A, heavy X, heavy Y A, heavy Z")
	p = append(p[1:], p[0])
	s, err := Run(p, Options{})
	if got, want := labels(s.Program), "heavy X, wait A, heavy Y A, start A, heavy Z"; err != nil || got != want {
		t.Errorf("got %v and %s, want %s", err, got, want)
	}
}

func TestStartTakesCheapProducersAlongButNeverPassesAnother(t *testing.T) {
	moves := wantOrder(t, Options{},
		"heavy A, heavy X, heavy B, heavy Y, cheap C B, start C, wait C, start A, wait A",
		"heavy A, heavy X, heavy B, cheap C B, start C, start A, heavy Y, wait C, wait A")
	if moves["start C"].Limit != LimitData || moves["start A"].Limit != LimitOrder || moves["wait A"].Limit != LimitStep {
		t.Errorf("the records are %v", moves)
	}
}

func TestBudgetHoldsAStartBack(t *testing.T) {
	const before = "heavy A, heavy bigger, heavy X bigger, heavy Y, heavy Z, cheap c A, start c, wait c, heavy W c"
	moves := wantOrder(t, Options{}, before,
		"heavy A, heavy bigger, heavy X bigger, heavy Y, cheap c A, start c, heavy Z, wait c, heavy W c")
	if moves["start c"].Limit != LimitMemory {
		t.Errorf("the records are %v", moves)
	}
	wantOrder(t, Options{Budget: 0.5}, before,
		"heavy A, cheap c A, start c, heavy bigger, heavy X bigger, heavy Y, heavy Z, wait c, heavy W c")
}

func TestRateLimiterWaitsForTheOldestFreeOnly(t *testing.T) {
	var layers []string
	for _, name := range strings.Split("abcde", "") {
		layers = append(layers, strings.ReplaceAll("cheap _ S, gather _, wait _, heavy X X _", "_", name))
	}
	for limit, want := range map[int]int{1: 1, 2: 2, 3: 3, 0: 5} {
		s, err := Run(parse(strings.Join(layers, ", ")), Options{GatherLimit: limit})
		if alive := slices.Max(arena.Profile(s.Program)) / 400; err != nil || alive != want {
			t.Errorf("limit %d: %d gathers at once, want %d: %v", limit, alive, want, err)
		}
		if got := labels(s.Program); limit == 2 && !strings.Contains(got, "heavy X X a, cheap c S, gather c, wait b, heavy X X b") {
			t.Errorf("the third gather does not follow the first free: %s", got)
		}
	}
}

func randomProgram(random *rand.Rand) program.Program {
	lines, names := []string{"heavy A", "heavy B"}, []string{"A", "B"}
	pick := func() string { return names[len(names)-1-random.IntN(min(len(names), 6))] }
	for i := range 5 + random.IntN(40) {
		target := fmt.Sprint(strings.Repeat("t", 1+random.IntN(5)), i)
		switch random.IntN(6) {
		case 0:
			target = pick()
			lines = append(lines, []string{"start ", "gather "}[random.IntN(2)]+target, "wait "+target)
			continue
		case 1:
			target = pick()
		case 2:
			target = strings.ToUpper(target)
		}
		lines, names = append(lines, fmt.Sprint([]string{"heavy ", "cheap "}[random.IntN(2)], target, " ", pick(), " ", pick())), append(names, target)
	}
	return parse(strings.Join(lines, ", "))
}

// trace runs a program on symbols: what each instruction sees, and the order of the starts.
func trace(p program.Program) (seen map[*program.Instr]string, starts []*program.Instr) {
	seen, contents := map[*program.Instr]string{}, map[*program.Buffer]*program.Instr{}
	for _, in := range p {
		for operand := range in.Operands() {
			seen[in] += fmt.Sprintf("%p ", contents[operand.Buffer])
		}
		if contents[in.Out[0].Buffer] = in; in.Op == program.Start {
			starts = append(starts, in)
		}
	}
	return seen, starts
}

func TestRandomProgramsKeepTheirMeaningAndBudgetInEitherPassOrder(t *testing.T) {
	random, moved := rand.New(rand.NewPCG(7, 8)), 0
	for range 2000 {
		p, opts := randomProgram(random), Options{Budget: float64(random.IntN(3)) / 4, GatherLimit: random.IntN(3)}
		s, err := Run(p, opts)
		if err != nil {
			t.Fatalf("%s: %v", labels(p), err)
		}
		wantSeen, wantStarts := trace(p)
		if seen, starts := trace(s.Program); !maps.Equal(seen, wantSeen) || !slices.Equal(starts, wantStarts) {
			t.Fatalf("%s\nbecame\n%s", labels(p), labels(s.Program))
		}
		gathers := strings.Contains(labels(p), "gather")
		if before, after := slices.Max(arena.Profile(p)), slices.Max(arena.Profile(s.Program)); !gathers && float64(after) > float64(before)*(1+opts.Budget) {
			t.Fatalf("%s: the peak rose from %d to %d with %+v", labels(p), before, after, opts)
		}
		reversed := newScheduler(p, opts)
		for _, pass := range slices.Backward(passes) {
			pass.run(reversed)
		}
		if len(wantStarts) > 0 && !slices.Equal(reversed.ordered(), s.Program) {
			t.Fatalf("%s: the order of the passes matters", labels(p))
		}
		if !slices.Equal(p, s.Program) {
			moved++
		}
	}
	if moved < 1000 {
		t.Errorf("only %d programs changed", moved)
	}
}
