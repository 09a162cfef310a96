package passes

import (
	"math"
	"math/rand/v2"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/testing/irtest"
)

// speller writes a value in one of the many ways that people do. With no
// generator it always takes the first, which is the usual one.
type speller struct {
	*irtest.Model
	random *rand.Rand
}

func (s speller) choice(n int) int {
	if s.random == nil {
		return 0
	}
	return s.random.IntN(n)
}

func (s speller) oneOf(ways ...func() *ir.Node) *ir.Node { return ways[s.choice(len(ways))]() }

func (s speller) commuted(fn prim.Fn, x, y *ir.Node) *ir.Node {
	if s.choice(2) == 1 {
		x, y = y, x
	}
	return s.Apply(fn, x, y)
}

func (s speller) plus(x, y *ir.Node) *ir.Node  { return s.commuted(prim.Add, x, y) }
func (s speller) times(x, y *ir.Node) *ir.Node { return s.commuted(prim.Mul, x, y) }

func (s speller) minus(x, y *ir.Node) *ir.Node {
	if s.choice(3) == 2 {
		return s.plus(x, s.Apply(prim.Neg, y))
	}
	return s.Apply(prim.Sub, x, y)
}

func (s speller) scaled(x *ir.Node, by float64) *ir.Node {
	if s.choice(3) == 2 {
		return s.With(prim.Div, x, 1/by)
	}
	return s.times(x, s.Fill(x, by))
}

func (s speller) power(x *ir.Node, n int) *ir.Node {
	switch {
	case s.choice(2) == 1:
		return s.With(prim.Pow, x, float64(n))
	case n == 3:
		return s.times(s.Mul(x, x), x)
	}
	return s.Mul(x, x)
}

// mean takes the last axis away, as Gorgonia does, and spread brings it back.
func (s speller) mean(x *ir.Node) *ir.Node {
	last := len(x.Shape) - 1
	sum := func(x *ir.Node) *ir.Node { return s.Reshape(s.Reduce(ir.Sum, x, last), x.Shape[:last]...) }
	if s.choice(4) == 3 {
		return sum(s.scaled(x, 1/float64(x.Shape[last])))
	}
	return s.scaled(sum(x), 1/float64(x.Shape[last]))
}

func (s speller) spread(x, like *ir.Node) *ir.Node {
	return s.Broadcast(s.Reshape(x, ir.Resized(like.Shape, len(like.Shape)-1, 1)...), like.Shape)
}

// scalar is a constant, or an input that holds it.
func (s speller) scalar(value float64) *ir.Node {
	if s.choice(4) == 3 {
		return s.Given(s.DType, func(int) float64 { return value })
	}
	return s.Const(s.DType, value)
}

// norm is a layer norm or an RMS norm, with a gain.
func (s speller) norm(x, gain *ir.Node, centre bool) *ir.Node {
	centred, variance := x, s.mean(s.power(x, 2))
	if centre {
		mean := s.mean(x)
		centred = s.minus(x, s.spread(mean, x))
		variance = s.oneOf(
			func() *ir.Node { return s.mean(s.power(centred, 2)) },
			func() *ir.Node { return s.minus(variance, s.power(mean, 2)) },
			func() *ir.Node { return s.With(prim.Max, s.minus(variance, s.power(mean, 2)), 0) })
	}
	if s.choice(3) == 2 {
		variance = s.spread(variance, x)
	}
	wide := func(v *ir.Node) *ir.Node {
		if v.Count() == x.Count() {
			return v
		}
		return s.spread(v, x)
	}
	padded := s.plus(variance, s.scalar(0.01))
	root, one := s.Apply(prim.Sqrt, padded), s.Fill(padded, 1)
	divided := func(x *ir.Node) *ir.Node {
		return s.oneOf(
			func() *ir.Node { return s.Apply(prim.Div, x, wide(root)) },
			func() *ir.Node { return s.times(x, wide(s.Apply(prim.Div, one, root))) },
			func() *ir.Node { return s.times(x, wide(s.Apply(prim.Sqrt, s.Apply(prim.Div, one, padded)))) },
			func() *ir.Node { return s.times(x, wide(s.With(prim.Pow, padded, -0.5))) })
	}
	if s.choice(3) == 2 {
		return divided(s.times(centred, gain))
	}
	return s.times(divided(centred), gain)
}

func (s speller) gelu(x *ir.Node) *ir.Node {
	root := math.Sqrt(2 / math.Pi)
	if s.DType == prim.Float32 {
		root = []float64{root, 0.797885, 0.7978846}[s.choice(3)]
	}
	inner := s.oneOf(
		func() *ir.Node { return s.scaled(s.plus(x, s.scaled(s.power(x, 3), 0.044715)), root) },
		func() *ir.Node {
			return s.times(s.scaled(x, root), s.plus(s.scaled(s.power(x, 2), 0.044715), s.Fill(x, 1)))
		})
	gate := s.plus(s.Apply(prim.Tanh, inner), s.Fill(x, 1))
	return s.oneOf(
		func() *ir.Node { return s.times(s.scaled(x, 0.5), gate) },
		func() *ir.Node { return s.times(x, s.scaled(gate, 0.5)) },
		func() *ir.Node { return s.scaled(s.times(x, gate), 0.5) },
		func() *ir.Node { return s.times(x, s.Apply(prim.Sigmoid, s.scaled(inner, 2))) })
}

func (s speller) softmax(x *ir.Node) *ir.Node {
	last := len(x.Shape) - 1
	along := func(op ir.Op, x *ir.Node) *ir.Node {
		return s.Op(op, x.Shape, ir.Attrs{Axes: []int{len(x.Shape) - 1}}, x)
	}
	return s.oneOf(
		func() *ir.Node { return along(ir.Softmax, x) },
		func() *ir.Node {
			return s.Reshape(along(ir.Softmax, s.Reshape(x, x.Count()/x.Shape[last], x.Shape[last])), x.Shape...)
		},
		func() *ir.Node { return s.Apply(prim.Exp, along(ir.LogSoftmax, x)) },
		func() *ir.Node {
			powers := s.Apply(prim.Exp, s.Apply(prim.Sub, x, s.Reduce(ir.Max, x, last)))
			return s.Apply(prim.Div, powers, s.Reduce(ir.Sum, powers, last))
		})
}

// attention takes q, k and v as [B, H, T, D], and hides the future and where real[B, 1, 1, T] is 0.
func (s speller) attention(q, k, v, real *ir.Node, dropout float64) *ir.Node {
	const hidden, scale = -1e9, 0.3
	batch, heads, length := q.Shape[0], q.Shape[1], q.Shape[2]
	lead := [][]int{{batch, heads}, {batch * heads}}[s.choice(2)]
	merged := func(x *ir.Node) *ir.Node { return s.Reshape(x, append(lead[:len(lead):len(lead)], x.Shape[2:]...)...) }
	wide := func(mask *ir.Node) *ir.Node { return merged(s.Broadcast(mask, []int{batch, heads, length, length})) }
	penalty := func(keep *ir.Node) *ir.Node { return s.scaled(s.minus(s.Fill(keep, 1), keep), hidden) }
	past := s.Given(s.DType, func(i int) float64 { return prim.LessEq.Eval(float64(i%length), float64(i/length)) }, 1, 1, length, length)
	masked := func(x *ir.Node) *ir.Node {
		return s.oneOf(
			func() *ir.Node { return s.plus(s.plus(x, wide(penalty(past))), wide(penalty(real))) },
			func() *ir.Node { return s.plus(x, s.plus(wide(penalty(past)), penalty(wide(real)))) },
			func() *ir.Node { return s.plus(x, penalty(s.times(wide(past), wide(real)))) },
			func() *ir.Node {
				keep := s.times(wide(past), wide(real))
				return s.plus(s.times(x, keep), penalty(keep))
			})
	}
	product := func(q, k *ir.Node) *ir.Node { return s.MatMul(merged(q), s.Transpose(merged(k))) }
	scores := s.oneOf(
		func() *ir.Node { return masked(s.scaled(product(q, k), scale)) },
		func() *ir.Node { return s.scaled(masked(product(q, k)), scale) },
		func() *ir.Node { return masked(product(s.scaled(q, scale), k)) },
		func() *ir.Node { return masked(product(s.scaled(q, 2), s.scaled(k, scale/2))) },
		func() *ir.Node { return masked(s.times(product(q, k), s.scalar(scale))) })
	return s.Reshape(s.MatMul(s.Dropout(s.softmax(scores), dropout, 1), merged(v)), v.Shape...)
}
