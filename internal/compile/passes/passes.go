// Package passes rewrites IR graphs, from the imported forward graph to the
// joint graph that is lowered. Each pass has a file of its own.
package passes

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/compile/autodiff"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Options are what the passes need to know of the device and the ranks.
type Options struct {
	FuseAttention bool
	// Divided maps each tensor-parallel weight to this rank's part of it; the
	// rank is number Partner of Partners.
	Divided           map[*ir.Port]Division
	Partner, Partners int
	// Pipeline overlaps tensor-parallel products with their collectives.
	Pipeline bool
	// LazyRows means that the optimizer must know which rows of a table were looked up.
	LazyRows bool
	// Dump, if not nil, is given the graph after each pass.
	Dump func(pass string, g *ir.Graph)
}

type pass struct {
	name string
	run  func(*ir.Graph, Options) (*ir.Graph, error)
}

var pipeline = []pass{
	{"normalise", always(normalise)},
	{"softmax", always(recogniseSoftmax)},
	{"stabilise", always(stabilise)},
	{"gelu", always(recogniseGELU)},
	{"convolution", always(recogniseConvolution)},
	{"unfold", always(decomposeUnfold)},
	{"norms", always(recogniseNorms)},
	{"attention", recogniseAttention},
	{"normalise again", always(normaliseAgain)},
	{"expand attention", expandAttention},
	{"pool first", always(poolFirst)},
	{"tensor parallel", divideTensors},
	{"differentiate", func(g *ir.Graph, _ Options) (*ir.Graph, error) { return autodiff.Differentiate(g) }},
	{"decompose", always(decompose)},
	{"late identities", always(removeIdentities)},
	{"batch products", always(batchProducts)},
	{"pipeline", pipelineProducts},
	{"epilogues", always(fuseEpilogues)},
	{"tables", multiplyTables},
}

// order says why one pass must come before another; a test holds pipeline to it.
var order = []struct{ before, after, why string }{
	{"normalise", "softmax", "patterns expect folded constants and late broadcasts"},
	{"softmax", "stabilise", "the logarithm of any softmax is made stable"},
	{"softmax", "attention", "it looks for Softmax"},
	{"attention", "normalise again", "it scales masks at their full size"},
	{"normalise", "gelu", "it expects folded constants, and powers as products"},
	{"gelu", "differentiate", "the composite's slope is one function"},
	{"convolution", "unfold", "only patches that no convolution took are built"},
	{"unfold", "differentiate", "Unfold has no gradient rule"},
	{"normalise", "pool first", "it moves ReLU nodes"},
	{"norms", "differentiate", "the composite's gradient takes fewer passes over memory"},
	{"expand attention", "differentiate", "only the parts have a gradient for the masks, or a second gradient"},
	{"attention", "decompose", "it looks for Softmax"},
	{"attention", "tensor parallel", "a partner's heads are found in the composite"},
	{"tensor parallel", "differentiate", "the backward collectives are the gradients of the forward ones"},
	{"differentiate", "pipeline", "backward products are pipelined too"},
	{"pipeline", "epilogues", "it cuts up plain products only"},
	{"differentiate", "decompose", "composites have stabler gradients than their parts"},
	{"decompose", "late identities", "gradient rules leave products with 1 and views of views"},
	{"differentiate", "batch products", "it joins the terms of a shared weight's gradient"},
	{"differentiate", "epilogues", "gradient rules know no bias or ReLU in a product"},
	{"epilogues", "tables", "a bias cannot join a product from beyond a lookup"},
}

func always(run func(*ir.Graph) *ir.Graph) func(*ir.Graph, Options) (*ir.Graph, error) {
	return func(g *ir.Graph, _ Options) (*ir.Graph, error) { return run(g), nil }
}

// Run applies every pass, and verifies what each makes: a fault in the
// compiler must be an error, not a wrong number.
func Run(g *ir.Graph, opts Options) (*ir.Graph, error) {
	for _, p := range pipeline {
		next, err := p.run(g, opts)
		if err != nil {
			return nil, err
		}
		changed := next != g
		g = next
		if opts.Dump != nil {
			opts.Dump(p.name, g)
		}
		if !changed {
			continue
		}
		if err := g.Verify(); err != nil {
			return nil, fmt.Errorf("internal error after the pass %q: %w", p.name, err)
		}
	}
	return g, nil
}

// rewriteIf skips the rebuilding of a graph that has no node for the rule.
func rewriteIf(g *ir.Graph, op ir.Op, rule ir.Rule) *ir.Graph {
	if !holds(g, op) {
		return g
	}
	return g.Rewrite(rule)
}

// holds reports whether a graph has a node with one of the ops.
func holds(g *ir.Graph, ops ...ir.Op) bool {
	return slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return slices.Contains(ops, n.Op) })
}

// applies reports whether a graph applies one of the functions.
func applies(g *ir.Graph, fns ...prim.Fn) bool {
	return slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op == ir.Apply && slices.Contains(fns, n.Fn) })
}

// under looks through any run of the given views.
func under(n *ir.Node, views ...ir.Op) *ir.Node {
	for i := 0; i < len(views); i++ {
		if n.Op == views[i] {
			n, i = n.Args[0], -1
		}
	}
	return n
}
