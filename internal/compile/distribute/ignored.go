package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// keepIgnored gives each ignored parameter what every other has, apart from the
// average and the clipping: its gradient is checked, and it is updated unless the
// step fails on some rank.
func (d *draft) keepIgnored() {
	ignored := filter(d.Params, func(p *Param) bool { return p.Ignored })
	firstFlag := len(d.Flagged) - len(ignored)
	d.rewrite(func(n node) []node {
		nodes := []node{n}
		for _, p := range n.completes {
			if p.Ignored {
				nodes = append(nodes, d.check(p.all(), nil, firstFlag+slices.Index(ignored, p))...)
			}
		}
		return nodes
	})
	if !d.Optimizer {
		return
	}
	in, scale := program.NewMap(), scalar(d.Verdict, verdictIgnored)
	oneOrNaN := in.Apply(prim.Add, in.Apply(prim.Mul, in.Load(scalar(d.Verdict, VerdictScale)), in.Const(0)), in.Const(1))
	d.nodes = append(d.nodes, tag{role: other, phase: program.Sync, label: "ignored parameters"}.on(in.Yield(scale, oneOrNaN, program.NoReduce))...)
	for _, p := range ignored {
		d.nodes = append(d.nodes, tag{updating, program.Sync, p.Name, nil, p}.on(d.update(p.all(), scale))...)
	}
}
