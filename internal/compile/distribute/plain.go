package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// plain writes the step in which every rank holds and updates everything. For a
// graph cut in two, with the last bucket deferred, that is:
//
//	forward
//	backward of subgraph 1, checking each gradient while it is in the cache
//	all-reduce bucket 0
//	backward of subgraph 0, and its checks
//	all-reduce the finite check
//	all-reduce bucket 1
//	average the running statistics
//	clip
//	update bucket 0, then bucket 1
func (d *draft) plain(statistics []*program.Buffer) {
	checks := d.checks()
	complete := make(map[*Param]bool, len(d.Params))
	isReady := func(params []*Param) bool {
		return !slices.ContainsFunc(params, func(p *Param) bool { return !complete[p] })
	}
	subgraph, sent, prompt := len(d.Layout.subgraphs)-1, 0, len(d.Buckets)-d.Deferred
	d.rewrite(func(n node) []node {
		if n.Phase == program.Backward {
			d.subgraphs[n.Instr] = subgraph
		}
		nodes := []node{n}
		if n.completes == nil {
			return nodes
		}
		for _, p := range n.completes {
			complete[p], nodes = true, append(nodes, checks[p]...)
		}
		for subgraph > 0 && isReady(d.Layout.subgraphs[subgraph]) {
			subgraph--
		}
		for ; !d.Serial && sent < prompt && isReady(d.Buckets[sent].Params); sent++ {
			nodes = append(nodes, d.allReduce(d.Buckets[sent])...)
		}
		return nodes
	})
	d.nodes = slices.Concat(d.nodes, d.allReduce(d.Buckets[sent:prompt]...), d.allReduce(d.Tables...), d.judge(),
		d.allReduce(d.Buckets[prompt:]...), d.averageStatistics(statistics), d.clip(), d.updates())
}

func (d *draft) allReduce(buckets ...*Bucket) (nodes []node) {
	for _, b := range buckets {
		t := tag{role: sending, phase: program.Sync, label: b.Name, bucket: b}
		nodes = append(nodes, t.on(d.carry(b, program.AllReduce, b.Scope, b.of(d.flat.gradients)))...)
	}
	return nodes
}

// averageStatistics packs the buffers, so that one collective serves them all.
func (d *draft) averageStatistics(buffers []*program.Buffer) (nodes []node) {
	if d.Scopes[program.World].Size == 1 {
		return nil
	}
	t, written := tag{role: averaging, phase: program.Sync, label: "running statistics"}, LastWrites(d.result().Program)
	buffers = slices.DeleteFunc(slices.Clone(buffers), func(buffer *program.Buffer) bool {
		_, training := written[buffer]
		return !training
	})
	for len(buffers) > 0 {
		packed := &program.Buffer{Name: "statistics", DType: buffers[0].DType}
		var pack, unpack program.Program
		for ; len(buffers) > 0 && buffers[0].DType == packed.DType; buffers = buffers[1:] {
			own, part := whole(buffers[0]), program.Contiguous(packed, packed.Len, buffers[0].Len)
			packed.Len += own.Count()
			pack, unpack = append(pack, program.Copy(part, own)), append(unpack, program.Copy(own, part))
		}
		mean := &program.Collective{Scope: program.World, Mean: true, Name: t.label}
		nodes = slices.Concat(nodes, t.on(pack...), t.on(program.Exchange(mean, whole(packed))), t.on(unpack...))
	}
	return nodes
}

// updates applies the optimizer, or for a solver outside the plan only the clipping.
func (d *draft) updates() (nodes []node) {
	scale, partners := scalar(d.Verdict, VerdictScale), d.Scopes[program.Partners].Size
	if partners > 1 { // each partner's loss counts once in a divided weight's gradient
		in := program.NewMap()
		in.Yield(scalar(d.Verdict, verdictDivided), in.Apply(prim.Mul, in.Load(scale), in.Const(1/float64(partners))), program.NoReduce)
		nodes = tag{role: clipping, phase: program.Sync, label: "tensor parallelism"}.on(in)
	}
	for _, b := range d.allBuckets() {
		switch {
		case d.Optimizer:
			for s := range segments(b.Params, b.Lo, b.Hi) {
				t, by := tag{updating, program.Sync, s.Name, b, s.Param}, scale
				if s.Divided {
					by = scalar(d.Verdict, verdictDivided)
				}
				nodes = append(nodes, t.on(d.update(s, by))...)
			}
		case d.ClipNorm > 0:
			nodes = append(nodes, tag{updating, program.Sync, b.Name, b, nil}.on(scaled(b.of(d.flat.gradients), scale))...)
		}
	}
	return nodes
}

func (d *draft) update(s segment, scale program.Operand) *program.Instr {
	weights := program.Contiguous(s.Port.Buffer, s.Start, s.Len)
	if d.Resident {
		weights = program.Contiguous(d.flat.weights, s.flat(), s.Len)
	}
	in := &program.Instr{Op: program.Update, Group: s.Group, In: []program.Operand{d.gradientOf(s), scale}, Out: []program.Operand{weights}}
	for _, moment := range d.flat.moments {
		in.Out = append(in.Out, program.Contiguous(moment, s.flat(), s.Len))
	}
	return in
}
