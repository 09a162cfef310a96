package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

const (
	// A gathered bucket is dropped, and gathered anew, when this many others have
	// been gathered since its last use; but at most maxGathers times a step,
	// lest a recurrent net gather at every time step.
	gatherGap  = 2
	maxGathers = 4
)

// relocation moves the operands that name a parameter's own buffers to where
// the layout keeps them.
type relocation struct {
	*Layout
	weights, gradients map[*program.Buffer]*Param
	written            map[*program.Buffer]int

	// The rest serves ShardParams, where whole buckets exist only for a while.
	bucketOf map[*Param]*Bucket
	whole    map[*Bucket]*program.Buffer // gradients, until they are scattered
	gathered map[*Bucket]*program.Buffer
	gathers  map[int][]*Bucket // by the instruction that needs them
}

func (l *Layout) newRelocation(base program.Program) *relocation {
	r := &relocation{
		Layout: l, weights: map[*program.Buffer]*Param{}, gradients: map[*program.Buffer]*Param{}, written: LastWrites(base),
		bucketOf: map[*Param]*Bucket{}, whole: map[*Bucket]*program.Buffer{}, gathered: map[*Bucket]*program.Buffer{},
		gathers: map[int][]*Bucket{},
	}
	for _, p := range l.Params {
		if r.gradients[p.Port.Gradient] = p; l.Resident {
			r.weights[p.Port.Buffer] = p
		}
	}
	if l.Sharding != ShardParams {
		return r
	}
	for _, b := range l.Buckets {
		r.whole[b] = &program.Buffer{Name: "gradients of " + b.Name, DType: l.DType, Len: b.Hi - b.Lo}
		for _, p := range b.Params {
			r.bucketOf[p] = b
		}
	}
	issued, lastUse, times := 0, map[*Bucket]int{}, map[*Bucket]int{}
	for i, in := range base {
		for _, operand := range in.In {
			b := r.bucketOf[r.weights[operand.Buffer]]
			if b == nil {
				continue
			}
			if times[b] == 0 || issued-lastUse[b] >= gatherGap && times[b] < maxGathers {
				r.gathers[i] = append(r.gathers[i], b)
				issued++
				times[b]++
			}
			lastUse[b] = issued
		}
	}
	return r
}

// gather adds the all-gathers that instruction i needs.
func (a *assembler) gather(r *relocation, i int) {
	a.phase = program.Always
	for _, b := range r.gathers[i] {
		a.label = b.Name
		whole, part := &program.Buffer{Name: "weights of " + b.Name, DType: a.DType, Len: b.Hi - b.Lo}, b.OwnHi-b.OwnLo
		r.gathered[b] = whole
		a.add(program.Copy(program.Contiguous(whole, b.OwnLo-b.Lo, part), a.held(a.Weights, b, b.OwnLo, part)))
		start, wait := a.collective(b, program.AllGather, program.Contiguous(whole, 0, whole.Len))
		start.Collective.Limited = true
		a.add(start, wait)
	}
}

// apply returns a copy of an instruction with its operands moved.
func (r *relocation) apply(in *program.Instr) *program.Instr {
	moved := *in
	moved.In, moved.Out = slices.Clone(in.In), slices.Clone(in.Out)
	for operand := range moved.Operands() {
		p, flat, brief := r.weights[operand.Buffer], r.Weights, r.gathered
		if p == nil {
			p, flat, brief = r.gradients[operand.Buffer], r.Gradients, r.whole
		}
		if p == nil {
			continue
		}
		at := p.Offset
		if b := r.bucketOf[p]; b != nil {
			flat, at = brief[b], p.Offset-b.Lo
			if operand.Mode == program.AddIfAccumulating {
				operand.Mode = program.Overwrite
			}
		}
		operand.Buffer, operand.Offset, operand.Within = flat, operand.Offset+at, [2]int{at, at + p.Len()}
	}
	return &moved
}

// gradientsOf returns a bucket's gradients as the backward pass leaves them.
func (r *relocation) gradientsOf(b *Bucket) program.Operand {
	if whole := r.whole[b]; whole != nil {
		return program.Contiguous(whole, 0, whole.Len)
	}
	return program.Contiguous(r.Gradients, b.Lo, b.Hi-b.Lo)
}
