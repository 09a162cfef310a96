package exec

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

func TestABucketsChecksAndUpdatesShareLaunches(t *testing.T) {
	gradients, flags, weights := vector(program.State, 4), vector(program.State, 4), vector(program.State, 4)
	var backward, updates program.Program
	for _, bucket := range []string{"ab", "cd"} {
		start, wait := exchange(bucket, program.Sync, gradients.Slice(0, int(bucket[0]-'a'), 1, 2, 0))
		updates = append(updates, wait)
		for _, name := range bucket {
			of := func(v program.Operand) program.Operand { return v.Slice(0, int(name-'a'), 1, 1, 0) }
			backward = append(backward, plus("grad "+string(name), program.Backward, of(gradients), of(weights), 1), plus("check", program.Sync, of(flags), of(gradients), 0))
			updates = append(updates, plus("update", program.Sync, of(weights), of(gradients), 0))
		}
		backward = append(backward, start)
	}
	f, e := newFake(t)
	run(t, load(t, e, slices.Concat(backward, updates)...), Kind{Sync: true})
	same(t, f.take(), "finish comm; grad a; grad b; check+check; start ab; grad c; grad d; check+check; start cd; update+update; update+update; finish compute")
}

func TestBatchingKeepsNoTemporaryAliveForLonger(t *testing.T) {
	var p program.Program
	for range 10 {
		temp, shard := vector(program.Temp, 1000), vector(program.State, 1000)
		p = append(p, program.Fill(temp, 1), plus("keep", program.Always, shard, temp, 0))
	}
	_, e := newFake(t)
	load(t, e, p...)
	same(t, e.arena.Size/4000, 1)
}

// randomProgram reads and writes overlapping parts of a few buffers, in all phases.
func randomProgram(random *rand.Rand, state []program.Operand) (p program.Program) {
	part := func() program.Operand {
		return state[random.IntN(len(state))].Slice(0, 2*random.IntN(4), 1, 2, random.IntN(6)/5)
	}
	phase := func() program.Phase {
		return []program.Phase{program.Backward, program.Sync, program.Sync, program.Sync, program.Always, program.Idle}[random.IntN(6)]
	}
	for i := range 30 {
		if random.IntN(3) > 0 {
			p = append(p, plus("", phase(), part(), part(), float64(i)))
			continue
		}
		temp, shared, at := vector(program.Temp, 2), phase(), random.IntN(len(p)+1)
		p = append(slices.Insert(p, at, plus("", shared, temp, part(), 0.5)), plus("", shared, part(), temp, 0))
	}
	return p
}

func TestBatchingChangesNoResult(t *testing.T) {
	random, saved := rand.New(rand.NewPCG(1, 2)), 0
	d := cpu.New(1)
	defer d.Close()
	_, batched := newFake(t)
	for trial := range 200 {
		state := []program.Operand{vector(program.State, 10), vector(program.State, 10)}
		p := randomProgram(random, state)
		saved += len(p) - len(batch(p))
		var results [2]string
		for i, e := range []*Executor{New(d, Groups{}), batched} {
			x := load(t, e, p...)
			for _, kind := range []Kind{{Sync: true}, {}, {Sync: true, Idle: true}} {
				run(t, x, kind, 0, 2)
			}
			results[i] = fmt.Sprint(contents(t, e, state[0]), contents(t, e, state[1]))
			e.Release()
		}
		if results[0] != results[1] {
			t.Fatalf("program %d gives %s in order, but %s in batches", trial, results[0], results[1])
		}
	}
	if saved < 200 {
		t.Errorf("only %d launches were saved, so little was tested", saved)
	}
}
