// Package inspect reads what Gorgonia does not export about a graph. It is the
// only package that uses reflection, and it never writes through it.
package inspect

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"unsafe"

	"gorgonia.org/gorgonia"
)

const gorgoniaPath = "gorgonia.org/gorgonia"

// field is an unexported field, of type T, of Gorgonia's struct S.
type field[S, T any] struct {
	offset uintptr
	err    error
}

func fieldOf[S, T any](name string) field[S, T] {
	found, ok := reflect.TypeFor[S]().FieldByName(name)
	if !ok || found.Type != reflect.TypeFor[T]() {
		return field[S, T]{err: fmt.Errorf("this Gorgonia's %v has no usable field %s; use gorgonia.org/gorgonia v0.9.18", reflect.TypeFor[S](), name)}
	}
	return field[S, T]{offset: found.Offset}
}

func (f field[S, T]) of(s *S) (value T) {
	if f.err != nil {
		return value
	}
	return *(*T)(unsafe.Add(unsafe.Pointer(s), f.offset))
}

var (
	nodeChildren = fieldOf[gorgonia.Node, gorgonia.Nodes]("children")
	nodeName     = fieldOf[gorgonia.Node, string]("name")
	nodeGroup    = fieldOf[gorgonia.Node, string]("group")
	graphLeaves  = fieldOf[gorgonia.ExprGraph, gorgonia.Nodes]("leaves")
	graphUsers   = fieldOf[gorgonia.ExprGraph, map[*gorgonia.Node]gorgonia.Nodes]("to")
)

// CheckLayout fails if the linked Gorgonia lacks a field that this package reads.
func CheckLayout() error {
	return cmp.Or(nodeChildren.err, nodeName.err, nodeGroup.err, graphLeaves.err, graphUsers.err)
}

// Whole returns the graph that g's nodes were made in: g itself, unless it
// came from SubgraphRoots.
func Whole(g *gorgonia.ExprGraph) *gorgonia.ExprGraph {
	for _, n := range g.AllNodes() {
		if n.Graph() != nil {
			return n.Graph()
		}
	}
	return g
}

// Children returns a node's operands, which the caller must not change. The
// graph's own From gives wrong nodes after a stabilising rewrite.
func Children(n *gorgonia.Node) gorgonia.Nodes { return nodeChildren.of(n) }

// Ancestors returns the nodes and all that they depend on, in trace order.
func Ancestors(nodes ...*gorgonia.Node) gorgonia.Nodes { return Reach(nodes, Children) }

// Reach returns the nodes and all that next leads to from them, in trace order.
func Reach(nodes gorgonia.Nodes, next func(*gorgonia.Node) gorgonia.Nodes) gorgonia.Nodes {
	seen, found := make(map[*gorgonia.Node]bool, len(nodes)), make(gorgonia.Nodes, 0, len(nodes))
	for pending := slices.Clone(nodes); len(pending) > 0; {
		n := pending[len(pending)-1]
		pending = pending[:len(pending)-1]
		if !seen[n] {
			seen[n] = true
			found = append(found, n)
			pending = append(pending, next(n)...)
		}
	}
	slices.SortStableFunc(found, func(a, b *gorgonia.Node) int { return cmp.Compare(a.ID(), b.ID()) })
	return found
}

// IsLeaf reports whether the node is an input, a weight or a constant.
func IsLeaf(n *gorgonia.Node) bool {
	kind := Kind(n)
	return kind == KindInput || kind == KindScalarConstant || kind == KindTensorConstant
}

// Count returns the number of elements in the node's value.
func Count(n *gorgonia.Node) int { return max(1, n.Shape().TotalSize()) }

// CheckNodes fails if a node is nil or belongs to another graph.
func CheckNodes(g *gorgonia.ExprGraph, role string, nodes gorgonia.Nodes) error {
	for i, n := range nodes {
		if n == nil {
			return fmt.Errorf("%s %d is nil", role, i)
		}
		if n.Graph() != Whole(g) {
			return fmt.Errorf("%s %q belongs to another graph", role, n.Name())
		}
	}
	return nil
}

// CheckLeaves is CheckNodes for nodes that must also be distinct inputs.
func CheckLeaves(g *gorgonia.ExprGraph, role string, nodes gorgonia.Nodes) error {
	if err := CheckNodes(g, role, nodes); err != nil {
		return err
	}
	seen := make(map[*gorgonia.Node]bool, len(nodes))
	for _, n := range nodes {
		if Kind(n) != KindInput {
			return fmt.Errorf("%s %q is computed or constant; it must be an input node, such as NewMatrix makes", role, n.Name())
		}
		if seen[n] {
			return fmt.Errorf("%s %q is listed twice; Gorgonia merges nodes of one shape and name, so give each its own with WithName",
				role, n.Name())
		}
		seen[n] = true
	}
	return nil
}
