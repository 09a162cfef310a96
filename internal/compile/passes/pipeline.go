package passes

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// maxStages is how many pieces a pipeline has at most: with 4, at best a quarter
// of the shorter of sending and multiplying is left exposed.
const maxStages = 4

// pipelineProducts cuts all-gather-then-multiply and multiply-then-reduce-scatter
// into pieces of rows, so that the scheduler can send one while another is multiplied.
func pipelineProducts(g *ir.Graph, opts Options) (*ir.Graph, error) {
	if len(opts.Divided) == 0 || !opts.Pipeline {
		return g, nil
	}
	p := &pipeliner{users: g.Users(), partners: opts.Partners, products: map[*ir.Node]*ir.Node{}}
	return g.Rewrite(func(b *ir.Builder, n *ir.Node, args []*ir.Node) *ir.Node {
		p.Builder = b
		switch {
		case n.Op != ir.Collective || len(n.Shape) != 2:
			return p.products[n]
		case n.Exchange.Kind == program.AllGather:
			return p.gatherThenMultiply(n, args[0])
		case n.Exchange.Kind == program.ReduceScatter:
			return p.multiplyThenScatter(n, args[0])
		}
		return nil
	}), nil
}

type pipeliner struct {
	*ir.Builder
	users    [][]*ir.Node
	partners int
	products map[*ir.Node]*ir.Node // built ahead of their turn
}

// stages returns how many pieces a partner's rows divide into evenly, and their size.
func stages(rows int) (count, size int) {
	for count = maxStages; rows%count != 0; {
		count--
	}
	return count, rows / count
}

// weight rebuilds n if it is a parameter or its transpose.
func (p *pipeliner) weight(n *ir.Node) *ir.Node {
	switch {
	case n.Op == ir.Input:
		return p.Like(n)
	case n.Op == ir.Permute && n.Args[0].Op == ir.Input:
		return p.Like(n, p.Like(n.Args[0]))
	}
	return nil
}

// gatherThenMultiply builds the products at once, ahead of any user that needs
// all the pieces and so would wait for the last.
func (p *pipeliner) gatherThenMultiply(gather, own *ir.Node) *ir.Node {
	products := slices.DeleteFunc(slices.Clone(p.users[gather.ID]), func(user *ir.Node) bool {
		return user.Op != ir.MatMul || user.Args[0] != gather || p.weight(user.Args[1]) == nil
	})
	count, size := stages(own.Shape[0])
	if len(products) == 0 || count == 1 {
		return nil
	}
	pieces := make([]*ir.Node, count)
	for i := range pieces {
		pieces[i] = p.Op(ir.Collective, []int{p.partners * size, own.Shape[1]}, gather.Attrs, p.Range(own, 0, i*size, size))
	}
	results := make([][]*ir.Node, len(products))
	for _, piece := range pieces {
		for i, product := range products {
			results[i] = append(results[i], p.MatMul(piece, p.weight(product.Args[1])))
		}
	}
	for i, product := range products {
		p.products[product] = p.interleave(results[i])
	}
	return p.interleave(pieces)
}

// interleave joins pieces, each with rows of every partner, in the whole's order.
func (p *pipeliner) interleave(pieces []*ir.Node) *ir.Node {
	rows, columns := pieces[0].Shape[0], pieces[0].Shape[1]
	byPartner := make([]*ir.Node, len(pieces))
	for i, piece := range pieces {
		byPartner[i] = p.Reshape(piece, p.partners, rows/p.partners, columns)
	}
	return p.Reshape(p.Concat(1, byPartner...), rows*len(pieces), columns)
}

func (p *pipeliner) multiplyThenScatter(scatter, partial *ir.Node) *ir.Node {
	count, size := stages(scatter.Shape[0])
	if count == 1 || !p.isSumOfProducts(scatter.Args[0], partial) {
		return nil
	}
	pieces := make([]*ir.Node, count)
	for i := range pieces {
		pieces[i] = p.Op(ir.Collective, []int{size, partial.Shape[1]}, scatter.Attrs, p.rowsOf(partial, i*size, size))
	}
	return p.Concat(0, pieces...)
}

// isSumOfProducts takes a node both as it was, with its users, and as rebuilt.
func (p *pipeliner) isSumOfProducts(old, n *ir.Node) bool {
	return len(p.users[old.ID]) == 1 && old.Op == n.Op && (n.Op == ir.MatMul ||
		n.Is(prim.Add) && p.isSumOfProducts(old.Args[0], n.Args[0]) && p.isSumOfProducts(old.Args[1], n.Args[1]))
}

// rowsOf computes, of a sum of products, the same few rows of every partner's share.
func (p *pipeliner) rowsOf(n *ir.Node, start, size int) *ir.Node {
	if n.Op != ir.MatMul {
		return p.Apply(prim.Add, p.rowsOf(n.Args[0], start, size), p.rowsOf(n.Args[1], start, size))
	}
	rows, depth := n.Args[0].Shape[0], n.Args[0].Shape[1]
	byPartner := p.Reshape(n.Args[0], p.partners, rows/p.partners, depth)
	return p.MatMul(p.Reshape(p.Range(byPartner, 1, start, size), p.partners*size, depth), n.Args[1])
}
