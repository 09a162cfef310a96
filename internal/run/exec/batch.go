package exec

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/program"
)

// batch divides a program into batches of instructions that may run at the same time.
//
// A step has a check, an update and more for every parameter, and each takes
// less time than its launch. So these are put off for as long as nothing
// depends on them, and sorted into levels, where an instruction goes one level
// above the highest that it depends on. For a bucket of two parameters:
//
//	grad b, check b, grad a, check a, start, wait, update b, update a
//	grad b, grad a, {check b, check a}, start, wait, {update b, update a}
//
// Nothing passes a start or a wait, so collectives overlap what they did before.
func batch(p program.Program) []program.Program {
	b := batcher{uses: map[*program.Buffer][]use{}, expiry: math.MaxInt, lives: arena.Lives(p)}
	for i, in := range p {
		level := b.levelOf(in)
		if isPerParameter(in) {
			b.putOff(in, level)
			continue
		}
		if level > 0 || i > b.expiry || in.Collective != nil || in.Op == program.Host {
			b.flush()
		}
		b.batches = append(b.batches, program.Program{in})
	}
	b.flush()
	return b.batches
}

func isPerParameter(in *program.Instr) bool {
	return in.Phase != program.Forward && in.Phase != program.Backward && (in.Op == program.Map || in.Op == program.Update)
}

type batcher struct {
	batches []program.Program
	// levels holds the batches that are put off, and uses the memory that they touch.
	levels [][]program.Program
	uses   map[*program.Buffer][]use
	// expiry is the last instruction that they can be put off past without
	// keeping a temporary alive for longer.
	expiry int
	lives  map[*program.Buffer]arena.Life
}

// use is a range of a buffer's elements that an instruction reads or writes.
type use struct {
	lo, hi, level int
	writes        bool
}

func useOf(operand *program.Operand, writes bool, level int) use {
	if len(operand.Shifts) > 0 {
		return use{0, operand.Buffer.Len, level, writes}
	}
	return use{operand.Offset, operand.Offset + operand.Span(), level, writes}
}

// levelOf returns 0 for an instruction that depends on nothing that is put off.
func (b *batcher) levelOf(in *program.Instr) (level int) {
	for operand, isOutput := range in.Operands() {
		own := useOf(operand, isOutput, 0)
		for _, other := range b.uses[operand.Buffer] {
			if (own.writes || other.writes) && own.lo < other.hi && other.lo < own.hi {
				level = max(level, other.level+1)
			}
		}
	}
	return level
}

func (b *batcher) putOff(in *program.Instr, level int) {
	for operand, isOutput := range in.Operands() {
		b.uses[operand.Buffer] = append(b.uses[operand.Buffer], useOf(operand, isOutput, level))
		if life, isTemp := b.lives[operand.Buffer]; isTemp {
			b.expiry = min(b.expiry, life.Last)
		}
	}
	if level == len(b.levels) {
		b.levels = append(b.levels, nil)
	}
	peers := b.levels[level]
	at := slices.IndexFunc(peers, func(batch program.Program) bool { return batch[0].Phase == in.Phase })
	if at < 0 {
		b.levels[level] = append(peers, program.Program{in})
		return
	}
	peers[at] = append(peers[at], in)
}

func (b *batcher) flush() {
	b.batches = append(b.batches, slices.Concat(b.levels...)...)
	b.levels, b.expiry = nil, math.MaxInt
	clear(b.uses)
}

// simultaneous makes each batch one instruction, for the arena to keep its members' temporaries apart.
func simultaneous(batches []program.Program) program.Program {
	p := make(program.Program, len(batches))
	for i, instrs := range batches {
		p[i] = instrs[0]
		if len(instrs) == 1 {
			continue
		}
		p[i] = &program.Instr{Op: program.Host} // not a Map, which may write over its inputs
		for _, in := range instrs {
			p[i].In, p[i].Out = append(p[i].In, in.In...), append(p[i].Out, in.Out...)
		}
	}
	return p
}

// places returns an index in p for each batch, and they never fall.
func places(p program.Program, batches []program.Program) []int {
	unused := make(map[*program.Instr][]int, len(p)) // a program may repeat an instruction
	for i, in := range p {
		unused[in] = append(unused[in], i)
	}
	indices, latest := make([]int, len(batches)), 0
	for i, instrs := range batches {
		latest = max(latest, unused[instrs[0]][0])
		indices[i] = latest
		for _, in := range instrs {
			unused[in] = unused[in][1:]
		}
	}
	return indices
}
