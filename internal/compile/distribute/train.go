package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// Result is a distributed program, before it is scheduled. Each collective is
// waited for at once: moving the two apart is the scheduler's work.
type Result struct {
	Program program.Program
	// Carries says whose gradients or weights each collective carries.
	Carries map[*program.Collective]*Bucket
	// Subgraphs says which subgraph's backward pass each instruction of that pass is in.
	Subgraphs map[*program.Instr]int
}

// Options are what may differ between the training steps of one layout.
type Options struct {
	// Statistics are buffers that the ranks average, if the step writes them.
	Statistics []*program.Buffer
	// Compressed is for the steps after PowerSGD's warm-up.
	Compressed bool
	// Dump, if not nil, is shown the plain step and the result of each rewrite.
	Dump func(rewrite string, p program.Program)
}

// Train turns the program of one rank into a training step. It leaves base as it is.
func (l *Layout) Train(base program.Program, opts Options) (Result, error) {
	d := l.newDraft(l.zeroUnreached(base))
	// The rewrites that add work on gradients come first, so that those which
	// change where gradients lie, or how they travel, treat all of it alike.
	for _, rewrite := range []struct {
		name    string
		applies bool
		run     func()
	}{
		{"plain step", true, func() { d.plain(opts.Statistics) }},
		{"ignored parameters", slices.ContainsFunc(l.Params, func(p *Param) bool { return p.Ignored }), d.keepIgnored},
		{"lazy rows", slices.ContainsFunc(l.Params, isDenseAndLazy), d.listLazyRows},
		{"idle ranks", l.Uneven, d.allowIdle},
		{"tables", len(l.Tables) > 0, d.sendRows},
		{"half precision", l.Wire != l.DType, d.halve},
		{"PowerSGD", opts.Compressed, d.factorise},
		{"sharded optimizer", l.Sharding == ShardOptimizer, d.shardOptimizer},
		{"sharded parameters", l.Sharding == ShardParams, d.shardParams},
		{"norms as maps", l.ClipNorm > 0 && !l.HostMemory, d.expandBlockNorms},
		{"lone ranks", true, d.dropLoneCollectives},
	} {
		if !rewrite.applies {
			continue
		}
		rewrite.run()
		if d.err != nil {
			return Result{}, d.err
		}
		if opts.Dump != nil {
			opts.Dump(rewrite.name, d.result().Program)
		}
	}
	return d.result(), nil
}

// Evaluate gives a forward program the weights that it needs.
func (l *Layout) Evaluate(base program.Program) Result {
	d := l.newDraft(base)
	if l.Sharding == ShardParams {
		d.gatherWeights()
	}
	return d.result()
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

// zeroUnreached gives a gradient of zero to each parameter that has none. Another
// rank, or the step before, may have run a graph that does reach it.
func (l *Layout) zeroUnreached(base program.Program) program.Program {
	written := LastWrites(base)
	var fills program.Program
	for _, p := range l.Params {
		if _, reached := written[p.Port.Gradient]; !reached {
			fill := program.Fill(program.Contiguous(p.Port.Gradient, 0, p.Len()).With(program.AddIfAccumulating), 0)
			fill.Phase, fill.Label = program.Backward, p.Name
			fills = append(fills, fill)
		}
	}
	forward := len(base)
	for forward > 0 && base[forward-1].Phase != program.Forward {
		forward--
	}
	return slices.Concat(base[:forward], fills, base[forward:])
}

// dropLoneCollectives removes those that were added for a scope of one rank. A
// host's own stay, since other hosts may have more ranks, and all compare their lists.
func (d *draft) dropLoneCollectives() {
	d.nodes = slices.DeleteFunc(d.nodes, func(n node) bool {
		return n.role != computing && n.Collective != nil && n.Collective.Scope < program.LocalRanks && d.Scopes[n.Collective.Scope].Size == 1
	})
}
