package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// The elements of Layout.Verdict.
const (
	VerdictScale = iota
	VerdictNorm
	verdictOther // the scale of parameters that are ignored or divided
)

// finish adds the clipping and the update. gathers holds the start of each
// bucket's all-gather, if any.
func (a *assembler) finish(gathers program.Program) {
	scale, buckets := scalar(a.Verdict, VerdictScale), a.Buckets
	if a.ClipNorm > 0 {
		a.clip(scale)
	}
	order := slices.All(buckets)
	if gathers != nil { // the next step's forward wants the last bucket's weights first
		order = slices.Backward(buckets)
	}
	for i, b := range order {
		switch a.label = b.Name; {
		case b.Scope == program.Replicas:
			// Each partner's loss counts once in a divided weight's gradient.
			a.update(b, a.derivedScale(scale, 1/float64(a.Scopes[program.Partners].Size), 0))
		case a.Optimizer:
			a.update(b, scale)
		case a.ClipNorm > 0:
			a.add(scaled(program.Contiguous(a.Gradients, b.Lo, b.Hi-b.Lo), scale))
		}
		if gathers != nil {
			a.add(gathers[i])
		}
	}
	if a.Optimizer && len(a.local.Params) > 0 {
		a.update(a.local, a.derivedScale(scale, 0, 1)) // not clipped, but stopped with the rest
	}
}

func (a *assembler) derivedScale(scale program.Operand, times, plus float64) program.Operand {
	derived, in := scalar(a.Verdict, verdictOther), program.NewMap()
	a.add(in.Yield(derived, in.Apply(prim.Add, in.Apply(prim.Mul, in.Load(scale), in.Const(times)), in.Const(plus)), program.NoReduce))
	return derived
}

func (a *assembler) update(b *Bucket, scale program.Operand) {
	for s := range b.segments(b.OwnLo, b.OwnHi) {
		weights := program.Contiguous(s.Port.Buffer, s.Start, s.Len)
		if a.Resident {
			weights = a.held(a.Weights, b, s.flat(), s.Len)
		}
		in := &program.Instr{
			Op: program.Update, Label: s.Name,
			In: []program.Operand{a.held(a.Gradients, b, s.flat(), s.Len), scale}, Out: []program.Operand{weights},
		}
		for _, moment := range a.MomentBuffers {
			in.Out = append(in.Out, program.Contiguous(moment, b.inShard(s.flat()), s.Len))
		}
		a.add(in)
	}
}

// clip multiplies scale by PyTorch's clipping factor. Squares are summed by
// block, and the blocks in the order that the parameters were listed.
func (a *assembler) clip(scale program.Operand) {
	a.label = "gradient norm"
	sums, first := a.state("block sums", 0), map[*Param]int{}
	for _, p := range a.Params {
		if !p.Ignored {
			first[p] = sums.Len
			sums.Len += prim.CeilDiv(p.Len(), block)
		}
	}
	if sums.Len == 0 {
		return
	}
	all, partners := program.Contiguous(sums, 0, sums.Len), a.Scopes[program.Partners].Size
	if a.Sharding != ShardNone {
		a.add(program.Fill(all, 0))
	}
	for _, b := range a.Buckets {
		for s := range b.segments(b.OwnLo, b.OwnHi) {
			shape := []int{prim.CeilDiv(s.Len, block), block}
			gradient, _ := a.held(a.Gradients, b, s.flat(), prim.Count(shape)).Reshape(shape)
			in := program.NewMap()
			square := in.Apply(prim.Mul, in.Load(gradient), in.Load(gradient))
			if s.Divided { // held at partners times its size, and averaged over them below
				square = in.Apply(prim.Div, square, in.Const(float64(partners)))
			}
			a.add(in.Yield(program.Contiguous(sums, first[s.Param]+s.Start/block, shape[0], 1).Expand(shape), square, program.ReduceSum))
		}
	}
	if a.Sharding != ShardNone {
		a.add(program.Exchange(&program.Collective{Scope: program.World, Name: a.label}, all))
	}
	norm, total, in := scalar(a.Verdict, VerdictNorm), program.NewMap(), program.NewMap()
	a.add(total.Yield(norm.Expand(all.Shape), total.Load(all), program.ReduceSum))
	if partners > 1 {
		a.add(program.Exchange(&program.Collective{Scope: program.Partners, Mean: true, Name: a.label}, norm))
	}
	root := in.Apply(prim.Sqrt, in.Load(norm))
	factor := in.Apply(prim.Min, in.Const(1), in.Apply(prim.Div, in.Const(a.ClipNorm), in.Apply(prim.Add, root, in.Const(1e-6))))
	a.add(in.Yield(norm, root, program.NoReduce).Yield(scale, in.Apply(prim.Mul, in.Load(scale), factor), program.NoReduce))
}
