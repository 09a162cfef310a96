package ir

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
)

// Iota returns the vector 0, 1, ... n-1.
func (b *Builder) Iota(dtype prim.DType, n int) *Node {
	return b.Add(Node{Op: Iota, DType: dtype, Shape: []int{n}})
}

// Convert turns Int64 into a float type.
func (b *Builder) Convert(x *Node, dtype prim.DType) *Node {
	return b.Add(Node{Op: Convert, DType: dtype, Shape: x.Shape, Args: []*Node{x}})
}

// Detach returns x as a value that passes no gradient on.
func (b *Builder) Detach(x *Node) *Node { return b.Op(Detach, x.Shape, Attrs{}, x) }

// Write puts x into a port at a cut, and returns the whole port afterwards.
func (b *Builder) Write(port *Port, x *Node, cut Cut) *Node {
	return b.Op(Write, port.Shape, Attrs{Port: port, Cuts: []Cut{cut}}, x)
}

// Where is x where keep is 1, and 0 where keep is 0, even if x is not finite there.
func (b *Builder) Where(keep, x *Node) *Node {
	return b.Apply(prim.ReLUGrad, b.With(prim.Sub, keep, 0.5), x)
}

// Clamp limits x to a range.
func (b *Builder) Clamp(x *Node, low, high float64) *Node {
	return b.Op(Clamp, x.Shape, Attrs{}, x, b.Fill(x, low), b.Fill(x, high))
}

// GELU is the exact form; prim.GELU is the approximation.
func (b *Builder) GELU(x *Node) *Node { return b.Mul(x, b.Apply(prim.NormalCDF, x)) }

// SiLU is x·sigmoid(x).
func (b *Builder) SiLU(x *Node) *Node { return b.Mul(x, b.Apply(prim.Sigmoid, x)) }

// Dropout zeroes elements at a rate, and scales the rest to keep the mean.
func (b *Builder) Dropout(x *Node, rate float64, stream int) *Node {
	switch rate {
	case 0:
		return x
	case 1:
		return b.With(prim.Mul, x, 0)
	}
	draws := b.Add(Node{Op: Random, DType: x.DType, Shape: x.Shape, Attrs: Attrs{Distribution: prim.Uniform, Index: stream}})
	return b.Mul(x, b.With(prim.Mul, b.With(prim.Less, draws, 1-rate), 1/(1-rate)))
}

// RMSNorm divides x by its root mean square over axes.
func (b *Builder) RMSNorm(x *Node, epsilon float64, axes ...int) *Node {
	return b.Norm(x, b.Const(x.DType, epsilon), false, axes...)
}

// LayerNorm gives x a mean of 0 and a variance of 1 over axes.
func (b *Builder) LayerNorm(x *Node, epsilon float64, axes ...int) *Node {
	return b.Norm(x, b.Const(x.DType, epsilon), true, axes...)
}

// Norm is LayerNorm if centre is set, and otherwise RMSNorm. Epsilon gets no gradient.
func (b *Builder) Norm(x, epsilon *Node, centre bool, axes ...int) *Node {
	mean, centred := b.Mean(x, axes...), x
	if centre {
		centred = b.Apply(prim.Sub, x, mean)
	} else {
		mean = b.Fill(mean, 0)
	}
	deviation := b.Apply(prim.Sqrt, b.Apply(prim.Add, b.Mean(b.Mul(centred, centred), axes...), epsilon))
	scale := b.Apply(prim.Div, b.Fill(deviation, 1), deviation)
	return b.Op(Normalize, x.Shape, Attrs{Axes: slices.Sorted(slices.Values(axes))}, x, mean, scale)
}

// Rotary turns each pair of elements i and i + D/2 of x[..., D] by angles[..., i].
func (b *Builder) Rotary(x, angles *Node) *Node {
	last := len(x.Shape) - 1
	half := x.Shape[last] / 2
	first, second := b.Range(x, last, 0, half), b.Range(x, last, half, half)
	cos, sin := b.Apply(prim.Cos, angles), b.Apply(prim.Sin, angles)
	return b.Concat(last,
		b.Apply(prim.Sub, b.Mul(first, cos), b.Mul(second, sin)),
		b.Apply(prim.Add, b.Mul(second, cos), b.Mul(first, sin)))
}

// Embedding looks up rows of a table by Int64 ids of any shape.
func (b *Builder) Embedding(table, ids *Node) *Node {
	rows := b.Op(Gather, Resized(table.Shape, 0, ids.Count()), Attrs{Axes: []int{0}}, table, ids)
	return b.Reshape(rows, slices.Concat(ids.Shape, table.Shape[1:])...)
}

// CrossEntropy takes logits [N, C] and Int64 targets [N]. It returns each row's
// loss, and 1 for each row that counts; both are 0 where the target is ignore.
// Any other target that is not a class has a loss of NaN.
func (b *Builder) CrossEntropy(logits, targets *Node, ignore int, smoothing float64) (losses, counted *Node) {
	rows, classes := logits.Shape[0], logits.Shape[1]
	target := b.Reshape(b.Convert(targets, logits.DType), rows, 1)
	isTarget := b.Apply(prim.Equal, b.Reshape(b.Iota(logits.DType, classes), 1, classes), target)

	// The shift cancels out. With no gradient through it, the backward pass is one Map.
	shifted := b.Apply(prim.Sub, logits, b.Detach(b.Reduce(Max, logits, 1)))
	total := b.Reduce(Sum, b.Apply(prim.Exp, shifted), 1)
	expected := b.Reduce(Sum, b.Where(isTarget, shifted), 1)
	if smoothing != 0 {
		expected = b.Apply(prim.Add, b.With(prim.Mul, expected, 1-smoothing), b.With(prim.Mul, b.Mean(shifted, 1), smoothing))
	}
	isClass := b.Mul(b.Apply(prim.LessEq, b.Fill(target, 0), target), b.With(prim.Less, target, float64(classes)))
	zeroOrNaN := b.Apply(prim.Div, b.Fill(isClass, 0), isClass)
	losses = b.Apply(prim.Add, b.Apply(prim.Sub, b.Apply(prim.Log, total), expected), zeroOrNaN)
	counted = b.With(prim.NotEqual, target, float64(ignore))
	return b.Reshape(b.Where(counted, losses), rows), b.Reshape(counted, rows)
}

// BinaryCrossEntropy returns the loss of each logit against a target from 0 to 1.
// Its two terms are both positive, so that a small loss keeps its digits.
func (b *Builder) BinaryCrossEntropy(logits, targets *Node) *Node {
	ifOne, ifZero := b.Apply(prim.Softplus, b.Apply(prim.Neg, logits)), b.Apply(prim.Softplus, logits)
	return b.Apply(prim.Add, b.Mul(targets, ifOne), b.Mul(b.Apply(prim.Sub, b.Fill(targets, 1), targets), ifZero))
}

// AttentionOptions are the settings of prim.Attention, with their operands.
type AttentionOptions struct {
	Scale float64
	// Causal lets query t see the keys up to t + Offset, a scalar that may be nil.
	Causal bool
	Offset *Node
	// Masks are added to the scores [B, H, T, S], and may have axes of size 1.
	Masks []*Node
	// Gate, if not nil, is like a mask, but multiplies the scores before those are added.
	Gate    *Node
	Dropout float64
	Stream  int
}

// Attention takes q[B, H, T, D], k[B, G, S, D] and v[B, G, S, E], where G divides H.
func (b *Builder) Attention(q, k, v *Node, opts AttentionOptions) *Node {
	if opts.Dropout == 1 {
		opts.Dropout = 0
		return b.With(prim.Mul, b.Attention(q, k, v, opts), 0)
	}
	if opts.Gate != nil && len(opts.Masks) == 0 {
		opts.Masks = []*Node{b.Const(q.DType, 0)}
	}
	if opts.Gate != nil {
		opts.Masks = slices.Insert(slices.Clone(opts.Masks), 0, opts.Gate)
	}
	args := []*Node{q, k, v}
	for _, mask := range opts.Masks {
		args = append(args, b.Broadcast(mask, Resized(q.Shape, 3, k.Shape[2])))
	}
	switch {
	case opts.Causal && opts.Offset == nil:
		args = append(args, b.Const(q.DType, 0))
	case opts.Causal:
		args = append(args, b.Detach(b.Reshape(opts.Offset)))
	}
	settings := &prim.Attention{Scale: opts.Scale, Masks: len(opts.Masks), Gated: opts.Gate != nil, Causal: opts.Causal, Dropout: opts.Dropout}
	return b.Op(Attention, Resized(q.Shape, 3, v.Shape[3]), Attrs{Attention: settings, Index: opts.Stream}, args...)
}

// Hide returns the additive mask that is -Inf where keep is 0, and 0 elsewhere.
func (b *Builder) Hide(keep *Node) *Node { return b.Apply(prim.Log, b.With(prim.NotEqual, keep, 0)) }
