package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/program"
)

// isSent reports whether a node is part of the all-reduce of a dense bucket that has other ranks to go to.
func (d *draft) isSent(n node) bool {
	return n.role == sending && !n.bucket.Params[0].ByRows() && d.Scopes[n.bucket.Scope].Size > 1
}

// halve sends each bucket in the wire's type.
func (d *draft) halve() {
	convert := func(dst, src program.Operand) *program.Instr {
		return &program.Instr{Op: program.Convert, In: []program.Operand{src}, Out: []program.Operand{dst}}
	}
	d.rewrite(func(n node) []node {
		if !d.isSent(n) {
			return []node{n}
		}
		gradients, packed := n.Out[0], n.bucket.of(d.flat.packed)
		n.Out[0] = packed
		if n.Op == program.Start {
			return append(n.tag().on(convert(packed, gradients)), n)
		}
		return slices.Concat([]node{n}, n.tag().as(receiving).on(convert(gradients, packed)))
	})
}
