package codegen

import "github.com/lockstep/lockstep/internal/prim"

// scatterThreads is about how many threads a large GPU runs at once.
const scatterThreads = 1 << 17

// indexKernel starts a kernel between a table [A, rows, B] and the picked
// rows of it, [A, picks, B].
func indexKernel(name string, table, indices, picked view) *builder {
	b := &builder{name: name, dtype: table.dtype}
	b.pointer("table", table)
	b.pointer("indices", indices)
	b.pointer("picked", picked)
	b.integer("rows", table.shape[1])
	b.divisor("picks", picked.shape[1])
	b.divisor("width", table.shape[2])
	return b
}

func (p *Plan) gather(table, indices, out view) {
	p.launchEach(indexKernel("gather", table, indices, out), out.count())
}

// scatterAdd deals the table's rows out among groups of threads. Each group
// reads all the indices and adds to its own rows, so additions keep their
// order with no atomics and no sort.
func (p *Plan) scatterAdd(values, indices, out view) {
	columns := out.shape[0] * out.shape[2]
	groups := min(powerOfTwo(out.shape[1]), powerOfTwo(prim.CeilDiv(scatterThreads, columns)))
	b := indexKernel("scatter_add", out, indices, values)
	b.divisor("groups", groups)
	b.adds("adds", out.mode)
	p.launchEach(b, columns*groups)
}

func (p *Plan) nonZero(in, out view) {
	length := in.count()
	run := prim.CeilDiv(length, enoughBlocks*Threads)
	blocks := prim.CeilDiv(length, run*Threads)
	totals := p.temporary(prim.Int64, blocks)
	for _, list := range []*Ref{nil, &out.Ref} {
		b := &builder{name: "non_zero", dtype: in.dtype}
		b.pointer("in", in)
		b.pointer("totals", totals)
		b.param("i64*", "list", Param{Ref: list})
		b.integer("length", length)
		b.integer("run", run)
		b.body.WriteString(text("non_zero.cu"))
		p.launch(b, blocks)
	}
}
