package distribute

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// gradientPhase is when gradients are sent. Under ShardParams no rank has room
// to accumulate whole ones, so every step scatters them.
func (a *assembler) gradientPhase() (program.Phase, program.Mode) {
	if a.Sharding == ShardParams {
		return program.Always, program.AddIfAccumulating
	}
	return program.Sync, program.Overwrite
}

// complete adds what follows the last write to a part of a bucket's gradients,
// on this rank alone, while that part is still in the cache.
func (a *assembler) complete(f flagged, moved *relocation) {
	vector := part(moved.gradientsOf(f.bucket), f.flat()-f.bucket.Lo, f.Len)
	phase, mode := a.gradientPhase()
	_, written := moved.written[f.Port.Gradient]
	switch a.label, a.phase = f.bucket.Name, program.Idle; {
	case a.Sharding == ShardParams && !written:
		a.phase = phase
		a.add(program.Fill(vector, 0))
	case a.Uneven && a.Sharding == ShardParams:
		a.add(program.Fill(vector, 0))
	case a.Uneven:
		a.add(program.Fill(vector.With(program.AddIfAccumulating), 0))
	}
	if a.phase = phase; a.CheckFinite {
		a.flag(f, vector, mode)
	}
}

// reduce adds the averaging of one bucket's gradients, and returns what is
// left of it for after the backward pass.
func (a *assembler) reduce(b *Bucket, moved *relocation, compressed bool) (program.Program, error) {
	vector := moved.gradientsOf(b)
	own := part(vector, b.OwnLo-b.Lo, b.OwnHi-b.OwnLo)
	phase, mode := a.gradientPhase()
	if a.label, a.phase = b.Name, phase; a.Sharding == ShardParams {
		a.clearGaps(b, vector)
	}
	switch {
	case a.Scopes[b.Scope].Size == 1:
	case compressed:
		return a.reduceLowRank(b)
	default:
		a.exchange(b, vector, own)
	}
	if a.Sharding == ShardParams {
		a.add(program.Copy(a.held(a.Gradients, b, b.OwnLo, own.Count()).With(mode), own))
	}
	return nil, nil
}

func (a *assembler) exchange(b *Bucket, vector, own program.Operand) {
	kind := program.AllReduce
	if a.Sharding != ShardNone {
		kind = program.ReduceScatter
	}
	if a.Wire == a.DType {
		a.add(a.collective(b, kind, vector))
		return
	}
	packed := program.Contiguous(a.Packed, b.Lo, vector.Count())
	if a.Packed == nil {
		packed = program.Contiguous(&program.Buffer{Name: "packed " + b.Name, DType: a.Wire, Len: vector.Count()}, 0, vector.Count())
	}
	a.add(convert(packed, vector))
	a.add(a.collective(b, kind, packed))
	a.add(convert(own, part(packed, b.OwnLo-b.Lo, own.Count())))
}

// clearGaps zeroes the padding of a bucket that is in the arena.
func (a *assembler) clearGaps(b *Bucket, vector program.Operand) {
	from := b.Lo
	clearTo := func(to int) {
		if from < to {
			a.add(program.Fill(part(vector, from-b.Lo, to-from), 0))
		}
	}
	for _, p := range b.Params {
		clearTo(p.Offset)
		from = p.Offset + p.Len()
	}
	clearTo(b.Hi)
}

// flag notes whether this rank's gradient is not finite, or will not be on the
// wire, while that can still be told: x·0 is NaN for those and 0 otherwise.
func (a *assembler) flag(f flagged, vector program.Operand, mode program.Mode) {
	const largestFloat16 = 65504
	in := program.NewMap()
	x := in.Load(vector)
	if a.Wire == prim.Float16 && a.Scopes[f.bucket.Scope].Size > 1 { // 1/0 if it is too large
		x = in.Apply(prim.Div, in.Const(1), in.Apply(prim.LessEq, in.Apply(prim.Abs, x), in.Const(largestFloat16)))
	}
	a.add(in.Yield(scalar(a.Flags, f.flag).With(mode).Expand(vector.Shape), in.Apply(prim.Mul, x, in.Const(0)), program.ReduceSum))
}

// judge makes the scale 1 on all ranks, or NaN on all if any has raised a flag.
// Every update reads it, so a bad step changes no weight.
func (a *assembler) judge() {
	a.label, a.phase = "finite check", program.Sync
	scale, flags := scalar(a.Verdict, VerdictScale), program.Contiguous(a.Flags, 0, a.Flags.Len)
	if !a.CheckFinite {
		a.add(program.Fill(scale, 1))
		return
	}
	sum, plusOne := program.NewMap(), program.NewMap()
	a.add(sum.Yield(scale.Expand(flags.Shape), sum.Load(flags), program.ReduceSum))
	if a.Scopes[program.World].Size > 1 {
		a.add(program.Exchange(&program.Collective{Scope: program.World, Name: a.label}, scale))
	}
	a.add(plusOne.Yield(scale, plusOne.Apply(prim.Add, plusOne.Load(scale), plusOne.Const(1)), program.NoReduce))
}

// scaled multiplies a vector, in place, by a scalar.
func scaled(vector, factor program.Operand) *program.Instr {
	in := program.NewMap()
	return in.Yield(vector, in.Apply(prim.Mul, in.Load(vector), in.Load(factor.Expand(vector.Shape))), program.NoReduce)
}

func convert(dst, src program.Operand) *program.Instr {
	return &program.Instr{Op: program.Convert, In: []program.Operand{src}, Out: []program.Operand{dst}}
}

func scalar(buffer *program.Buffer, i int) program.Operand { return program.Contiguous(buffer, i, 1) }

func part(vector program.Operand, start, n int) program.Operand {
	return vector.Slice(0, start, 1, n, 0)
}
