package codegen

import (
	"fmt"
	"iter"
	"math/bits"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// scoreBytes bounds the scores that exist at one time, unless one query's need more.
const scoreBytes = 64 << 20

// attention plans Attention and its gradient. The products go to cuBLAS, and so
// to the tensor cores, a tile of queries at a time. A tile holds whole rows of
// scores, so one kernel does all that lies between the products, and memory
// grows with the length and not with its square. The gradient makes the scores
// again.
type attention struct {
	*Plan
	instr *program.Instr
	// q, k and v are stacks of matrices, one for each head of each sample.
	q, k, v view
	masks   []view
	offset  view
	heads   int
}

func (p *Plan) newAttention(instr *program.Instr, in []view) *attention {
	masks := instr.Attention.Masks
	a := &attention{Plan: p, instr: instr, masks: in[3:][:masks], heads: in[0].shape[1]}
	if instr.Attention.Causal {
		a.offset = in[3+masks]
	}
	a.q, a.k, a.v = a.gatherHeads(in[0]), a.gatherHeads(in[1]), a.gatherHeads(in[2])
	return a
}

// stack views [B, G, rows, columns] as [B·H, rows, columns], which cuBLAS takes
// in one call. If strides cannot say that, the stack is working memory, and own
// and copied are the two sides of the copy that it needs.
func (a *attention) stack(v view) (stack view, own, copied *view) {
	samples, groups, rows, columns := v.shape[0], v.shape[1], v.shape[2], v.shape[3]
	v.shape = []int{samples, groups, a.heads / groups, rows, columns}
	v.strides = []int{v.strides[0], v.strides[1], 0, v.strides[2], v.strides[3]}
	batch := spaceOf([]view{v}, func(axis int) bool { return axis < 3 })
	if len(batch) == 2 && batch[0].continuesInto(batch[1]) {
		batch = batch[:1]
	}
	if _, readable := matrixOf(v); readable && len(batch) < 2 {
		stack = v
		stack.shape, stack.strides = []int{samples * a.heads, rows, columns}, []int{0, v.strides[3], v.strides[4]}
		if len(batch) == 1 {
			stack.strides[0] = batch[0].strides[0]
		}
		return stack, nil, nil
	}
	memory := a.temporary(v.dtype, v.shape...)
	return memory.reshape(samples*a.heads, rows, columns), &v, &memory
}

func (a *attention) gatherHeads(v view) view {
	stack, own, copied := a.stack(v)
	if own != nil {
		a.copy(*own, *copied)
	}
	return stack
}

// results returns stacks for outputs, and a function that plans the copies to them.
func (a *attention) results(out []view) (stacks []view, deliver func()) {
	var copies [][2]view
	for _, v := range out {
		stack, own, copied := a.stack(v)
		stacks = append(stacks, stack)
		if own != nil {
			copies = append(copies, [2]view{*copied, *own})
		}
	}
	return stacks, func() {
		defer a.together(len(a.Calls))
		for _, c := range copies {
			a.copy(c[0], c[1])
		}
	}
}

// tile is some whole matrices of the stacks, or else some rows of one.
type tile struct{ matrix, matrices, row, rows int }

// keys returns the tile's part of a stack that has a row for each key.
func (t tile) keys(v view) view {
	v = v.skip(t.matrix * v.strides[0])
	v.shape = []int{t.matrices, v.shape[1], v.shape[2]}
	return v
}

// queries returns its part of one that has a row for each query.
func (t tile) queries(v view) view {
	v = t.keys(v).skip(t.row * v.strides[1])
	v.shape[1] = t.rows
	return v
}

// tiles returns the tiles, and the number of scores in the largest.
func (a *attention) tiles() (iter.Seq[tile], int) {
	stacked, queries, keys := a.q.shape[0], a.q.shape[1], a.k.shape[1]
	fitting := max(1, scoreBytes/(keys*a.q.dtype.Size()))
	rows, matrices := prim.EvenPart(queries, fitting, 1), prim.EvenPart(stacked, max(1, fitting/queries), 1)
	return func(yield func(tile) bool) {
		for matrix := 0; matrix < stacked; matrix += matrices {
			for row := 0; row < queries; row += rows {
				if !yield(tile{matrix, min(matrices, stacked-matrix), row, min(rows, queries-row)}) {
					return
				}
			}
		}
	}, matrices * rows * keys
}

func transposed(v view) view { return v.permute(0, 2, 1) }

func (p *Plan) attend(instr *program.Instr, in, out []view) {
	first := len(p.Calls)
	a := p.newAttention(instr, in)
	p.together(first)
	results, deliver := a.results(out)
	tiles, largest := a.tiles()
	memory := p.temporary(a.q.dtype, largest)
	for t := range tiles {
		scores := memory.reshape(t.matrices, t.rows, a.k.shape[1])
		p.multiply(t.queries(a.q), transposed(t.keys(a.k)), scores)
		a.weigh(t, scores, nil)
		p.multiply(scores, t.keys(a.v), t.queries(results[0]))
	}
	deliver()
}

func (p *Plan) attendGrad(instr *program.Instr, in, out []view) {
	first := len(p.Calls)
	a := p.newAttention(instr, in)
	grad := a.gatherHeads(in[len(in)-1])
	p.together(first)
	results, deliver := a.results(out)
	tiles, largest := a.tiles()
	memory, slopeMemory := p.temporary(a.q.dtype, largest), p.temporary(a.q.dtype, largest)
	for t := range tiles {
		scores := memory.reshape(t.matrices, t.rows, a.k.shape[1])
		slopes := slopeMemory.reshape(scores.shape...)
		dk, dv := t.keys(results[1]), t.keys(results[2])
		if t.row > 0 {
			dk.mode, dv.mode = program.Add, program.Add
		}
		p.multiply(t.queries(a.q), transposed(t.keys(a.k)), scores)
		p.multiply(t.queries(grad), transposed(t.keys(a.v)), slopes)
		a.weigh(t, scores, &slopes)
		p.multiply(slopes, t.keys(a.k), t.queries(results[0]))
		p.multiply(transposed(slopes), t.queries(a.q), dk)
		p.multiply(transposed(scores), t.queries(grad), dv)
	}
	deliver()
}

// weigh turns a tile's products q×kᵀ into weights, in place. If there are
// slopes, it turns them from the weights' gradient into that of the products.
func (a *attention) weigh(t tile, scores view, slopes *view) {
	settings, keys := a.instr.Attention, scores.shape[2]
	lanes := min(powerOfTwo(prim.CeilDiv(keys, unroll)), Threads)
	b := &builder{name: "attention_weights", dtype: scores.dtype}
	b.pointer("scores", scores)
	b.optionalPointer("slopes", slopes)
	if settings.Causal {
		b.optionalPointer("offset", &a.offset)
	} else {
		b.optionalPointer("offset", nil)
	}
	b.integer("keys", keys)
	b.integer("rows", t.matrices*t.rows)
	b.integer("first_row", t.matrix*a.q.shape[1]+t.row)
	b.reach(a.q.shape[0] * a.q.shape[1])
	b.divisor("queries", a.q.shape[1])
	b.divisor("heads", a.heads)
	b.param("int", "lane_bits", Param{Bits: uint64(bits.TrailingZeros(uint(lanes)))})
	b.param("T", "scale", Param{Bits: FloatBits(b.dtype, settings.Scale)})
	b.param("T", "kept", Param{Bits: FloatBits(b.dtype, 1-settings.Dropout)})
	b.randomKey(a.instr.Stream)
	gate, added := "1", ""
	for i, mask := range a.masks {
		name := fmt.Sprint("mask", i)
		b.pointer(name, mask)
		for axis, of := range []string{"sample", "head", "query"} {
			b.integer(name+"_"+of, mask.strides[axis])
		}
		element := fmt.Sprintf("%[1]s[sample * %[1]s_sample + head * %[1]s_head + query * %[1]s_query + s]", name)
		if i == 0 && settings.Gated {
			gate = element
		} else {
			added += " + " + element
		}
	}
	b.line("#define GATE %s\n#define MASKED(x) ((x) * GATE%s)", gate, added)
	b.body.WriteString(text(b.name + ".cu"))
	a.launch(b, prim.CeilDiv(t.matrices*t.rows, Threads/lanes))
}
