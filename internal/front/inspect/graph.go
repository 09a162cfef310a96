// Package inspect reads what Gorgonia does not export about a graph. It is the
// only package that uses reflection, and it never writes through it.
package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"unsafe"

	"gorgonia.org/gorgonia"
)

const gorgoniaPath = "gorgonia.org/gorgonia"

var childrenField, hasChildren = reflect.TypeFor[gorgonia.Node]().FieldByName("children")

// CheckLayout fails if the linked Gorgonia keeps a node's children elsewhere.
func CheckLayout() error {
	if !hasChildren || childrenField.Type != reflect.TypeFor[gorgonia.Nodes]() {
		return errors.New("this Gorgonia's Node has no children field; use gorgonia.org/gorgonia v0.9.18")
	}
	return nil
}

// Children returns a node's operands, which the caller must not change. The
// graph's own From gives wrong nodes after a stabilising rewrite.
func Children(n *gorgonia.Node) gorgonia.Nodes {
	return *(*gorgonia.Nodes)(unsafe.Add(unsafe.Pointer(n), childrenField.Offset))
}

// Ancestors returns the nodes and all that they depend on, in trace order.
func Ancestors(nodes ...*gorgonia.Node) gorgonia.Nodes { return Reach(nodes, Children) }

// Reach returns the nodes and all that next leads to from them, in trace order.
func Reach(nodes gorgonia.Nodes, next func(*gorgonia.Node) gorgonia.Nodes) gorgonia.Nodes {
	seen := map[*gorgonia.Node]bool{}
	var found gorgonia.Nodes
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
		if n.Graph() != g {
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
