package importer

import (
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"gorgonia.org/gorgonia"
)

// foreignOp runs and differentiates an op through its own Do and SymDiff.
type foreignOp struct {
	model  *Model
	op     gorgonia.Op
	inputs []values.Spec
	output values.Spec
}

// Fallbacks names each node that the first import left to its op's own Do,
// those that SymDiff has made since included.
func (m *Model) Fallbacks() []string { return m.fallbacks }

func (im *importer) fallback(op operation) *ir.Node {
	im.model.keepsState = true
	if im.model.imports == 1 {
		name := operationName(op.node)
		if name == inspect.KindForeign {
			name = op.node.Op().String()
		}
		im.model.fallbacks = append(im.model.fallbacks, name)
	}
	f := &foreignOp{model: im.model, op: op.node.Op(), output: values.SpecOf(op.node)}
	flows := make([]bool, len(op.args))
	for i, child := range inspect.Children(op.node) {
		f.inputs, flows[i] = append(f.inputs, values.SpecOf(child)), true
	}
	// An op that does not say is taken to need a gradient, which is then an
	// error: a zero would be silently wrong.
	if differentiable, ok := f.op.(gorgonia.SDOp); ok {
		clear(flows)
		copy(flows, differentiable.DiffWRT(len(flows)))
	}
	host := &ir.HostOp{Run: f.run, Flows: flows, Grad: f.grad}
	return im.Add(ir.Node{Op: ir.Host, DType: op.dtype, Shape: op.shape, Args: op.args, Attrs: ir.Attrs{Host: host}})
}

// guard names the op in its error, or in its panic.
func (f *foreignOp) guard(method string, err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("panic: %v", cause)
	}
	if *err != nil {
		*err = fmt.Errorf("%s of the op %v: %w", method, f.op, *err)
	}
}

// run gives Do copies, since ops overwrite, transpose and keep their inputs.
func (f *foreignOp) run(in, out [][]byte) (err error) {
	defer f.guard("Do", &err)
	inputs := make([]gorgonia.Value, len(in))
	for i, spec := range f.inputs {
		var memory []byte
		inputs[i], memory = spec.New()
		copy(memory, in[i])
	}
	result, err := f.op.Do(inputs...)
	if err != nil {
		return err
	}
	if result == nil {
		return errors.New("it returned no value")
	}
	spec := f.output
	if prim.Count(result.Shape()) == prim.Count(spec.Shape) {
		spec.Shape = result.Shape()
	}
	if err := spec.Check(result); err != nil {
		return fmt.Errorf("its node %w", err)
	}
	values.Read(out[0], result)
	return nil
}

// grad has SymDiff build the gradients on a scratch graph, and imports them.
func (f *foreignOp) grad(b *ir.Builder, n, dy *ir.Node, wanted []bool) (grads []*ir.Node, err error) {
	defer f.guard("SymDiff", &err)
	op, ok := f.op.(gorgonia.SDOp)
	if !ok {
		return nil, errors.New("it has no such method, but a parameter's gradient passes through it")
	}
	scratch, im := gorgonia.NewGraph(), f.model.newImporter(b)
	standIn := func(spec values.Spec, value *ir.Node) *gorgonia.Node {
		name := gorgonia.WithName(fmt.Sprint("operand ", len(im.imported)))
		var node *gorgonia.Node
		if spec.Scalar {
			node = gorgonia.NewScalar(scratch, spec.Dtype, name)
		} else {
			node = gorgonia.NewTensor(scratch, spec.Dtype, len(spec.Shape), gorgonia.WithShape(spec.Shape.Clone()...), name)
		}
		im.imported[node] = value
		return node
	}
	inputs := make(gorgonia.Nodes, len(f.inputs))
	for i, spec := range f.inputs {
		inputs[i] = standIn(spec, n.Args[i])
	}
	output, err := gorgonia.ApplyOp(op, inputs...)
	if err != nil {
		return nil, err
	}
	im.imported[output] = n
	built, err := op.SymDiff(inputs, output, standIn(f.output, dy))
	if err != nil {
		return nil, err
	}
	grads = make([]*ir.Node, len(inputs))
	for i, arg := range n.Args {
		if !wanted[i] {
			continue
		}
		if i >= len(built) || built[i] == nil {
			return nil, fmt.Errorf("it gave no gradient for operand %d", i)
		}
		if grads[i], err = im.value(built[i]); err != nil {
			return nil, err
		}
		grads[i] = im.fit(grads[i], arg.Shape)
		if grads[i].Count() != arg.Count() || grads[i].DType != arg.DType {
			return nil, fmt.Errorf("operand %d is %v%v but its gradient is %v%v", i, arg.DType, arg.Shape, grads[i].DType, grads[i].Shape)
		}
	}
	return grads, nil
}
