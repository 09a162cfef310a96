package importer

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"gorgonia.org/gorgonia"
)

// Import builds the forward graph with its Loss and Store effects. For
// evaluation there is no loss, and BatchNorm and dropout are not training.
func (m *Model) Import(evaluate bool) (*ir.Graph, error) {
	im := m.newImporter(ir.NewBuilder())
	im.evaluate = evaluate
	m.imports++
	wanted := m.forward
	if evaluate {
		wanted = nil
		for _, result := range m.Results {
			if !result.NeedsBackward {
				wanted = append(wanted, result.Node)
			}
		}
		wanted = inspect.Ancestors(wanted...)
	}
	for _, n := range wanted {
		if of := m.gradients[n]; of != nil {
			im.tapped[of] = true
		}
	}
	for _, n := range wanted {
		if _, err := im.value(n); err != nil {
			return nil, err
		}
	}
	for _, result := range m.Results {
		if value := im.imported[result.Node]; value != nil {
			im.Origin = value.Origin
			im.Store(result.Port, value)
		}
	}
	if evaluate {
		return im.Graph(), nil
	}
	im.Origin.Block = 0
	err := im.mark(m.objectives, ir.Trained)
	if len(im.tapped) > 0 {
		err = cmp.Or(err, m.innerErr, im.mark(m.inner, ir.Inner))
	}
	return im.Graph(), err
}

type importer struct {
	*ir.Builder
	model    *Model
	evaluate bool
	imported map[*gorgonia.Node]*ir.Node
	tapped   map[*gorgonia.Node]bool
	built    *layer.Builder // made on first need
}

func (m *Model) newImporter(b *ir.Builder) *importer {
	return &importer{Builder: b, model: m, imported: map[*gorgonia.Node]*ir.Node{}, tapped: map[*gorgonia.Node]bool{}}
}

// mark adds a Loss effect for each objective.
func (im *importer) mark(objectives []objective, role int) error {
	for _, o := range objectives {
		loss := im.imported[o.node]
		if !loss.DType.IsFloat() {
			return fmt.Errorf("the loss %q is %v, not a float", o.node.Name(), o.node.Dtype())
		}
		seed := im.Fill(loss, 1)
		if o.seed != nil {
			seed = im.fit(im.imported[o.seed], loss.Shape)
		}
		if im.model.Config.Weighted && role == ir.Trained {
			seed = im.Mul(seed, im.Input(im.model.Weight))
		}
		if err := cmp.Or(seed.Verify(), im.Op(ir.Loss, loss.Shape, ir.Attrs{Index: role}, loss, seed).Verify()); err != nil {
			return fmt.Errorf("the gradient given for %q: %w", o.node.Name(), err)
		}
	}
	return nil
}

// value imports a node, after whatever it depends on.
func (im *importer) value(n *gorgonia.Node) (*ir.Node, error) {
	if value, seen := im.imported[n]; seen {
		if value == nil {
			return nil, fmt.Errorf("%s depends on itself: Gorgonia reused a node that Log(1+x) or Log(1-x) had freed", n.Name())
		}
		return value, nil
	}
	im.imported[n] = nil
	children := inspect.Children(n)
	if of := im.model.gradients[n]; of != nil {
		children = gorgonia.Nodes{of}
	}
	args := make([]*ir.Node, len(children))
	for i, child := range children {
		var err error
		if args[i], err = im.value(child); err != nil {
			return nil, err
		}
	}
	if !im.Origin.Backward {
		im.Origin.Label, im.Origin.Block = label(n, args), im.model.blockOf(n)
	}
	value, err := im.convert(n, args)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", n.Name(), err)
	}
	if im.tapped[n] {
		value = im.Op(ir.Tap, value.Shape, ir.Attrs{Index: int(n.ID())}, value)
	}
	im.imported[n] = value
	return value, nil
}

// label names a node after the parameter that it uses, or else as its first operand is.
func label(n *gorgonia.Node, args []*ir.Node) string {
	for _, arg := range args {
		for arg.Op.IsView() {
			arg = arg.Args[0]
		}
		if arg.Op == ir.Input && arg.Port.Gradient != nil {
			return arg.Port.Buffer.Name
		}
	}
	for _, arg := range args {
		if arg.Op != ir.Const {
			return arg.Label
		}
	}
	if inspect.Kind(n) == inspect.KindInput {
		return n.Name()
	}
	return operationName(n)
}

// convert builds one node, in the shape that Gorgonia gave it.
func (im *importer) convert(n *gorgonia.Node, args []*ir.Node) (*ir.Node, error) {
	spec := values.SpecOf(n)
	dtype, err := spec.Element()
	if err != nil {
		return nil, err
	}
	op := operation{node: n, args: args, dtype: dtype, shape: spec.Shape}
	var value *ir.Node
	switch kind := inspect.Kind(n); {
	case im.model.mixedUp[n]:
		return nil, errors.New("this one gradient node stands for two parts of a Concat, since Gorgonia merges slices " +
			"whose bounds differ by a multiple of 256; take gradients from the parameters' Grad")
	case im.model.gradients[n] != nil:
		value = im.gradientOf(im.model.gradients[n], args[0])
	case kind == inspect.KindScalarConstant && dtype.IsFloat():
		memory, _ := values.Memory(n.Value())
		value = im.Const(dtype, dtype.Get(memory, 0))
	case inspect.IsLeaf(n):
		leaf, err := im.model.leaf(n)
		if err != nil {
			return nil, err
		}
		value = im.input(leaf)
	default:
		if value, err = im.operation(op); err != nil {
			return nil, err
		}
	}
	if value.Count() != prim.Count(op.shape) {
		return nil, fmt.Errorf("its operands give it the shape %v, but Gorgonia inferred %v", value.Shape, spec.Shape)
	}
	return im.Reshape(value, op.shape...), nil
}

// gradientOf averages a synchronised parameter's gradient, so that a program
// that updates weights from gradient nodes keeps its replicas alike.
func (im *importer) gradientOf(n *gorgonia.Node, tap *ir.Node) *ir.Node {
	gradient := im.Op(ir.GradOf, tap.Shape, ir.Attrs{}, tap)
	leaf := im.model.leaves[n]
	if leaf != nil && leaf.Port.Gradient != nil && !leaf.Ignored && im.model.inner == nil && im.model.Config.Replicas > 1 {
		return im.AllReduce(gradient, ir.Exchange{Scope: program.Replicas, Mean: true, Deferred: true})
	}
	return gradient
}

// fit gives x a shape that Gorgonia takes to be the same, or broadcasts a scalar.
func (im *importer) fit(x *ir.Node, shape []int) *ir.Node {
	switch x.Count() {
	case prim.Count(shape):
		return im.Reshape(x, shape...)
	case 1:
		return im.Broadcast(im.Reshape(x), shape)
	}
	return x
}

// operationName tells one kind of operation from another, whatever its shapes.
func operationName(n *gorgonia.Node) string {
	kind := inspect.Kind(n)
	if kind == inspect.KindUnary || kind == inspect.KindBinary {
		name, _, _ := strings.Cut(n.Op().String(), " ")
		return name
	}
	if op, ok := n.Op().(*layer.Op); ok {
		return op.Name
	}
	return kind
}
