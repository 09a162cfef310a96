package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// A rule replaces one elementwise expression with another. It sees through
// reshapes, and tries the operands of a sum or product in both orders.
type rule struct{ from, to *expr }

// expr is a function of other expressions, a constant, or (as a Load) the variable.
type expr struct {
	fn    prim.Fn
	args  []*expr
	value float64
}

// The words in which rules are written.
var (
	varX = &expr{fn: prim.Load}

	add, sub, mul, div, pow = call(prim.Add), call(prim.Sub), call(prim.Mul), call(prim.Div), call(prim.Pow)
	neg, sqrt, exp, expm1   = call(prim.Neg), call(prim.Sqrt), call(prim.Exp), call(prim.Expm1)
	log, log1p, sigmoid     = call(prim.Log), call(prim.Log1p), call(prim.Sigmoid)
	softplus, relu, lessEq  = call(prim.Softplus), call(prim.ReLU), call(prim.LessEq)
)

func call(fn prim.Fn) func(args ...*expr) *expr {
	return func(args ...*expr) *expr { return &expr{fn: fn, args: args} }
}

func num(value float64) *expr { return &expr{fn: prim.Const, value: value} }

// match takes the node that the variable is bound to so far, which may be nil, and returns it anew.
func (e *expr) match(n *ir.Node, bound *ir.Node) (*ir.Node, bool) {
	switch {
	case e.fn == prim.Const:
		return bound, n.IsConst(e.value)
	case e.fn != prim.Load:
		return e.matchCall(flat(n), flat(n).Args, bound)
	case bound != nil:
		return bound, flat(bound) == flat(n)
	}
	return n, true
}

// matchCall matches n as if it had the given arguments.
func (e *expr) matchCall(n *ir.Node, args []*ir.Node, bound *ir.Node) (*ir.Node, bool) {
	if !n.Is(e.fn) {
		return bound, false
	}
	inOrder := func(first, last *ir.Node) (*ir.Node, bool) {
		found, ok := e.args[0].match(first, bound)
		if !ok || len(args) == 1 {
			return found, ok
		}
		return e.args[1].match(last, found)
	}
	found, ok := inOrder(args[0], args[len(args)-1])
	if !ok && (e.fn == prim.Add || e.fn == prim.Mul) {
		return inOrder(args[1], args[0])
	}
	return found, ok
}

// ruleSet is rules in order of preference.
type ruleSet []rule

// apply returns what the first rule that fits makes of n with the given
// arguments, or nil. The set is applied to all that it builds, too.
func (rules ruleSet) apply(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
	for _, r := range rules {
		bound, ok := r.from.matchCall(n, args, nil)
		if ok {
			return rules.build(b, r.to, n, bound)
		}
	}
	return nil
}

func (rules ruleSet) build(b *ir.Builder, e *expr, like *ir.Node, bound *ir.Node) *ir.Node {
	switch e.fn {
	case prim.Const:
		return b.Fill(like, e.value)
	case prim.Load:
		return reshaped(b, bound, like.Shape)
	}
	args := make([]*ir.Node, len(e.args))
	for i, arg := range e.args {
		args[i] = rules.build(b, arg, like, bound)
	}
	built := b.Apply(e.fn, args...)
	if simpler := rules.apply(b, built, args); simpler != nil {
		return simpler
	}
	return built
}

// flat looks through reshapes, which keep every element at its row-major index.
func flat(n *ir.Node) *ir.Node { return under(n, ir.Reshape) }

// reshaped gives n a shape with at most one reshape.
func reshaped(b *ir.Builder, n *ir.Node, shape []int) *ir.Node {
	if slices.Equal(n.Shape, shape) {
		return n
	}
	return b.Reshape(flat(n), shape...)
}
