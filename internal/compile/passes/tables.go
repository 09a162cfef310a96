package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// moveCost is what moving an element through memory costs, in multiply-adds.
const moveCost = 64

// multiplyTables multiplies the rows of a small table once each, where a batch
// looks them up many times, as it does the characters of a text. If x is the
// lookup S·E, where S has a single 1 in each row, and y = x·W, then
//
//	y = S·(E·W)    ∇W = Eᵀ·(Sᵀ·∇y)    ∇E = (Sᵀ·∇y)·Wᵀ
//
// Sᵀ is ScatterAdd. With 1,024 lookups in 256 rows, each product is a quarter the size.
//
// Ranks whose batches differ in size may choose differently, and must still agree
// on their collectives. So E and W are read where they were before, E by a lookup
// of all its rows, and its gradient is still added by rows.
func multiplyTables(g *ir.Graph, opts Options) (*ir.Graph, error) {
	if !slices.ContainsFunc(g.Nodes, repeatsRows) {
		return g, nil
	}
	users, indices := g.Users(), map[*ir.Node]*ir.Node{}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		switch {
		case n.Op == ir.Gather && repeatsRows(n):
			indices[n.Args[1]] = args[1]
			allRows(b, args[0])
		case n.Op == ir.MatMul && !opts.LazyRows && len(args) == 2 && !n.ReLU && isTableGrad(users[n.ID], indices):
			scatter := users[n.ID][0]
			return b.MatMul(sumByRow(b, args[0], indices[scatter.Args[1]], scatter.Shape[0]), args[1])
		case n.Op == ir.MatMul && len(n.Shape) == 2:
			return productOfLookup(b, n, args)
		case n.Op == ir.ScatterAdd && !slices.Equal(args[0].Shape, n.Args[0].Shape): // the product above
			return b.Like(n, args[0], b.Iota(prim.Int64, n.Shape[0]))
		}
		return nil
	}), nil
}

// repeatsRows reports whether n is a Gather or a ScatterAdd that lists a matrix's
// rows so often that multiplying each once repays moving the results.
func repeatsRows(n *ir.Node) bool {
	if n.Op != ir.Gather && n.Op != ir.ScatterAdd || len(n.Shape) != 2 || n.Axes[0] != 0 {
		return false
	}
	rows, width, lookups := n.Shape[0], n.Shape[1], n.Args[1].Count()
	if n.Op == ir.Gather {
		rows = n.Args[0].Shape[0]
	}
	return 2*rows <= lookups && (lookups-rows)*width >= moveCost*lookups
}

// isTableGrad reports whether the only user of a value is the gradient of an earlier lookup.
func isTableGrad(users []*ir.Node, indices map[*ir.Node]*ir.Node) bool {
	return len(users) == 1 && users[0].Op == ir.ScatterAdd && repeatsRows(users[0]) && indices[users[0].Args[1]] != nil
}

func allRows(b *ir.Builder, table *ir.Node) *ir.Node {
	return b.Embedding(table, b.Iota(prim.Int64, table.Shape[0]))
}

// sumByRow returns Sᵀ·x.
func sumByRow(b *ir.Builder, x, indices *ir.Node, rows int) *ir.Node {
	return b.Op(ir.ScatterAdd, []int{rows, x.Shape[1]}, ir.Attrs{Axes: []int{0}}, x, indices)
}

// productOfLookup rewrites x·W and xᵀ·∇y, with their bias and ReLU.
func productOfLookup(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
	x := args[0]
	transposed := x.Op == ir.Permute && x.Axes[0] == 1
	if transposed {
		x = x.Args[0]
	}
	if x.Op != ir.Gather || !repeatsRows(x) {
		return nil
	}
	table, indices, args := allRows(b, x.Args[0]), x.Args[1], slices.Clone(args)
	if transposed {
		args[0], args[1] = b.Transpose(table), sumByRow(b, args[1], indices, table.Shape[0])
		return b.Like(n, args...)
	}
	args[0] = table
	return b.Op(ir.Gather, n.Shape, x.Attrs, b.Op(ir.MatMul, ir.Resized(n.Shape, 0, table.Shape[0]), n.Attrs, args...), indices)
}
