package passes

import "github.com/lockstep/lockstep/internal/ir"

// decomposeUnfold builds patches from slices of the padded image.
func decomposeUnfold(g *ir.Graph) *ir.Graph {
	return rewriteIf(g, ir.Unfold, func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		if n.Op != ir.Unfold {
			return nil
		}
		w, image := n.Window, args[0]
		for side := range 2 {
			axis := side + 1
			reach := (n.Shape[axis]-1)*w.Stride[side] + (w.Size[side]-1)*w.Dilation[side] + 1
			padded := ir.Resized(image.Shape, axis, max(reach, w.Pad[side]+image.Shape[axis]))
			image = b.Op(ir.Overlay, padded, ir.Attrs{Cuts: []ir.Cut{{Axis: axis, Start: w.Pad[side], Step: 1}}}, image)
		}
		var taps []*ir.Node
		for row := range w.Size[0] {
			rows := b.Slice(image, ir.Cut{Axis: 1, Start: row * w.Dilation[0], Step: w.Stride[0]}, n.Shape[1])
			for column := range w.Size[1] {
				tap := b.Slice(rows, ir.Cut{Axis: 2, Start: column * w.Dilation[1], Step: w.Stride[1]}, n.Shape[2])
				taps = append(taps, b.Reshape(tap, n.Shape[0], n.Shape[1], n.Shape[2], image.Shape[3], 1))
			}
		}
		return b.Reshape(b.Concat(4, taps...), n.Shape...)
	})
}
