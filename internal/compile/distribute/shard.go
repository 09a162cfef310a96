package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// shardOptimizer has each rank update only its own part of every bucket, and
// then gathers the weights. The gathers outlast the step: the next one opens with
// their waits, which the scheduler sinks to each bucket's first use.
func (d *draft) shardOptimizer() {
	d.scatter()
	updates := map[*Bucket][]node{}
	d.rewrite(func(n node) []node {
		if n.role == updating {
			updates[n.bucket] = append(updates[n.bucket], n)
			return nil
		}
		return []node{n}
	})
	var waits []node
	for _, b := range slices.Backward(d.Buckets) { // the forward pass wants the last bucket's weights first
		t := tag{role: gathering, phase: program.Sync, label: b.Name, bucket: b}
		start, wait := d.carry(b, program.AllGather, d.owners(b.Scope), b.of(d.Weights))
		d.nodes = append(append(d.nodes, updates[b]...), t.on(start)...)
		waits = append(waits, t.in(program.Always).on(wait)...)
	}
	d.nodes = append(waits, d.nodes...)
}

// scatter leaves to each rank only its own part of all that follows a bucket's
// all-reduce, which can then be a reduce-scatter.
//
// Where sharding stays within hosts it remains an all-reduce. That crosses the
// network no more than a reduce-scatter followed by a sum between hosts would,
// and adds the ranks up in the same order as every other mode.
func (d *draft) scatter() {
	d.rewrite(func(n node) []node {
		switch n.role {
		case sending:
			if n.Collective != nil && d.owners(n.bucket.Scope) == n.bucket.Scope {
				n.Collective.Kind = program.ReduceScatter
			}
		case sharingNorm:
			return nil
		case receiving, measuring, updating:
			if !d.narrow(n) {
				return nil
			}
		}
		return []node{n}
	})
	if d.ClipNorm == 0 {
		return
	}
	// Each block has one owner, so a sum with the others' zeros keeps its bits.
	t, all := tag{role: sharingNorm, phase: program.Sync, label: normLabel}, whole(d.norms.Buffer)
	d.insertBefore(t.on(program.Fill(all, 0)), measuring, clipping)
	d.insertBefore(t.on(program.Exchange(&program.Collective{Scope: d.owners(program.World), Name: normLabel}, all)), clipping)
}

// narrow cuts an instruction that works along a bucket down to this rank's part,
// and reports whether any of it is left.
func (d *draft) narrow(n node) bool {
	b, along := n.bucket, n.In[0]
	lo, hi := max(along.Offset, b.OwnLo), min(along.Offset+along.Count(), b.OwnHi)
	if lo >= hi {
		return false
	}
	unit := along.Count() / along.Shape[0] // an element, or a block
	cut := func(operand *program.Operand) {
		*operand = operand.Slice(0, (lo-along.Offset)/unit, 1, (hi-lo)/unit, 0)
	}
	cut(&n.In[0])
	for i := range n.Out {
		out := &n.Out[i]
		cut(out)
		if moment := slices.Index(d.flat.moments, out.Buffer); moment >= 0 {
			move(out, d.MomentBuffers[moment], b.inShard(0))
		}
	}
	if n.Rows.Width > 0 {
		n.Rows.First += lo - along.Offset
	}
	return true
}
