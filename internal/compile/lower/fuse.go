package lower

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

const (
	// recomputeLimit is the work, in additions, that costs about as much as
	// writing a value to memory and reading it back.
	recomputeLimit = 24
	// chainLimit ends a fused chain, so that a long sum does not keep all its terms alive.
	chainLimit = 24
)

func work(fn prim.Fn) int {
	switch fn {
	case prim.Div, prim.Sqrt:
		return 3
	case prim.Exp, prim.Expm1, prim.Log, prim.Log1p, prim.Tanh, prim.Sigmoid, prim.GELU, prim.GELUSlope:
		return 10
	case prim.NormalCDF:
		return 25
	case prim.Sin, prim.Cos, prim.Pow, prim.Softplus:
		return 100
	}
	return 1
}

func isFusible(n *ir.Node) bool { return n.Op == ir.Apply || n.Op == ir.Sum || n.Op == ir.Max }

// chooseStored decides, by ID, which elementwise values go to memory. The rest
// are computed inside one user, or inside each user if they are cheap functions
// of a single tensor: recomputing those reads no more than loading them would.
func chooseStored(g *ir.Graph, users [][]*ir.Node) []bool {
	type recipe struct {
		source      *ir.Node // the one whole tensor that the value is a function of
		work, depth int
	}
	stored, cheap := make([]bool, len(g.Nodes)), make([]bool, len(g.Nodes))
	recipes := make([]recipe, len(g.Nodes))
	for _, n := range g.Nodes {
		if n.Op != ir.Apply {
			stored[n.ID] = true
			if n.Op != ir.Const && n.Op != ir.Expand {
				recipes[n.ID].source = n
			}
			continue
		}
		r, single := recipe{work: work(n.Fn)}, true
		for _, arg := range slices.Compact(slices.Clone(n.Args)) {
			from := recipes[arg.ID]
			r.work, r.depth = r.work+from.work, max(r.depth, from.depth+1)
			single = single && (r.source == nil || from.source == nil || r.source == from.source)
			r.source = cmp.Or(r.source, from.source)
		}
		stored[n.ID] = r.depth >= chainLimit || slices.ContainsFunc(users[n.ID], func(user *ir.Node) bool { return !isFusible(user) })
		cheap[n.ID] = single && r.work <= recomputeLimit
		switch {
		case stored[n.ID]:
			r = recipe{source: n}
		case !cheap[n.ID]:
			r = recipe{source: n, depth: r.depth}
		}
		recipes[n.ID] = r
	}

	const many = -1
	hosts := make([]int, len(g.Nodes)) // the stored node that each value is computed in
	for _, n := range slices.Backward(g.Nodes) {
		for i, user := range users[n.ID] {
			if i == 0 {
				hosts[n.ID] = hosts[user.ID]
			} else if hosts[n.ID] != hosts[user.ID] {
				hosts[n.ID] = many
			}
		}
		stored[n.ID] = stored[n.ID] || hosts[n.ID] == many && !cheap[n.ID]
		if stored[n.ID] {
			hosts[n.ID] = n.ID
		}
	}
	return stored
}

// lowerMap computes a constant, an elementwise value or a reduction, along with
// whatever under it has no place in memory.
func (l *lowerer) lowerMap(n *ir.Node) {
	body, reduce := n, program.NoReduce
	switch n.Op {
	case ir.Sum:
		body, reduce = n.Args[0], program.ReduceSum
	case ir.Max:
		body, reduce = n.Args[0], program.ReduceMax
	}
	in, inlined, terms := program.NewMap(), l.chooseInlined(body), map[*ir.Node]int{}
	var build func(n *ir.Node) int
	build = func(n *ir.Node) int {
		term, done := terms[n]
		switch {
		case done:
		case n.Op == ir.Const:
			term = in.Const(n.Value)
		case inlined[n]:
			args := make([]int, len(n.Args))
			for i, arg := range n.Args {
				args[i] = build(arg)
			}
			term = in.Apply(n.Fn, args...)
		default:
			term = in.Load(l.view(n))
		}
		terms[n] = term
		return term
	}
	term := build(body)

	out := l.place(n, func(program.Operand, bool) bool { return n.Op != ir.Const }, func() program.Operand {
		if main := mainOperand(in.In); main != nil {
			return l.tempLike(n.DType, n.Shape, *main)
		}
		return l.temp(n.DType, n.Shape)
	})
	l.emit(in.Yield(out.Expand(body.Shape), term, reduce))
}

// chooseInlined picks the nodes to compute inside one Map, latest first, for as
// long as the instruction has room.
func (l *lowerer) chooseInlined(body *ir.Node) map[*ir.Node]bool {
	inlined := map[*ir.Node]bool{}
	loads, frontier := 0, []*ir.Node{body}
	for terms := 1; len(frontier) > 0; {
		n := frontier[len(frontier)-1]
		frontier = frontier[:len(frontier)-1]
		hasRoom := terms+2 <= program.MaxTerms && loads+len(frontier)+3 <= program.MaxOperands
		if n.Op != ir.Apply || l.values[n.ID].view.Buffer != nil || !hasRoom {
			if n.Op != ir.Const {
				loads++
			}
			continue
		}
		inlined[n] = true
		for _, arg := range n.Args {
			at, found := slices.BinarySearchFunc(frontier, arg, func(a, b *ir.Node) int { return cmp.Compare(a.ID, b.ID) })
			if !found {
				frontier = slices.Insert(frontier, at, arg)
				terms++
			}
		}
	}
	return inlined
}
