package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// Step is a distributed program, before it is scheduled.
type Step struct {
	Program program.Program
	// Carries says whose gradients or weights each collective carries.
	Carries map[*program.Collective]*Bucket
}

// assembler builds a Step.
type assembler struct {
	*Layout
	Step
	phase program.Phase
	label string
}

func (l *Layout) newAssembler() *assembler {
	return &assembler{Layout: l, Step: Step{Carries: map[*program.Collective]*Bucket{}}}
}

func (a *assembler) add(instrs ...*program.Instr) {
	for _, in := range instrs {
		if in.Phase = a.phase; in.Label == "" {
			in.Label = a.label
		}
	}
	a.Program = append(a.Program, instrs...)
}

// collective returns the two instructions of a bucket's collective.
func (a *assembler) collective(b *Bucket, kind program.CollectiveKind, vector program.Operand) (start, wait *program.Instr) {
	collective := &program.Collective{Kind: kind, Scope: b.Scope, Mean: kind != program.AllGather, Name: b.Name}
	a.Carries[collective] = b
	return program.Exchange(collective, vector)
}

// Train turns the program of one rank into a training step. Each bucket's
// collective follows the last write to it, and is at once waited for: moving
// them apart is the scheduler's work. Statistics are buffers that ranks average.
func (l *Layout) Train(base program.Program, statistics []*program.Buffer, compressed bool) (Step, error) {
	a := l.newAssembler()
	var gathers program.Program
	if l.Sharding == ShardOptimizer {
		gathers = a.awaitWeights()
	}
	moved := l.newRelocation(base)
	ready, parts := l.readyAt(moved.written, len(base)), l.byLastWrite(moved.written)
	var finishes program.Program
	next := 0
	send := func(buckets ...*Bucket) error {
		for _, b := range buckets {
			finish, err := a.reduce(b, moved, compressed)
			if err != nil {
				return err
			}
			finishes = append(finishes, finish...)
		}
		return nil
	}
	prompt := len(l.Buckets) - l.Held
	complete := func(before int) (err error) {
		for ; len(parts) > 0 && moved.written[parts[0].Port.Gradient] < before; parts = parts[1:] {
			a.complete(parts[0], moved)
		}
		for ; next < prompt && ready[next] < before && err == nil; next++ {
			err = send(l.Buckets[next])
		}
		return err
	}
	for i, in := range base {
		// Gathers go first, or no prefetch could pass the reduction before it.
		a.gather(moved, i)
		if in.Op != program.Wait {
			if err := complete(i); err != nil {
				return Step{}, err
			}
		}
		if l.Uneven && in.Op == program.Start && in.Collective.Kind != program.AllGather {
			a.phase = program.Idle
			a.add(program.Fill(in.Out[0], 0))
		}
		a.Program = append(a.Program, moved.apply(in))
	}
	if err := complete(len(base) + 1); err != nil {
		return Step{}, err
	}
	a.judge()
	if err := send(l.Buckets[prompt:]...); err != nil {
		return Step{}, err
	}
	a.phase = program.Sync
	a.add(finishes...)
	a.averageStatistics(statistics)
	a.finish(gathers)
	return a.Step, nil
}

// Evaluate gives a forward program the weights that it needs.
func (l *Layout) Evaluate(base program.Program) Step {
	a, moved := l.newAssembler(), l.newRelocation(base)
	for i, in := range base {
		a.gather(moved, i)
		a.Program = append(a.Program, moved.apply(in))
	}
	return a.Step
}

// Rescale multiplies the gradients by Factor.
func (l *Layout) Rescale() program.Program {
	return program.Program{scaled(program.Contiguous(l.Gradients, 0, l.Gradients.Len), scalar(l.Factor, 0))}
}

// LastWrites returns the index of the last instruction that writes each buffer.
func LastWrites(instrs program.Program) map[*program.Buffer]int {
	last := map[*program.Buffer]int{}
	for i, in := range instrs {
		for _, out := range in.Out {
			last[out.Buffer] = i
		}
	}
	return last
}

// readyAt returns, for each bucket, the instruction that its collective follows.
func (l *Layout) readyAt(last map[*program.Buffer]int, end int) []int {
	ready, latest := make([]int, len(l.Buckets)), 0
	for i, b := range l.Buckets {
		for _, p := range b.Params {
			latest = max(latest, last[p.Port.Gradient])
		}
		if ready[i] = latest; l.Serial {
			ready[i] = end
		}
	}
	return ready
}

// byLastWrite returns the parts of all buckets in the order that they are complete.
func (l *Layout) byLastWrite(last map[*program.Buffer]int) []flagged {
	return slices.SortedStableFunc(slices.Values(l.parts), func(a, b flagged) int { return last[a.Port.Gradient] - last[b.Port.Gradient] })
}

// awaitWeights opens the step with the waits for the all-gathers that ended
// the step before, and returns their starts, by bucket.
func (a *assembler) awaitWeights() program.Program {
	starts := make(program.Program, len(a.Buckets))
	a.phase = program.Always
	for i, b := range slices.Backward(a.Buckets) {
		var wait *program.Instr
		starts[i], wait = a.collective(b, program.AllGather, program.Contiguous(a.Weights, b.Lo, b.Hi-b.Lo))
		a.add(wait)
	}
	return starts
}

// averageStatistics packs the buffers, so that one collective serves them all.
func (a *assembler) averageStatistics(buffers []*program.Buffer) {
	if a.Scopes[program.World].Size == 1 {
		return
	}
	a.label = "running statistics"
	for len(buffers) > 0 {
		packed := &program.Buffer{Name: "statistics", DType: buffers[0].DType}
		var unpack program.Program
		for ; len(buffers) > 0 && buffers[0].DType == packed.DType; buffers = buffers[1:] {
			own, part := program.Contiguous(buffers[0], 0, buffers[0].Len), program.Contiguous(packed, packed.Len, buffers[0].Len)
			packed.Len += own.Count()
			a.add(program.Copy(part, own))
			unpack = append(unpack, program.Copy(own, part))
		}
		whole := program.Contiguous(packed, 0, packed.Len)
		if a.Uneven && packed.DType == a.DType {
			a.add(scaled(whole, scalar(a.Share, 0)))
		}
		a.add(program.Exchange(&program.Collective{Scope: program.World, Mean: true, Name: a.label}, whole))
		a.add(unpack...)
	}
}
