package importer

import (
	"fmt"
	"slices"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/layer"
)

// Ranks compare their graphs in two parts. Structure holds what no batch size
// can change, and must be equal. Figures holds the constants, bounds and shapes,
// which may differ by as much as the ranks' batch sizes explain.

// settings names the fields of each kind of op that its result depends on.
var settings = map[string][]string{
	"linAlgBinOp":       {"transA", "transB"},
	"tensordotOp":       {"aAxes", "bAxes"},
	"sumOp":             {"along"},
	"maxOp":             {"along"},
	"transposeOp":       {"pattern"},
	"sparsemaxOp":       {"axis"},
	"upsampleOp":        {"stride"},
	"im2colOp":          {"h", "w", "padH", "padW", "strideH", "strideW", "dilationH", "dilationW"},
	"maxPoolOp":         {"h", "w", "padNorth", "padSouth", "padWest", "padEast", "strideH", "strideW"},
	"avgPoolOp":         {"h", "w", "padNorth", "padSouth", "padWest", "padEast", "strideH", "strideW"},
	"GroupNormOp":       {"numGroups", "epsilon"},
	kindBatchNorm:       {"momentum", "epsilon", "training"},
	kindGather:          {"axis"},
	kindCTC:             {"reduction"},
	inspect.KindConcat:  {"axis"},
	inspect.KindSoftmax: {"axis", "isLog"},
	inspect.KindDropout: {"probability", "isTraining"},
	inspect.KindRandom:  {"which", "a", "b"},
}

// isTransparent reports whether the node only changes a shape. Gorgonia leaves
// some of these out for a batch of one.
func isTransparent(n *gorgonia.Node) bool {
	kind := inspect.Kind(n)
	return kind == "reshapeOp" || kind == "repeatOp"
}

// operations lists the nodes that compute the losses.
func (m *Model) operations() gorgonia.Nodes {
	nodes := inspect.Reach(nodesOf(m.objectives), func(n *gorgonia.Node) gorgonia.Nodes {
		switch {
		case m.isGradient(n):
			return append(nodesOf(m.inner), m.gradients[n])
		case inspect.Kind(n) == inspect.KindSize:
			return nil
		}
		return operands(n)
	})
	return slices.DeleteFunc(nodes, func(n *gorgonia.Node) bool {
		return inspect.IsLeaf(n) || isTransparent(n) || inspect.Kind(n) == inspect.KindSize
	})
}

func operands(n *gorgonia.Node) gorgonia.Nodes {
	children := slices.Clone(inspect.Children(n))
	if isTransparent(n) {
		children = children[:1]
	}
	for i := range children {
		for isTransparent(children[i]) {
			children[i] = inspect.Children(children[i])[0]
		}
	}
	return children
}

// Structure describes each operation behind the losses, with its settings and operands.
func (m *Model) Structure() []string {
	names := map[*gorgonia.Node]string{}
	for _, n := range slices.Concat(m.Config.Params, m.Config.Frozen) {
		names[n] = fmt.Sprintf("%q", n.Name())
	}
	inputs := 0
	name := func(n *gorgonia.Node) string {
		switch {
		case names[n] != "":
		case inspect.Kind(n) == inspect.KindInput: // its name may hold the rank
			names[n] = fmt.Sprint("input ", inputs)
			inputs++
		case inspect.Kind(n) == inspect.KindSize:
			return "a size"
		default:
			return "a constant"
		}
		return names[n]
	}
	var lines []string
	for i, n := range m.operations() {
		names[n] = fmt.Sprint("operation ", i)
		if m.isGradient(n) {
			lines = append(lines, "the gradient of "+name(m.gradients[n]))
			continue
		}
		var args []string
		for _, operand := range operands(n) {
			args = append(args, name(operand))
		}
		lines = append(lines, fmt.Sprintf("%s(%s)", describe(n), strings.Join(args, ", ")))
	}
	return lines
}

func describe(n *gorgonia.Node) string {
	if op, ok := n.Op().(*layer.Op); ok {
		return op.String()
	}
	kind := inspect.Kind(n)
	if kind == inspect.KindForeign {
		return fmt.Sprintf("%T", n.Op())
	}
	if settings[kind] == nil {
		return operationName(n)
	}
	return fmt.Sprintf("%s{%s}", kind, inspect.FieldsOf(n).Describe(settings[kind]))
}
