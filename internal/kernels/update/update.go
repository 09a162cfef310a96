// Package update applies any prim.Rule on the CPU. PyTorch's rules are a single
// loop of package vec; what Gorgonia's solvers add to them is composed here,
// over tiles that stay in the cache, from operations that round correctly.
package update

import (
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
)

const tile = 1024

// ScratchBytes is the memory that Apply needs: two tiles and a scalar.
const ScratchBytes = (2*tile + 1) * 8

// Vectors are the operands of an update. Moments that the rule does not keep may be nil.
type Vectors[T vec.Float] struct{ Weights, Gradient, First, Second []T }

// Part returns n elements of each vector, those of the gradient from its own offset.
func (v Vectors[T]) Part(from, gradientFrom, n int) Vectors[T] {
	part := Vectors[T]{Weights: v.Weights[from : from+n], Gradient: v.Gradient[gradientFrom : gradientFrom+n]}
	if v.First != nil {
		part.First = v.First[from : from+n]
	}
	if v.Second != nil {
		part.Second = v.Second[from : from+n]
	}
	return part
}

// Apply updates the weights and moments with the gradient times scale, and
// leaves the gradient as it is.
func Apply[T vec.Float](k vec.Kernels[T], rule *prim.Rule, scale T, v Vectors[T], scratch []T) {
	if rule.Method <= prim.Adam && rule.L1 == 0 && rule.L2 == 0 && rule.Batch <= 1 && rule.Clip == 0 {
		k.Update(rule, scale, v.Weights, v.Gradient, v.First, v.Second, false)
		return
	}
	for from := 0; from < len(v.Weights); from += tile {
		n := min(tile, len(v.Weights)-from)
		t := tiled[T]{k, rule, v.Part(from, from, n), scratch[:n], scratch[tile:][:n], scratch[2*tile:][:1]}
		t.with(prim.Mul, t.g, t.Gradient, float64(scale))
		switch rule.Method {
		case prim.RMSProp:
			t.rmsProp()
		case prim.Velocity:
			t.regularise()
			t.velocity()
		default:
			t.regularise()
			k.Update(rule, 1, t.Weights, t.g, t.First, t.Second, false)
		}
	}
}

// tiled is one tile's update. Its operations come in the order of Gorgonia's own.
type tiled[T vec.Float] struct {
	k    vec.Kernels[T]
	rule *prim.Rule
	Vectors[T]
	g, spare, scalar []T
}

func (t *tiled[T]) with(fn prim.Fn, dst, a []T, b float64) {
	t.scalar[0] = T(b)
	t.k.Binary(fn, dst, a, t.scalar)
}

// addScaled adds a·factor to dst.
func (t *tiled[T]) addScaled(dst, a []T, factor float64) {
	t.with(prim.Mul, t.spare, a, factor)
	t.k.Binary(prim.Add, dst, dst, t.spare)
}

func (t *tiled[T]) regularise() {
	if t.rule.L1 != 0 {
		t.k.Unary(prim.Sign, t.spare, t.Weights)
		t.addScaled(t.g, t.spare, t.rule.L1)
	}
	if t.rule.L2 != 0 {
		t.addScaled(t.g, t.Weights, t.rule.L2)
	}
	if t.rule.Batch > 1 {
		t.with(prim.Mul, t.g, t.g, 1/t.rule.Batch)
	}
	t.clip()
}

func (t *tiled[T]) clip() {
	if t.rule.Clip != 0 {
		t.with(prim.Min, t.g, t.g, t.rule.Clip)
		t.with(prim.Max, t.g, t.g, -t.rule.Clip)
	}
}

func (t *tiled[T]) velocity() {
	t.with(prim.Mul, t.First, t.First, t.rule.Momentum)
	t.addScaled(t.First, t.g, -t.rule.LearningRate)
	t.k.Binary(prim.Add, t.Weights, t.Weights, t.First)
}

func (t *tiled[T]) rmsProp() {
	t.with(prim.Mul, t.First, t.First, t.rule.Beta2)
	t.k.Binary(prim.Mul, t.spare, t.g, t.g)
	t.addScaled(t.First, t.spare, 1-t.rule.Beta2)
	t.clip()
	t.with(prim.Add, t.spare, t.First, t.rule.Epsilon)
	t.k.Unary(prim.Sqrt, t.spare, t.spare)
	t.with(prim.Mul, t.g, t.g, -t.rule.LearningRate)
	t.k.Binary(prim.Div, t.g, t.g, t.spare)
	if t.rule.L2 != 0 {
		t.addScaled(t.g, t.Weights, -t.rule.L2)
	}
	t.k.Binary(prim.Add, t.Weights, t.Weights, t.g)
}
