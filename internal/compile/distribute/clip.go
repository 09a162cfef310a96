package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

const normLabel = "gradient norm"

// norms holds the norm of each block of the gradients, in the order that the
// parameters were listed, so that no layout changes the total's bits. Whole
// parameters come first, and then each partner's divided ones.
type norms struct {
	*program.Buffer
	first map[*Param]int
	// whole is the blocks of whole parameters, and divided those of one partner's parts.
	whole, divided int
}

func (l *Layout) newNorms() *norms {
	n, partner := &norms{first: map[*Param]int{}}, l.Scopes[program.Partners]
	for _, p := range l.Params {
		switch blocks := prim.CeilDiv(p.Len(), block); {
		case p.Divided:
			n.first[p], n.divided = n.divided, n.divided+blocks
		case !p.Ignored:
			n.first[p], n.whole = n.whole, n.whole+blocks
		}
	}
	for _, p := range l.Params {
		if p.Divided {
			n.first[p] += n.whole + partner.Rank*n.divided
		}
	}
	n.Buffer = l.state("block norms", prim.RoundUp(n.whole+partner.Size*n.divided, block))
	return n
}

// clip multiplies the scale by PyTorch's clipping factor. A norm that overflows
// makes the scale NaN, as a gradient that is not finite does.
func (d *draft) clip() (nodes []node) {
	if d.ClipNorm == 0 || d.norms.Len == 0 {
		return nil
	}
	for _, b := range d.allBuckets() {
		for s := range segments(b.Params, b.Lo, b.Hi) {
			blocks := prim.CeilDiv(s.Len, block)
			to := program.Contiguous(d.norms.Buffer, d.norms.first[s.Param]+s.Start/block, blocks)
			nodes = append(nodes, tag{measuring, program.Sync, normLabel, b, s.Param}.on(blockNorms(to, d.flat.gradients, s.flat()))...)
		}
	}
	t, partners := tag{role: clipping, phase: program.Sync, label: normLabel}, d.Scopes[program.Partners].Size
	if d.norms.divided > 0 {
		parts := program.Contiguous(d.norms.Buffer, d.norms.whole, partners*d.norms.divided)
		nodes = append(nodes, t.as(sharingNorm).on(program.Exchange(&program.Collective{Kind: program.AllGather, Scope: program.Partners, Name: normLabel}, parts))...)
		times := float64(partners) // that a divided gradient is held at
		in := program.NewMap()
		nodes = append(nodes, t.on(in.Yield(parts, in.Apply(prim.Div, in.Load(parts), in.Const(times)), program.NoReduce))...)
	}
	return slices.Concat(nodes, t.on(d.totalNorm()...), t.on(d.clipFactor()))
}

// blockNorms takes the norms of the blocks of a buffer, from an offset on.
func blockNorms(to program.Operand, from *program.Buffer, offset int) *program.Instr {
	blocks := program.Contiguous(from, offset, to.Count(), block)
	return &program.Instr{Op: program.BlockNorms, In: []program.Operand{blocks}, Out: []program.Operand{to}}
}

// totalNorm takes norms of blocks of norms until one is left.
func (d *draft) totalNorm() (instrs program.Program) {
	level := d.norms.Buffer
	for level.Len > block {
		next := d.state(level.Name+" of blocks", prim.RoundUp(level.Len/block, block))
		instrs = append(instrs, blockNorms(program.Contiguous(next, 0, level.Len/block), level, 0))
		level = next
	}
	return append(instrs, blockNorms(scalar(d.Verdict, VerdictNorm), level, 0))
}

func (d *draft) clipFactor() *program.Instr {
	in, scale := program.NewMap(), scalar(d.Verdict, VerdictScale)
	in.Reproducible = true
	norm := in.Load(scalar(d.Verdict, VerdictNorm))
	factor := in.Apply(prim.Min, in.Const(1), in.Apply(prim.Div, in.Const(d.ClipNorm), in.Apply(prim.Add, norm, in.Const(1e-6))))
	if d.CheckFinite {
		factor = in.Apply(prim.Add, factor, in.Apply(prim.Mul, norm, in.Const(0)))
	}
	return in.Yield(scale, in.Apply(prim.Mul, in.Load(scale), factor), program.NoReduce)
}

// expandBlockNorms writes BlockNorms as two Maps, for a device that lacks it.
func (d *draft) expandBlockNorms() {
	d.rewrite(func(n node) []node {
		if n.Op != program.BlockNorms {
			return []node{n}
		}
		blocks, to := n.In[0], n.Out[0]
		squares, roots := program.NewMap(), program.NewMap()
		x := squares.Load(blocks)
		squares.Yield(program.Contiguous(to.Buffer, to.Offset, to.Count(), 1).Expand(blocks.Shape), squares.Apply(prim.Mul, x, x), program.ReduceSum)
		return n.tag().on(squares, roots.Yield(to, roots.Apply(prim.Sqrt, roots.Load(to)), program.NoReduce))
	})
}
