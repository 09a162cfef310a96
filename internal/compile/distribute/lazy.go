package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

func isDenseAndLazy(p *Param) bool { return p.Lazy && !p.ByRows() }

// listLazyRows tells a lazy optimizer which rows were looked up, where a table's
// gradient is dense: when it is sharded or ignored, or on a GPU. Each lookup is
// counted as its gradient is added, and the ranks sum their counts.
func (d *draft) listLazyRows() {
	d.rewrite(func(n node) []node {
		if n.role == updating && n.param != nil && isDenseAndLazy(n.param) {
			n.Rows = program.RowSpan{First: n.In[0].Offset - n.param.Offset, Width: n.param.Width}
			n.In = append(n.In, whole(d.tables[n.param].packed[program.PackedRows]))
		}
		p := d.lookupOf(n, isDenseAndLazy)
		if p == nil || n.Op != program.ScatterAdd {
			return []node{n}
		}
		rows, lookups := n.In[1], d.tables[p].lookups
		ones := program.Contiguous(&program.Buffer{Name: "ones", DType: d.DType, Len: rows.Count()}, 0, 1, rows.Count(), 1)
		count := &program.Instr{
			Op: program.ScatterAdd, In: []program.Operand{ones, rows}, Out: []program.Operand{program.Contiguous(lookups, 0, 1, lookups.Len, 1).With(program.Add)},
		}
		return append(n.tag().as(other).on(program.Fill(ones, 1), count), n)
	})
	for _, p := range filter(d.Params, isDenseAndLazy) {
		t, lookups := tag{role: other, phase: program.Sync, label: "lookups of " + p.Name}, whole(d.tables[p].lookups)
		d.nodes = append(t.in(program.Always).on(program.Fill(lookups.With(program.AddIfAccumulating), 0)), d.nodes...)
		var sum []node
		if !p.Ignored {
			sum = t.on(program.Exchange(&program.Collective{Scope: program.World, Name: t.label}, lookups))
		}
		list := &program.Instr{Op: program.NonZero, In: []program.Operand{lookups}, Out: []program.Operand{whole(d.tables[p].packed[program.PackedRows])}}
		d.insertBefore(slices.Concat(sum, t.on(list)), judging)
	}
}
