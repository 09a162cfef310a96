package codegen

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

func (p *Plan) random(distribution prim.Distribution, stream uint64, out view) {
	b := &builder{name: "draw_uniform", dtype: out.dtype}
	if distribution == prim.Normal {
		b.name = "draw_normal"
	}
	b.pointer("out", out)
	b.randomKey(stream)
	p.launchEach(b, out.count())
}

func (p *Plan) iota(out view) {
	b := &builder{name: "iota", dtype: prim.Float64}
	b.pointer("out", out)
	p.launchEach(b, out.count())
}

func (p *Plan) convert(in, out view) {
	b := &builder{name: "convert", dtype: prim.Float32}
	if in.dtype == prim.Int64 {
		b.name, b.dtype = "convert_index", out.dtype
	}
	b.pointer("in", in)
	b.pointer("out", out)
	p.launchEach(b, out.count())
}

// Divide plans the division of a vector of a half type, in place, with one rounding.
func Divide(vector program.Operand, by int) *Plan {
	p, b := new(Plan), &builder{name: "divide", dtype: prim.Float32}
	b.pointer("data", viewOf(0, vector))
	b.integer("by", by)
	p.launchEach(b, vector.Count())
	return p
}

// Checksum plans a checksum of the 32-bit words at its one operand. That is the
// sum of the words that it leaves at the start of working memory.
func Checksum(words int) (p *Plan, parts int) {
	p, parts = new(Plan), min(prim.CeilDiv(words, maxRun*Threads), enoughBlocks)
	b := &builder{name: "checksum", dtype: prim.Float32}
	b.param("const u32*", "data", Param{Ref: &Ref{}})
	b.param("u32*", "sums", Param{Ref: &Ref{Operand: Scratch}})
	b.integer("words", words)
	b.integer("step", parts*Threads)
	b.body.WriteString(text("checksum.cu"))
	p.launch(b, parts)
	p.Scratch = 4 * parts
	return p, parts
}
