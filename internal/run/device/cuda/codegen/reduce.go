package codegen

import (
	"fmt"
	"math/bits"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

const (
	warp = 32
	// enoughBlocks gives each multiprocessor of a large GPU about four blocks.
	// It is a constant so that the model of GPU changes no sum.
	enoughBlocks = 512
	// A thread of a split reduction takes at least minRun values, to be worth
	// starting, and at most maxRun, to keep rounding error low.
	minRun, maxRun = 16, 256
	// lastRun is the most chunks of a row that one thread combines.
	lastRun = 64
)

// division says how the values of one output element, a row, are shared out:
// into chunks, one to a block, and among lanes threads of that block. The
// threads of a row are laneStep apart.
type division struct{ lanes, laneStep, chunk int }

// alongRows is for rows whose values are neighbours in memory. It depends on
// their length alone.
func alongRows(length int) division {
	d := division{lanes: min(powerOfTwo(prim.CeilDiv(length, unroll)), Threads), laneStep: 1, chunk: length}
	if length > 2*minRun*Threads {
		d.chunk = minRun * Threads
	}
	return d
}

// acrossRows is for rows that are themselves neighbours in memory.
func acrossRows(rows, length int) division {
	lanes := min(Threads/min(powerOfTwo(rows), warp), powerOfTwo(prim.CeilDiv(length, unroll)))
	splits := prim.CeilDiv(enoughBlocks, prim.CeilDiv(rows, Threads/lanes))
	run := min(max(prim.CeilDiv(length, splits*lanes), minRun), maxRun)
	return division{lanes: lanes, laneStep: Threads / lanes, chunk: run * lanes}
}

func powerOfTwo(atLeast int) int { return 1 << bits.Len(uint(atLeast-1)) }

// reduce plans a Map that reduces over the space summed. Rows of several
// chunks leave a value for each in working memory, and the block that finishes
// last combines them, in a fixed order. If they are too many for one block,
// another Map does.
func (p *Plan) reduce(m *mapKernel, summed space) {
	largest := 0
	for j, v := range m.views {
		if v.span() > m.views[largest].span() {
			largest = j
		}
	}
	shape := m.views[0].shape
	onlyLast := len(summed) == 1 && shape[len(shape)-1] > 1 && m.reduces(len(shape)-1)
	summed = summed.along(largest)
	keptAxis := func(axis int) bool { return !m.reduces(axis) }
	kept := spaceOf(m.views, keptAxis).along(largest)
	rows, length := kept.count(), summed.count()

	d := alongRows(length)
	if !onlyLast && len(kept) > 0 && kept[0].distance(largest) < summed[0].distance(largest) {
		d = acrossRows(rows, length)
	}
	splits := prim.CeilDiv(length, d.chunk)
	blocks := prim.CeilDiv(rows, Threads/d.lanes) * splits
	if splits <= lastRun*d.lanes {
		p.writeReduction(m, kept, summed, d, splits)
		p.launch(&m.builder, blocks)
		return
	}

	var finish program.Expr
	var partials, totals []view
	for i, j := range m.reduced {
		partial, total := p.divert(&m.views[j], splits)
		partials, totals = append(partials, partial), append(totals, total)
		finish.Terms = append(finish.Terms, program.Term{Fn: prim.Load, A: i})
		finish.Results = append(finish.Results, program.Result{Term: i, Reduce: m.result(j).Reduce})
	}
	p.writeReduction(m, spaceOf(m.views, keptAxis).along(largest), summed, d, splits)
	p.launch(&m.builder, blocks)
	p.evaluate(&finish, partials, totals)
}

// divert points a reduced output at working memory with room for splits
// values in each row. It returns that memory and the real output as the
// operands of a reduction over the last axis.
func (p *Plan) divert(out *view, splits int) (partial, total view) {
	var keptAxes []int
	for axis, stride := range out.strides {
		if stride != 0 && out.shape[axis] > 1 {
			keptAxes = append(keptAxes, axis)
		}
	}
	total = out.permute(keptAxes...)
	total.shape, total.strides = append(total.shape, splits), append(total.strides, 0)
	partial = p.temporary(out.dtype, total.shape...)

	strides := make([]int, len(out.shape))
	for i, axis := range keptAxes {
		strides[axis] = partial.strides[i]
	}
	*out = view{partial.Ref, out.dtype, out.shape, strides, program.Overwrite}
	return partial, total
}

func (p *Plan) writeReduction(m *mapKernel, kept, summed space, d division, splits int) {
	m.declare("reduce")
	m.integer("rows", kept.count())
	m.integer("length", summed.count())
	m.integer("chunk", d.chunk)
	m.divisor("splits", splits)
	m.reach(kept.count() * splits)
	m.param("int", "lane_bits", Param{Bits: uint64(bits.TrailingZeros(uint(d.lanes)))})
	m.param("int", "lane_shift", Param{Bits: uint64(bits.TrailingZeros(uint(d.laneStep)))})
	m.body.WriteString(text("reduce_start.cu"))
	for j, offset := range kept.locate(&m.builder, "row", len(m.views)) {
		m.line("p%d += %s;", j, offset)
	}

	m.startAll("total")
	m.line("for (I first = split * chunk + lane; first < end; first += step * UNROLL) {")
	m.startAll("part")
	m.sweep(summed)
	for _, j := range m.reduced {
		m.combine(j, fmt.Sprint("total", j), fmt.Sprint("part", j))
	}
	m.line("}")

	for _, j := range m.reduced {
		m.line("__shared__ T tree%d[THREADS];", j)
	}
	m.combineLanes()
	p.combineChunks(m, kept.count(), d, splits)
	m.line("if (live && lane == 0) {")
	for _, j := range m.reduced {
		m.store(j, "split", fmt.Sprintf("tree%d[thread]", j))
	}
	m.line("}")
}

// combineLanes leaves the combination of a row's totals in its first thread's place of the tree.
func (m *mapKernel) combineLanes() {
	for _, j := range m.reduced {
		m.line("tree%[1]d[thread] = total%[1]d;", j)
	}
	m.line("for (int half = step / 2; half > 0; half /= 2) {\n__syncthreads();\nif (lane < half) {")
	for _, j := range m.reduced {
		m.combine(j, fmt.Sprintf("tree%d[thread]", j), fmt.Sprintf("tree%d[thread + (half << lane_shift)]", j))
	}
	m.line("}\n}")
}

// combineChunks writes the work of the last block. Kernels that do not need it
// have it too, so that they have the same source and can share a launch.
func (p *Plan) combineChunks(m *mapKernel, rows int, d division, splits int) {
	var arrivals Param
	chunks := make([]Param, len(m.reduced))
	if 1 < splits && splits <= lastRun*d.lanes {
		arrivals.Ref = &Ref{Counters, p.Counters}
		p.Counters += 4 * prim.CeilDiv(rows, Threads/d.lanes)
		for i := range chunks {
			memory := p.temporary(m.dtype, splits, rows)
			chunks[i].Ref = &memory.Ref
		}
	}
	m.param("u32*", "arrivals", arrivals)
	m.line("if (arrivals) {")
	for i, j := range m.reduced {
		m.param("T*", fmt.Sprint("chunks", j), chunks[i])
		m.line("if (live && lane == 0) chunks%[1]d[split * rows + row] = tree%[1]d[thread];", j)
	}
	m.line("if (!arrives_last(arrivals + tile, (u32)splits)) return;")
	m.startAll("total")
	m.line("#pragma unroll 8\nfor (I i = live ? lane : splits; i < splits; i += step) {")
	for _, j := range m.reduced {
		m.combine(j, fmt.Sprint("total", j), fmt.Sprintf("__ldcg(chunks%d + i * rows + row)", j))
	}
	m.line("}")
	m.combineLanes()
	m.line("split = 0;\n}")
}

// startAll declares an empty accumulator for each reduced output.
func (m *mapKernel) startAll(name string) {
	for _, j := range m.reduced {
		identity := "0"
		if m.result(j).Reduce == program.ReduceMax {
			identity = "lowest<T>()"
		}
		m.line("T %s%d = %s;", name, j, identity)
	}
}

func (m *mapKernel) combine(j int, accumulator, value string) {
	fn := prim.Add
	if m.result(j).Reduce == program.ReduceMax {
		fn = prim.Max
	}
	m.line("%s = fn_%s(%s, %s);", accumulator, fn, accumulator, value)
}
