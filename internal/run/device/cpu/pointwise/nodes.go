package pointwise

import (
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// variation says along which axes of a tile a value changes. A value is stored
// and computed only along those.
type variation uint8

const (
	uniform variation = 0
	byRow   variation = 1
	byCol   variation = 2
	byBoth            = byRow | byCol
)

// node is a term on its way to becoming a step. One with no uses is dead, or
// has been merged into another.
type node struct {
	op    vec.Op
	arity int // 0 for a Load or a Const
	args  [3]int
	uses  int
	dot   bool // a product that only feeds a sum, and so is never stored

	varies variation
	depth  int // the innermost loop in which the value changes, or -1

	value
}

// findNodes makes a node of each term that a result depends on.
func (c *compiler) findNodes() {
	for _, result := range c.expr.Results {
		c.nodes[result.Term].uses++
	}
	for i := len(c.nodes) - 1; i >= 0; i-- {
		n, term := &c.nodes[i], c.expr.Terms[i]
		if n.uses == 0 {
			continue
		}
		n.op, n.arity, n.args = vec.Op(term.Fn), term.Fn.Arity(), [3]int{term.A, term.B}
		for _, arg := range n.args[:n.arity] {
			c.nodes[arg].uses++
		}
	}
}

// contract merges products into the sums that use them. That changes rounding,
// so it looks at the expression alone and never at shapes.
func (c *compiler) contract(reduces bool) {
	for i := range c.nodes {
		switch n := &c.nodes[i]; {
		case n.is(prim.Add) && c.only(n.args[0], prim.Mul):
			c.merge(n, 0, vec.MulAdd)
		case n.is(prim.Add) && c.only(n.args[1], prim.Mul):
			c.merge(n, 1, vec.MulAdd)
		case n.is(prim.Sub) && c.only(n.args[0], prim.Mul):
			c.merge(n, 0, vec.MulSub)
		case n.is(prim.Sub) && c.only(n.args[1], prim.Mul):
			c.merge(n, 1, vec.NegMulAdd)
		}
	}
	for _, result := range c.expr.Results {
		if reduces && result.Reduce == program.ReduceSum && c.only(result.Term, prim.Mul) {
			c.nodes[result.Term].dot = true
		}
	}
}

// trace works out where each node varies.
func (c *compiler) trace() {
	for i := range c.nodes {
		n, term := &c.nodes[i], c.expr.Terms[i]
		n.depth = -1
		if n.uses > 0 && term.Fn == prim.Load {
			n.varies, n.depth = c.operand(term.A).varies(), c.kernel.depth(term.A)
			if n.varies == byCol && c.space.isNarrow() {
				n.varies = byBoth
			}
		}
		for _, arg := range n.args[:n.arity] {
			n.varies |= c.nodes[arg].varies
			n.depth = max(n.depth, c.nodes[arg].depth)
		}
	}
}

// pair merges a product with a factor that is computed just as often, which
// saves a pass over the tile and changes no bit.
func (c *compiler) pair() {
	for i := range c.nodes {
		n := &c.nodes[i]
		for side := 0; side < 2 && n.is(prim.Mul) && !n.dot; side++ {
			switch factor := n.args[side]; {
			case c.nodes[factor].varies != n.varies || c.nodes[factor].depth != n.depth:
			case c.only(factor, prim.Add):
				c.merge(n, side, vec.AddMul)
			case c.only(factor, prim.Sub):
				c.merge(n, side, vec.SubMul)
			case c.only(factor, prim.Mul):
				c.merge(n, side, vec.MulMul)
			}
		}
	}
}

func (n *node) is(fn prim.Fn) bool { return n.uses > 0 && n.op == vec.Op(fn) }

func (n *node) isSlow() bool {
	return n.op == vec.Op(prim.Pow) || n.op == vec.Op(prim.NormalCDF) || n.op.Transcendental()
}

// only reports whether a term applies fn and has just one use.
func (c *compiler) only(term int, fn prim.Fn) bool {
	return c.nodes[term].uses == 1 && c.nodes[term].is(fn)
}

// merge makes n do the work of the argument on one side too.
func (c *compiler) merge(n *node, side int, op vec.Op) {
	inner := &c.nodes[n.args[side]]
	n.op, n.arity, n.args = op, 3, [3]int{inner.args[0], inner.args[1], n.args[1-side]}
	inner.uses, inner.arity = 0, 0
}

// findLastReads notes, for each output, the last term that reads an input which
// could be the same memory. Addresses are not known until launch, so any input
// with the same strides could be.
func (c *compiler) findLastReads() {
	var lastRead [program.MaxOperands]int
	note := func(term, reader int) {
		if t := c.expr.Terms[term]; t.Fn == prim.Load {
			lastRead[t.A] = reader
		}
	}
	for i := range c.nodes {
		if n := &c.nodes[i]; n.uses > 0 {
			note(i, i)
			for _, arg := range n.args[:n.arity] {
				note(arg, i)
			}
		}
	}
	for out := range c.expr.Results {
		for in := range c.inputs {
			if c.space.sameStrides(in, c.inputs+out) {
				c.writableFrom[out] = max(c.writableFrom[out], lastRead[in])
			}
		}
	}
}
