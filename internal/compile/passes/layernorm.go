package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// recogniseLayerNorm finds c / sqrt(mean(c²) + ε) where c = x - mean(x), with
// a division or with a product by the inverse.
func recogniseLayerNorm(g *ir.Graph) *ir.Graph {
	return rewriteIf(g, ir.Sum, func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		switch {
		case n.Is(prim.Div) && args[1].Op == ir.Expand:
			return normalized(b, args[0], args[1].Args[0].Shape, under(args[1].Args[0], ir.Reshape))
		case n.Is(prim.Mul):
			return either(args, func(centred, scale *ir.Node) *ir.Node {
				if scale.Op != ir.Expand {
					return nil
				}
				inverse := under(scale.Args[0], ir.Reshape)
				if !inverse.Is(prim.Div) || !inverse.Args[0].IsConst(1) {
					return nil
				}
				return normalized(b, centred, scale.Args[0].Shape, under(inverse.Args[1], ir.Reshape))
			})
		}
		return nil
	})
}

// normalized matches the two halves, whose statistics have the given shape.
func normalized(b *ir.Builder, centred *ir.Node, shape []int, deviation *ir.Node) *ir.Node {
	if !centred.Is(prim.Sub) || centred.Args[1].Op != ir.Expand || !deviation.Is(prim.Sqrt) {
		return nil
	}
	x, mean := centred.Args[0], centred.Args[1].Args[0]
	sum, padded := sumOfMean(mean, shape), under(deviation.Args[0], ir.Reshape)
	if sum == nil || sum.Args[0] != x || !slices.Equal(mean.Shape, shape) || !padded.Is(prim.Add) {
		return nil
	}
	return either(padded.Args, func(variance, epsilon *ir.Node) *ir.Node {
		squares := sumOfMean(variance, shape)
		if epsilon.Op != ir.Const || squares == nil {
			return nil
		}
		if square := squares.Args[0]; !square.Is(prim.Mul) || square.Args[0] != centred || square.Args[1] != centred {
			return nil
		}
		scale := b.Reshape(b.Apply(prim.Div, b.Fill(deviation, 1), deviation), shape...)
		return b.Op(ir.Normalize, x.Shape, ir.Attrs{Axes: sum.Axes}, x, mean, scale)
	})
}

// sumOfMean returns the Sum, of the given shape, that n divides by its count.
func sumOfMean(n *ir.Node, shape []int) *ir.Node {
	if n = under(n, ir.Reshape); !n.Is(prim.Div) {
		return nil
	}
	sum := under(n.Args[0], ir.Reshape)
	if sum.Op != ir.Sum || !slices.Equal(sum.Shape, shape) || !n.Args[1].IsConst(float64(sum.Args[0].Count()/sum.Count())) {
		return nil
	}
	return sum
}
