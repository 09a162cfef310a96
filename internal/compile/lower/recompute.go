package lower

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// A block's activations are dropped after the forward pass, and made again when
// the backward pass first reads one. That is done by repeating instructions,
// after fusion, so each value comes from the very kernel that made it first and
// has the same bits. With a block of the first three instructions,
//
//	a = x×U   b = f(a)   y = b×V   ...   ∇V = bᵀ×dy   da = f'(a)·...
//
// becomes
//
//	a = x×U   b = f(a)   y = b×V   ...   a′ = x×U   b′ = f(a′)   ∇V = b′ᵀ×dy   da = f'(a′)·...
//
// The lives of a and b now end in the forward pass. The product y is not
// repeated: it is kept if anything needs it, since another block reads it.

// usage is how a program uses its temporaries.
type usage struct {
	program program.Program
	// forward is the length of the forward pass.
	forward    int
	buffers    map[*program.Buffer]*bufferUsage
	repeatable []bool // by forward instruction
}

// bufferUsage lists positions in the program, in order.
type bufferUsage struct {
	writers, forwardReaders []int
	readBackward            bool
}

func usageOf(p program.Program) *usage {
	u := &usage{program: p, buffers: map[*program.Buffer]*bufferUsage{}}
	for u.forward < len(p) && p[u.forward].Phase == program.Forward {
		u.forward++
	}
	changed := map[*program.Buffer]bool{}
	for i, in := range p {
		for operand, isOutput := range in.Operands() {
			if operand.Buffer.Class != program.Temp {
				changed[operand.Buffer] = changed[operand.Buffer] || isOutput
				continue
			}
			if u.buffers[operand.Buffer] == nil {
				u.buffers[operand.Buffer] = &bufferUsage{}
			}
			switch use := u.buffers[operand.Buffer]; {
			case isOutput:
				use.writers = append(use.writers, i)
			case i < u.forward:
				use.forwardReaders = append(use.forwardReaders, i)
			default:
				use.readBackward = true
			}
		}
	}
	// An instruction is not repeated if others would notice, or if it reads
	// something that the step changes, such as a running mean.
	for _, in := range p[:u.forward] {
		touchesState := slices.ContainsFunc(slices.Concat(in.In, in.Out), func(o program.Operand) bool { return changed[o.Buffer] })
		u.repeatable = append(u.repeatable, in.Op != program.Host && in.Collective == nil && !touchesState)
	}
	return u
}

// isInside reports whether a buffer can be made again, and no other block uses it.
func (u *usage) isInside(use *bufferUsage, blocks []int) bool {
	if slices.ContainsFunc(use.writers, func(i int) bool { return i >= u.forward || !u.repeatable[i] }) {
		return false
	}
	block := blocks[use.writers[0]]
	isOutside := func(i int) bool { return blocks[i] != block }
	return block != 0 && !slices.ContainsFunc(use.writers, isOutside) && !slices.ContainsFunc(use.forwardReaders, isOutside)
}

// repeat returns the program that recomputes the blocks, which are given by forward instruction.
func (u *usage) repeat(blocks []int) program.Program {
	r := repeater{usage: u, dropped: map[*program.Buffer]bool{}, again: map[*program.Buffer]*program.Buffer{}, repeated: make([]bool, u.forward)}
	for buffer, use := range u.buffers {
		r.dropped[buffer] = u.isInside(use, blocks)
	}
	result := slices.Clone(u.program[:u.forward])
	for _, in := range u.program[u.forward:] {
		var needed []int
		for _, operand := range in.In {
			needed = r.restore(operand.Buffer, needed)
		}
		slices.Sort(needed)
		for _, i := range needed {
			result = append(result, r.repetition(u.program[i]))
		}
		result = append(result, r.renamed(in))
	}
	return result
}

type repeater struct {
	*usage
	dropped  map[*program.Buffer]bool
	again    map[*program.Buffer]*program.Buffer // the second life of each dropped buffer
	repeated []bool
}

// restore adds to needed the forward instructions that it takes to have a buffer again.
func (r *repeater) restore(buffer *program.Buffer, needed []int) []int {
	if !r.dropped[buffer] || r.again[buffer] != nil {
		return needed
	}
	r.again[buffer] = twin(buffer)
	for _, i := range r.buffers[buffer].writers {
		if r.repeated[i] {
			continue
		}
		r.repeated[i], needed = true, append(needed, i)
		for operand := range r.program[i].Operands() {
			needed = r.restore(operand.Buffer, needed)
		}
	}
	return needed
}

func twin(buffer *program.Buffer) *program.Buffer {
	return &program.Buffer{Name: buffer.Name + "′", DType: buffer.DType, Len: buffer.Len}
}

// renamed returns a copy of an instruction that uses the second lives.
func (r *repeater) renamed(old *program.Instr) *program.Instr {
	in := *old
	in.In, in.Out = slices.Clone(in.In), slices.Clone(in.Out)
	for operand := range in.Operands() {
		if again := r.again[operand.Buffer]; again != nil {
			operand.Buffer = again
		}
	}
	return &in
}

// repetition sends the outputs that were kept to spare memory. Leaving them out
// could change how the kernel rounds the others.
func (r *repeater) repetition(old *program.Instr) *program.Instr {
	in := r.renamed(old)
	in.Phase = program.Backward
	for i, out := range old.Out {
		if !r.dropped[out.Buffer] {
			in.Out[i].Buffer = twin(out.Buffer)
		}
	}
	return in
}
