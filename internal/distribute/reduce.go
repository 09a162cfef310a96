package distribute

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// reduce adds the averaging of one bucket's gradients, and returns what is
// left of it for after the backward pass.
func (a *assembler) reduce(b *Bucket, moved *relocation, compressed bool) (program.Program, error) {
	vector, phase, mode := moved.gradientsOf(b), program.Sync, program.Overwrite
	a.label = b.Name
	if a.Uneven {
		a.phase = program.Idle
		if a.Sharding == ShardParams {
			a.add(program.Fill(vector, 0))
		} else {
			a.add(program.Fill(vector.With(program.AddIfAccumulating), 0))
		}
	}
	if a.Sharding == ShardParams {
		// No rank has room to accumulate whole gradients, so every step scatters them.
		phase, mode = program.Always, program.AddIfAccumulating
	}
	if a.phase = phase; a.Sharding == ShardParams {
		a.clearGaps(b, vector, moved.written)
	}
	if a.CheckFinite {
		a.flag(b, vector, mode)
	}
	own := part(vector, b.OwnLo-b.Lo, b.OwnHi-b.OwnLo)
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

// clearGaps zeroes what the backward pass does not write of a bucket that is in the arena.
func (a *assembler) clearGaps(b *Bucket, vector program.Operand, written map[*program.Buffer]int) {
	from := b.Lo
	clearTo := func(to int) {
		if from < to {
			a.add(program.Fill(part(vector, from-b.Lo, to-from), 0))
		}
	}
	for _, p := range b.Params {
		if _, ok := written[p.Port.Gradient]; ok {
			clearTo(p.Offset)
			from = p.Offset + p.Len()
		}
	}
	clearTo(b.Hi)
}

// flag notes which of this rank's gradients are not finite, while that can
// still be told. It then spoils the first element of every owner's part, so
// that after the collective one element tells each rank whether to go on.
func (a *assembler) flag(b *Bucket, vector program.Operand, mode program.Mode) {
	flags := program.Contiguous(a.Flags, a.flagBase[b], len(b.Params))
	i := 0
	for s := range b.segments(b.Lo, b.Hi) {
		a.add(probe(part(flags, i, 1).With(mode), part(vector, s.flat()-b.Lo, s.Len)))
		i++
	}
	length := b.OwnHi - b.OwnLo
	shape := []int{vector.Count() / length, len(b.Params)}
	firsts, in := vector.With(program.Add), program.NewMap()
	firsts.Shape, firsts.Strides = shape, []int{length, 0}
	flags.Shape, flags.Strides = shape, []int{0, 1}
	a.add(in.Yield(firsts, in.Load(flags), program.ReduceSum))
}

// probe writes to a scalar 0 if all of a vector is finite, and NaN if not.
func probe(out, vector program.Operand) *program.Instr {
	in := program.NewMap()
	return in.Yield(out.Expand(vector.Shape), in.Apply(prim.Mul, in.Load(vector), in.Const(0)), program.ReduceSum)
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
