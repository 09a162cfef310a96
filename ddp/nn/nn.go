// Package nn builds the layers of today's models on Gorgonia nodes. Its
// functions mix freely with Gorgonia's own, and have PyTorch's meanings and
// layouts. They work with gorgonia.Grad, with ddp.WithLoss, and on a tape.
//
// Every call makes a node of its own, which Gorgonia never merges with another.
// Token numbers and class labels are nodes of the type tensor.Int. A negative
// axis counts from the end.
package nn

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
)

type (
	node    = gorgonia.Node
	builder = layer.Builder
)

// call is one call of a function of this package. It keeps the first fault in
// the arguments, so that checks can follow each other with no test between them.
type call struct {
	layer.Op
	operands gorgonia.Nodes
	err      error
}

// begin checks that the operands exist and share a graph. Until it has passed,
// no shape may be read.
func begin(name string, operands ...*node) *call {
	c := &call{Op: layer.Op{Name: name}, operands: operands}
	if i := slices.Index(operands, nil); i >= 0 {
		c.err = fmt.Errorf("nn.%s: operand %d is nil", name, i)
	} else if len(operands) == 0 {
		c.err = fmt.Errorf("nn.%s: there are no operands", name)
	}
	for _, n := range operands {
		if c.err == nil && n.Graph() != nil && n.Graph() != c.graph() {
			c.err = fmt.Errorf("nn.%s: %q belongs to another graph", name, n.Name())
		}
	}
	if c.err == nil && c.graph() == nil {
		c.err = errors.New("nn." + name + ": no operand belongs to a graph; make constants with nn.Constant")
	}
	return c
}

// graph passes over Gorgonia's constants, which have none until they are used.
func (c *call) graph() *gorgonia.ExprGraph {
	for _, n := range c.operands {
		if n.Graph() != nil {
			return n.Graph()
		}
	}
	return nil
}

// given leaves out the optional operands that are nil.
func given(required *node, optional ...*node) gorgonia.Nodes {
	return append(gorgonia.Nodes{required}, slices.DeleteFunc(optional, func(n *node) bool { return n == nil })...)
}

// require notes a fault, with every operand's type and shape, unless ok holds.
// It reports whether the call is still sound.
func (c *call) require(ok bool, fault string) bool {
	if c.err == nil && !ok {
		described := make([]string, len(c.operands))
		for i, n := range c.operands {
			described[i] = fmt.Sprint(n.Dtype(), []int(n.Shape()))
		}
		c.err = fmt.Errorf("nn.%s(%s): %s", c.Name, strings.Join(described, ", "), fault)
	}
	return c.err == nil
}

// floats requires nodes of one float type.
func (c *call) floats(nodes ...*node) bool {
	return c.err == nil && c.require(!slices.ContainsFunc(nodes, func(n *node) bool {
		return !layer.IsFloat(n.Dtype()) || n.Dtype() != nodes[0].Dtype()
	}), "the values must be all float32 or all float64")
}

func isInteger(n *node) bool { return n.Dtype() == tensor.Int || n.Dtype() == tensor.Int64 }

// has reports whether an optional operand is absent or has the shape.
func has(n *node, shape ...int) bool { return n == nil || slices.Equal(n.Shape(), shape) }

// axis resolves an axis of the first operand.
func (c *call) axis(axis int) (int, bool) {
	if c.err != nil {
		return 0, false
	}
	rank := len(c.operands[0].Shape())
	if !c.require(-rank <= axis && axis < rank, fmt.Sprint("there is no axis ", axis)) {
		return 0, false
	}
	return (axis + rank) % rank, true
}

// end makes the node, unless a check has failed.
func (c *call) end(dtype tensor.Dtype, shape []int, build func(b *builder, args []*ir.Node) *ir.Node) (*node, error) {
	if c.err != nil {
		return nil, c.err
	}
	c.Build = build
	return c.Node(c.graph(), dtype, shape, c.operands...), nil
}

// alongLast views a vector so that it broadcasts along the last of so many axes.
func alongLast(b *builder, vector *ir.Node, rank int) *ir.Node {
	return b.Reshape(vector, ir.Resized(slices.Repeat([]int{1}, rank), rank-1, vector.Count())...)
}
