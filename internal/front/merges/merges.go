// Package merges finds where Gorgonia made one node of two while a graph was
// built. It hands back an existing node whenever a new one hashes alike, and its
// hashes leave things out. No machine can undo that, so it is an error.
package merges

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/inspect"
)

// Gorgonia's rewrites for stability change or free nodes that the program still
// holds: Log(p) turns a SoftMax p itself into a log-softmax, and leaves no trace.
// They must be off before any graph is built. The compiler makes them instead.
func init() { gorgonia.UseNonStable() }

// Find checks the forward nodes of a graph, both given in trace order. Its
// error is for a merge that is certain or that a trace makes likely, and its
// warnings are for nodes whose merging would leave no trace.
func Find(whole, forward gorgonia.Nodes) (warnings []string, err error) {
	if len(forward) == 0 {
		return nil, nil
	}
	g := newGraph(whole, forward)
	return g.largeConstants(), cmp.Or(g.leaves(), g.renamedTwins(), g.repeatedOps(), g.rewrittenSoftmax(), g.slices())
}

func (g *graph) leaves() error {
	requests := inspect.LeafRequests(g.forward[0].Graph())
	for _, n := range g.forward {
		kind := inspect.Kind(n)
		switch {
		case requests[n] < 2:
		case kind == inspect.KindRandom:
			return fmt.Errorf("%d random nodes or unnamed inputs of the shape %v are one node, %s, since Gorgonia merges them whatever their "+
				"distributions; use nn.RandomUniform or nn.RandomNormal", requests[n], n.Shape(), n.Name())
		case kind != inspect.KindInput:
		case inspect.IsUnnamed(n):
			return fmt.Errorf("%d unnamed inputs of %v%v are one node (number %d of the graph), since Gorgonia merges them; "+
				"give each its own name with WithName, or use nn.Constant for a fixed value", requests[n], n.Dtype(), n.Shape(), n.ID())
		case inspect.IsRenamed(n):
			return fmt.Errorf("%d inputs are one node, %q, since they were made with no name or the same one, and named afterwards; "+
				"pass WithName when you make each, or use nn.Params", requests[n], n.Name())
		}
	}
	return nil
}

// renamedTwins finds distinct inputs with one hash. Any op on the second gives
// the node that the same op made of the first.
func (g *graph) renamedTwins() error {
	twins := map[uint32]gorgonia.Nodes{}
	for _, n := range g.whole {
		if inspect.Kind(n) == inspect.KindInput {
			twins[n.Hashcode()] = append(twins[n.Hashcode()], n)
		}
	}
	for _, n := range g.forward {
		group := twins[n.Hashcode()]
		if inspect.Kind(n) != inspect.KindInput || len(group) < 2 {
			continue
		}
		unused := slices.IndexFunc(group, func(twin *gorgonia.Node) bool { return g.lastUser[twin] == nil })
		repeated := slices.ContainsFunc(g.users[n], func(user *gorgonia.Node) bool {
			repeated, known := g.isRepeated(user)
			return repeated || !known && g.uses(user, g.isConstant) > 1
		})
		if unused < 0 && !repeated {
			continue
		}
		other := group[(slices.Index(group, n)+1)%len(group)]
		if unused >= 0 {
			other = group[unused]
		}
		return fmt.Errorf("%q and %q were named after they were made, so Gorgonia takes an operation on one for the same operation on the other; "+
			"pass WithName when you make each, or use nn.Params", n.Name(), other.Name())
	}
	return nil
}

// repeatedOps finds ops that were asked for twice, and whose hash leaves out a
// setting or a draw that the two requests are unlikely to share.
func (g *graph) repeatedOps() error {
	for _, n := range g.forward {
		var why string
		switch inspect.Kind(n) {
		case inspect.KindDropout:
			if repeated, known := g.isRepeated(n); repeated || !known && g.meetsItself(n) {
				why = "dropouts of one input are one draw at one rate; use nn.Dropout"
			}
		case inspect.KindSoftmax:
			// A softmax whose logarithm is taken is asked for again to predict.
			if inspect.Requests(n) > 1 && !g.isFollowedBy(n, map[bool]string{false: "ln", true: "exp"}[isLogSoftmax(n)]) {
				why = "SoftMax and LogSoftMax of one input are whichever came first; call SoftMax once, and take Log of it for the other"
			}
		case "sparsemaxOp", "ctcLossOp":
			if inspect.Requests(n) > 1 {
				why = "two of them on the same operands are the first, whatever their axis or reduction; " +
					"call it once, or pass the second an operand from nn.Scale(x, 1)"
			}
		}
		if why != "" {
			return fmt.Errorf("Gorgonia made one node, %s, of several: %s", n.Name(), why) //nolint:staticcheck // a proper name
		}
	}
	return nil
}

func isLogSoftmax(n *gorgonia.Node) bool { return inspect.FieldsOf(n).Bool("isLog") }

// rewrittenSoftmax covers the program that turns Gorgonia's rewrites on again.
func (g *graph) rewrittenSoftmax() error {
	for _, n := range g.forward {
		if inspect.Kind(n) == inspect.KindSoftmax && isLogSoftmax(n) && len(g.users[n])+g.reads[n] > 1 && rewritesAreOn() {
			return fmt.Errorf("%s is a log-softmax with several uses, and after gorgonia.UseStabilization, Log(p) turns a SoftMax p itself "+
				"into one; remove that call, since a machine is stable without it", n.Name())
		}
	}
	return nil
}

func rewritesAreOn() bool {
	x := gorgonia.NewScalar(gorgonia.NewGraph(), gorgonia.Float64)
	return gorgonia.Must(gorgonia.Neg(gorgonia.Must(gorgonia.Neg(x)))) == x
}

// largeConstants warns of shared constants that Gorgonia compares by a printed
// form in which the middle is left out.
func (g *graph) largeConstants() (warnings []string) {
	for _, n := range g.forward {
		if inspect.Kind(n) != inspect.KindTensorConstant || !g.isShared(n) {
			continue
		}
		if printed := fmt.Sprint(n.Value()); strings.Contains(printed, "...") || strings.Contains(printed, "⋮") {
			warnings = append(warnings, fmt.Sprintf("a constant of the shape %v has several uses, and Gorgonia takes large constants for one if their "+
				"corners are equal; if you made more than one, all have the first one's values: use nn.Constant", n.Shape()))
		}
	}
	return warnings
}

// isShared reports whether a constant has several uses, or one that was made twice.
func (g *graph) isShared(constant *gorgonia.Node) bool {
	return g.uses(constant, g.isConstant) > 1 || slices.ContainsFunc(g.users[constant], func(user *gorgonia.Node) bool {
		repeated, known := g.isRepeated(user)
		return repeated || !known && g.meetsItself(user)
	})
}
