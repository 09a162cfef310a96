package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// broadcastLate applies a function of broadcast values before they are broadcast,
// so that a statistic or a mask stays small however its user spelled it.
func broadcastLate(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
	var spread *ir.Node
	var small []int
	for _, arg := range args {
		arg = flat(arg)
		switch {
		case arg.Op == ir.Const:
		case arg.Op != ir.Expand:
			return nil
		case arg.Args[0].Count() == 1:
		case spread == nil:
			spread, small = arg, slices.Clone(arg.Args[0].Shape)
		case slices.Equal(arg.Shape, spread.Shape):
			for axis, size := range arg.Args[0].Shape {
				small[axis] = max(small[axis], size)
			}
		default:
			return nil
		}
	}
	if prim.Count(small) == n.Count() {
		return nil
	}
	sources := make([]*ir.Node, len(args))
	for i, arg := range args {
		arg = flat(arg)
		switch {
		case arg.Op == ir.Const:
			sources[i] = b.Const(n.DType, arg.Value, small...)
		case arg.Args[0].Count() == 1:
			sources[i] = b.Broadcast(reshaped(b, arg.Args[0], nil), small)
		default:
			sources[i] = b.Broadcast(arg.Args[0], small)
		}
	}
	value := b.Apply(n.Fn, sources...)
	if simpler := simplestApply(b, value, sources); simpler != nil {
		value = simpler
	}
	if spread == nil {
		return b.Broadcast(value, n.Shape)
	}
	return b.Reshape(b.Broadcast(value, spread.Shape), n.Shape...)
}
