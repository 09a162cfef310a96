package pointwise

import (
	"math"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

const (
	// tileBytes lets a step's operands share the first-level cache, and makes
	// the cost of calling it small.
	tileBytes = 8 << 10
	// streamBytes is the tile of an expression that keeps no tile of its own.
	streamBytes = 16 << 10
	// uncachedTileBytes is the tile of cheap steps on operands of more than
	// cachedBytes. They wait for memory, which is idle unless they change often.
	uncachedTileBytes, cachedBytes = 2 << 10, 1 << 20
)

// compiler turns one Map into the steps that are run on each tile.
type compiler struct {
	kernel  *mapKernel
	expr    *program.Expr
	outputs []program.Operand
	inputs  int
	dtype   prim.DType
	space   space
	reduces bool

	nodes        []node
	writableFrom [program.MaxOperands]int // the term from which on each output may be written
	steps        []step
	free         [byBoth + 1][]int32 // registers, by what they were made for
}

// compilers keeps working memory, which is larger than most kernels, for reuse.
var compilers = sync.Pool{New: func() any { return new(compiler) }}

func newMap(instr *program.Instr, at site, level isa.Level) (device.Kernel, error) {
	if err := checkMap(instr); err != nil {
		return nil, err
	}
	c := compilers.Get().(*compiler)
	defer compilers.Put(c)
	dtype := instr.Out[0].DType()
	k := &mapKernel{site: at, set: vec.SetFor(dtype, level)}
	if instr.Reproducible {
		k.set = vec.Reproducible(dtype, level)
	}
	expr := composed(instr.Expr, dtype)
	*c = compiler{
		kernel: k, expr: expr, outputs: instr.Out, inputs: len(instr.In), dtype: dtype,
		nodes: append(c.nodes[:0], make([]node, len(expr.Terms))...), steps: c.steps[:0],
	}
	c.space.collapse(instr)
	c.reduces = c.space.reduces()
	c.findNodes()
	c.contract(c.reduces)
	tile := c.chooseTileBytes()
	k.grid = c.space.cut(tile)
	c.trace()
	c.pair()
	c.findLastReads()
	k.blocks = prim.CeilDiv(k.tilesPerCell, tilesPerBlock)
	k.divide(k.cells*k.blocks, instr.Out[0].Count()*c.workPerPoint())
	c.emit()
	if tile == uncachedTileBytes {
		c.fetchAhead()
	}
	c.keepSteps()
	k.pool.Reserve(k.scratchBytes)
	k.pool.Shared(k.partialBytes())
	c.kernel, c.expr, c.outputs = nil, nil, nil
	return k, nil
}

// chooseTileBytes depends, if the columns are reduced, on the expression alone.
func (c *compiler) chooseTileBytes() int {
	passes, slow := 0, false
	for i := range c.nodes {
		if n := &c.nodes[i]; n.uses > 0 && n.arity > 0 {
			passes, slow = passes+1, slow || n.isSlow()
		}
	}
	if passes > 1 && !slow && c.outputs[0].Count()*c.space.size > cachedBytes && c.space.suitsTilesOf(uncachedTileBytes) {
		return uncachedTileBytes
	}
	if c.space.isNarrow() && passes > 1 {
		return tileBytes / 2
	}
	if passes <= 1 && len(c.outputs) == 1 && (!c.reduces || c.space.cols().reduced) {
		return streamBytes
	}
	return tileBytes
}

// keepSteps gives the kernel its steps, and what it needs for a run along the innermost loop.
func (c *compiler) keepSteps() {
	k := c.kernel
	k.steps = slices.Clone(c.steps)
	if len(k.loops) == 0 {
		return
	}
	k.innerSteps = slices.DeleteFunc(slices.Clone(c.steps), func(s step) bool { return int(s.depth) < c.innermost() })
	strides := k.strides[c.innermost()*k.operands:]
	for operand, stride := range strides {
		if stride != 0 {
			k.moving = append(k.moving, mover{operand, stride})
		}
	}
	for i, operand := range k.prefetched {
		k.moving = append(k.moving, mover{aheadBase + i, strides[operand]})
	}
}

// workPerPoint estimates the time that a point takes, in simple operations.
func (c *compiler) workPerPoint() int {
	work := len(c.outputs)
	for i := range c.nodes {
		switch n := &c.nodes[i]; {
		case n.uses == 0 || n.varies&byCol == 0:
		case n.isSlow():
			work += 8
		default:
			work++
		}
	}
	return work
}

// emit makes the steps, and counts each node's uses down to zero. An output is
// written as soon as its term is known, unless that could destroy an input that
// is still needed.
func (c *compiler) emit() {
	for i := range c.nodes {
		n := &c.nodes[i]
		if n.uses == 0 {
			continue
		}
		written := -1
		switch term := c.expr.Terms[i]; {
		case term.Fn == prim.Const:
			n.value = c.constant(term.Value)
		case term.Fn == prim.Load:
			c.load(i, term.A)
		case !n.dot:
			written = c.compute(i)
		}
		for out, result := range c.expr.Results {
			if result.Term == i && c.isReduced(out) {
				c.reduce(n, out)
			}
		}
		for out, result := range c.expr.Results {
			if result.Term == i && !c.isReduced(out) && out != written && c.writableFrom[out] <= i {
				c.store(n, out)
			}
		}
	}
	for out, result := range c.expr.Results {
		if !c.isReduced(out) && c.writableFrom[out] > result.Term {
			c.store(&c.nodes[result.Term], out)
		}
	}
}

func (c *compiler) isReduced(out int) bool {
	return c.reduces && c.expr.Results[out].Reduce != program.NoReduce
}

// load leaves an input where it is, if kernels can read it there and no output
// can overwrite it too early.
func (c *compiler) load(term, input int) {
	n := &c.nodes[term]
	n.value = c.operand(input)
	stores, late, adds := 0, false, false
	for out, result := range c.expr.Results {
		if result.Term == term && !c.isReduced(out) {
			stores++
			late = late || c.writableFrom[out] > term
			adds = adds || c.outputs[out].Mode != program.Overwrite
		}
	}
	dense := n.colStep == c.space.size ||
		n.colStep == 0 && (n.rowStep == 0 || n.rowStep == c.space.size || c.kernel.rows.tile == 1)
	onlyCopied := n.uses == 1 && stores == 1 && !adds
	if late || stores > 1 || n.varies != n.value.varies() || !dense && !onlyCopied {
		source := n.value
		n.value = c.register(n.varies, n.depth)
		c.move(n.value, source, n.varies, n.depth, program.Overwrite)
	}
}

// compute emits a term. It returns the output that was written directly, or -1.
func (c *compiler) compute(term int) int {
	n := &c.nodes[term]
	var args [3]value
	for i, arg := range n.args[:n.arity] {
		args[i] = c.nodes[arg].value
		c.release(&c.nodes[arg])
	}
	written := -1
	for out, result := range c.expr.Results {
		target := c.operand(c.inputs + out)
		if result.Term == term && !c.isReduced(out) && c.writableFrom[out] <= term && c.outputs[out].Mode == program.Overwrite &&
			n.varies == target.varies() && n.depth == c.innermost() && target.colStep <= c.space.size {
			n.value, written = target, out
			n.uses--
			break
		}
	}
	if written < 0 {
		n.value = c.register(n.varies, n.depth)
	}
	c.apply(n.op, n.value, args[:n.arity], n.varies, n.depth)
	return written
}

func (c *compiler) store(n *node, out int) {
	c.move(c.operand(c.inputs+out), n.value, byBoth, c.innermost(), c.outputs[out].Mode)
	c.release(n)
}

// reduce adds a tile's share to an accumulator: one element for each row if the
// columns are reduced, and otherwise a whole tile.
func (c *compiler) reduce(n *node, out int) {
	k := c.kernel
	args := append(make([]value, 0, 3), n.value)
	rowOp, combine, identity := vec.RowSum, vec.Op(prim.Add), 0.0
	if c.expr.Results[out].Reduce == program.ReduceMax {
		rowOp, combine, identity = vec.RowMax, vec.Op(prim.Max), math.Inf(-1)
	}
	tileOp := combine
	if n.dot {
		rowOp, tileOp = vec.RowDot, vec.MulAdd
		args = append(args[:0], c.nodes[n.args[0]].value, c.nodes[n.args[1]].value)
	}
	r := reduction{
		combine: k.set.Kernel(combine, 0), identity: c.constant(identity).place,
		output: c.operand(c.inputs + out), mode: c.outputs[out].Mode,
	}
	switch {
	case !k.cols.reduced:
		total := c.freshRegister(byBoth)
		c.apply(tileOp, total, append(args, total), byBoth, c.innermost())
		r.total = total.place
		k.reductions = append(k.reductions, r)
	case k.tilesPerCell == 1 && !k.rows.reduced && r.mode == program.Overwrite:
		c.reduceRows(rowOp, r.output.place, args, r.identity)
	default:
		r.total = c.freshRegister(byRow).place
		c.reduceRows(rowOp, r.total, args, r.total)
		k.reductions = append(k.reductions, r)
	}
	if n.dot {
		c.release(&c.nodes[n.args[0]])
		c.release(&c.nodes[n.args[1]])
	}
	c.release(n)
}

func (c *compiler) reduceRows(op vec.Op, dst place, args []value, initial place) {
	if args[0].colStep == 0 && args[len(args)-1].colStep == 0 {
		spread := c.freshRegister(byBoth)
		c.move(spread, args[0], byBoth, c.innermost(), program.Overwrite)
		args[0] = spread
	}
	s := step{shape: byBoth, depth: int8(c.innermost()), places: [4]place{dst, nowhere, nowhere, initial}}
	var form vec.Form
	for i, arg := range args {
		s.places[1+i] = arg.place
		if arg.colStep == 0 {
			form |= vec.ScalarA << i
		}
	}
	s.kernel = c.kernel.set.Kernel(op, form)
	c.steps = append(c.steps, s)
}

// apply emits dst = op(args) along the axes on which the result varies.
func (c *compiler) apply(op vec.Op, dst value, args []value, varies variation, depth int) {
	s := step{shape: varies, depth: int8(depth), places: [4]place{dst.place, nowhere, nowhere, nowhere}}
	rowBytes := c.space.cols().size * c.space.size
	gapless := varies == byBoth && c.kernel.cols.tile == c.space.cols().size && dst.rowStep == rowBytes
	var form vec.Form
	for i, arg := range args {
		s.places[1+i] = arg.place
		if varies&byCol != 0 && arg.colStep == 0 || varies == byRow && arg.rowStep == 0 {
			form |= vec.ScalarA << i
			gapless = gapless && arg.rowStep == 0
		} else {
			gapless = gapless && arg.rowStep == rowBytes
		}
	}
	if gapless {
		s.shape = asOneRow
	}
	if op.Transcendental() && varies&byCol != 0 && depth == c.innermost() {
		s.places[2], s.places[3] = c.prefetchHint(args[0].place), c.prefetchHint(args[0].place)
	}
	s.kernel = c.kernel.set.Kernel(op, form)
	c.steps = append(c.steps, s)
}

func (c *compiler) move(dst, src value, varies variation, depth int, mode program.Mode) {
	s := step{shape: varies, depth: int8(depth), mode: mode, places: [4]place{dst.place, src.place}}
	s.colSteps = [2]int{dst.colStep, src.colStep}
	if varies == byRow {
		s.colSteps = [2]int{dst.rowStep, src.rowStep}
	}
	c.steps = append(c.steps, s)
}

func (c *compiler) innermost() int { return len(c.kernel.loops) - 1 }
