package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
)

// recogniseConvolution finds a product of an image's patches and a matrix,
// which is how Gorgonia writes Conv2d.
func recogniseConvolution(g *ir.Graph) *ir.Graph {
	return rewriteIf(g, ir.Unfold, func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		switch {
		case n.Op == ir.Reshape && args[0].Op == ir.Reshape: // back to the convolution's own shape
			return b.Reshape(args[0].Args[0], n.Shape...)
		case n.Op != ir.MatMul || len(n.Shape) != 2 || args[0].Op != ir.Reshape:
			return nil
		}
		patches := args[0].Args[0]
		if patches.Op != ir.Unfold || args[0].Shape[1] != patches.Shape[3] {
			return nil
		}
		image, filters, size := patches.Args[0], n.Shape[1], patches.Window.Size
		filter := b.Reshape(under(simplestPermute(b, args[1], []int{1, 0}), ir.Reshape), filters, image.Shape[3], size[0], size[1])
		shape := append(slices.Clone(patches.Shape[:3]), filters)
		return b.Reshape(b.Op(ir.Conv, shape, patches.Attrs, image, filter), n.Shape...)
	})
}
