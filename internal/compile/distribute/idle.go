package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// The elements of Layout.Weighting.
const (
	// WeightingShare is this rank's weight in the mean of running statistics.
	WeightingShare = iota
	// WeightingEarlier is what Rescale multiplies the accumulated gradients by.
	WeightingEarlier
	// WeightingOwn takes the other ranks' weights out of an ignored parameter's
	// gradient again, which is this rank's alone. WeightingKept first multiplies
	// what an outside solver has left in that gradient, so that it comes out as it was.
	WeightingOwn
	WeightingKept
	// WeightingActive is 1, or NaN if this rank has had no data since the last update.
	WeightingActive
	WeightingCount
)

// allowIdle lets a rank without data take part in a step. Such a rank skips the
// computations, so it gives zeros wherever their results would be summed. It has
// no say in the running statistics, and its own parameters stand still.
func (d *draft) allowIdle() {
	weighting := func(i int) program.Operand { return scalar(d.Weighting, i) }
	ignored, stopped := filter(d.Params, func(p *Param) bool { return p.Ignored }), false
	d.rewrite(func(n node) []node {
		idle := tag{role: other, phase: program.Idle, label: n.Label}
		switch {
		case n.role == computing && n.Op == program.Start && n.Collective.Kind != program.AllGather:
			return append(idle.on(program.Fill(n.Out[0], 0)), n)
		case n.role == averaging && n.Op == program.Start && n.Out[0].DType() == d.DType:
			return append(n.tag().on(scaled(n.Out[0], weighting(WeightingShare))), n)
		case n.role == updating && n.param != nil && n.param.Ignored && !stopped:
			stopped = true
			return append(n.tag().as(other).on(scaled(n.In[1], weighting(WeightingActive))), n)
		}
		nodes := []node{n}
		for _, p := range n.completes {
			gradient, t := d.gradientOf(p.all()), tag{role: other, phase: program.Idle, label: p.Name, param: p}
			nodes = append(nodes, t.on(program.Fill(gradient.With(program.AddIfAccumulating), 0))...)
			if p.Ignored {
				nodes = append(nodes, t.in(program.Sync).on(scaled(gradient, weighting(WeightingOwn)))...)
			}
		}
		return nodes
	})
	if d.Optimizer {
		return
	}
	for _, p := range ignored {
		t := tag{role: other, phase: program.Sync, label: p.Name, param: p}
		d.nodes = slices.Concat(t.on(scaled(d.gradientOf(p.all()), weighting(WeightingKept))), d.nodes)
	}
}

// Rescale multiplies the accumulated gradients by WeightingEarlier.
func (l *Layout) Rescale() (instrs program.Program) {
	factor := scalar(l.Weighting, WeightingEarlier)
	instrs = append(instrs, scaled(whole(l.Gradients), factor))
	for _, b := range l.Tables {
		instrs = append(instrs, l.tables[b.Params[0]].stage(program.TableScale, []program.Operand{factor}))
	}
	return instrs
}
