// Package layer is the Gorgonia op behind every function of ddp/nn. Such an op
// is defined once, by the IR that it builds: the importer puts that into a
// machine's program, and on a tape the op compiles and runs it alone.
package layer

import (
	"errors"
	"fmt"
	"hash"
	"slices"
	"sync/atomic"

	"github.com/chewxy/hm"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/ir"
)

// Op is one use of a function of ddp/nn.
type Op struct {
	Name string
	// Settings, Bounds, Factor and Value are what ranks compare. Only Settings
	// must be the same for every batch size.
	Settings string
	Bounds   *Bounds
	Factor   *float64
	Value    *tensor.Dense
	// Build makes the result from the operands.
	Build func(b *Builder, args []*ir.Node) *ir.Node
	// Fixed lists the float operands that have no gradient.
	Fixed []int
	// Recomputes marks the end of a block that starts at the node with the ID First.
	Recomputes bool
	First      int64

	signature
	flows []bool
	// On a tape: the mode, the latest run's seed, and the program.
	evaluating bool
	seed       uint64
	alone      *standalone
}

// Bounds are Count positions from Start, of an axis of Size.
type Bounds struct{ Axis, Start, Count, Size int }

// Node adds the op to a graph, with a result of the given type and shape.
func (op *Op) Node(g *gorgonia.ExprGraph, dtype tensor.Dtype, shape []int, operands ...*gorgonia.Node) *gorgonia.Node {
	var result hm.Type = dtype
	if len(shape) > 0 {
		result = gorgonia.TensorType{Dims: len(shape), Of: dtype}
	}
	for i, operand := range operands {
		op.flows = append(op.flows, IsFloat(dtype) && IsFloat(operand.Dtype()) && !slices.Contains(op.Fixed, i))
	}
	op.signature = newSignature(result, dtype, shape, operands)
	return op.node(g, op, operands)
}

// IsFloat reports whether devices do arithmetic in the type.
func IsFloat(dtype tensor.Dtype) bool { return dtype == tensor.Float32 || dtype == tensor.Float64 }

func (op *Op) String() string {
	if op.Settings == "" {
		return op.Name
	}
	return op.Name + "{" + op.Settings + "}"
}

// DiffWRT implements gorgonia.SDOp.
func (op *Op) DiffWRT(int) []bool { return op.flows }

// SymDiff implements gorgonia.SDOp. A machine never runs these nodes.
func (op *Op) SymDiff(inputs gorgonia.Nodes, _, grad *gorgonia.Node) (gorgonia.Nodes, error) {
	grads := make(gorgonia.Nodes, len(inputs))
	for i, input := range inputs {
		if op.flows[i] {
			operands := append(slices.Clone(inputs), grad)
			slope := &gradient{of: op, operand: i, signature: newSignature(input.Type(), input.Dtype(), input.Shape(), operands)}
			grads[i] = slope.node(input.Graph(), slope, operands)
		}
	}
	return grads, nil
}

// SetTraining sets the mode on a tape. A machine goes by RunAll and Evaluate.
func (op *Op) SetTraining(training bool) error {
	if op.evaluating == training {
		op.evaluating, op.alone = !training, nil
	}
	return nil
}

// gradient is the gradient of an Op for one operand. It takes the Op's operands,
// and then the gradient of its result.
type gradient struct {
	signature
	of      *Op
	operand int
	alone   *standalone
}

func (g *gradient) String() string { return fmt.Sprintf("∂%s/∂%d", g.of.Name, g.operand) }

// DiffWRT lets Grad pass over the node on its way to another loss.
func (g *gradient) DiffWRT(inputs int) []bool { return slices.Repeat([]bool{true}, inputs) }

func (g *gradient) SymDiff(gorgonia.Nodes, *gorgonia.Node, *gorgonia.Node) (gorgonia.Nodes, error) {
	return nil, errors.New("gorgonia.Grad cannot differentiate a gradient of nn." + g.of.Name + "; name the outer loss with ddp.WithLoss")
}

// signature is the part of gorgonia.Op that follows from the operands and the result.
type signature struct {
	// serial is the op's whole hash, so that Gorgonia takes no two for one.
	serial uint32
	types  []hm.Type // of the operands, then the result
	dtype  tensor.Dtype
	shape  tensor.Shape
	shapes []tensor.Shape
}

var serials atomic.Uint32

func newSignature(result hm.Type, dtype tensor.Dtype, shape []int, operands gorgonia.Nodes) signature {
	s := signature{serial: serials.Add(1), dtype: dtype, shape: slices.Clone(shape)}
	for _, operand := range operands {
		s.types, s.shapes = append(s.types, operand.Type()), append(s.shapes, operand.Shape())
	}
	s.types = append(s.types, result)
	return s
}

// node goes round ApplyOp, whose inference has no form for an op with no operands.
func (s *signature) node(g *gorgonia.ExprGraph, op gorgonia.Op, operands gorgonia.Nodes) *gorgonia.Node {
	return gorgonia.NewUniqueNode(gorgonia.WithType(s.types[len(operands)]), gorgonia.WithOp(op),
		gorgonia.WithChildren(slices.Clone(operands)), gorgonia.In(g), gorgonia.WithShape(s.shape...))
}

func (s *signature) Arity() int { return len(s.shapes) }

func (s *signature) Type() hm.Type {
	if len(s.types) == 1 {
		return s.types[0]
	}
	return hm.NewFnType(s.types...)
}

func (s *signature) InferShape(...gorgonia.DimSizer) (tensor.Shape, error) {
	return s.shape.Clone(), nil
}
func (s *signature) ReturnsPtr() bool      { return false }
func (s *signature) CallsExtern() bool     { return false }
func (s *signature) OverwritesInput() int  { return -1 }
func (s *signature) Hashcode() uint32      { return s.serial }
func (s *signature) WriteHash(h hash.Hash) { _, _ = fmt.Fprint(h, "lockstep", s.serial) }
