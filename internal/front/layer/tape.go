package layer

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
	"github.com/lockstep/lockstep/internal/run/exec"
)

// Do runs the op on a tape.
func (op *Op) Do(inputs ...gorgonia.Value) (result gorgonia.Value, err error) {
	if op.alone == nil {
		op.alone, err = prepare(&op.signature, inputs, !op.evaluating, op.Build)
		if err != nil {
			return nil, fmt.Errorf("nn.%s: %w", op.Name, err)
		}
	}
	op.seed = rand.Uint64()
	return op.alone.run(&op.signature, inputs, op.seed)
}

// Do runs the op again with the same draws, and then its backward pass.
func (g *gradient) Do(inputs ...gorgonia.Value) (result gorgonia.Value, err error) {
	if g.alone == nil || g.alone.training == g.of.evaluating {
		g.alone, err = prepare(&g.signature, inputs, !g.of.evaluating, g.build)
		if err != nil {
			return nil, fmt.Errorf("the gradient of nn.%s: %w", g.of.Name, err)
		}
	}
	return g.alone.run(&g.signature, inputs, g.of.seed)
}

func (g *gradient) build(b *Builder, args []*ir.Node) *ir.Node {
	args, dy := args[:len(args)-1], args[len(args)-1]
	tap := b.Op(ir.Tap, args[g.operand].Shape, ir.Attrs{}, args[g.operand])
	args[g.operand] = tap
	y := g.of.Build(b, args)
	if dy.Count() == 1 {
		dy = b.Broadcast(b.Reshape(dy), y.Shape)
	}
	b.Op(ir.Loss, y.Shape, ir.Attrs{Index: ir.Trained}, y, b.Reshape(dy, y.Shape...))
	return b.Op(ir.GradOf, tap.Shape, ir.Attrs{}, tap)
}

// standalone is the program of one op.
type standalone struct {
	builder  *ir.Builder
	training bool
	program  program.Program
	inputs   []*ir.Port
	output   *ir.Port
	tables   map[*ir.Port]*tensor.Dense
}

func prepare(s *signature, inputs []gorgonia.Value, training bool, build func(*Builder, []*ir.Node) *ir.Node) (*standalone, error) {
	a := &standalone{builder: ir.NewBuilder(), training: training, tables: map[*ir.Port]*tensor.Dense{}}
	args := make([]*ir.Node, len(s.shapes))
	for i, shape := range s.shapes {
		dtype, err := values.Like(inputs[i]).Element()
		if err != nil {
			return nil, err
		}
		a.inputs = append(a.inputs, ir.NewPort(fmt.Sprint("operand ", i), dtype, shape...))
		args[i] = a.builder.Input(a.inputs[i])
	}
	result := build(&Builder{Builder: a.builder, Host: a, Training: training}, args)
	a.output = ir.NewPort("result", result.DType, s.shape...)
	a.builder.Store(a.output, result)
	var err error
	a.program, err = compile.Forward(a.builder.Graph(), compile.Settings{FuseAttention: true})
	return a, err
}

func (a *standalone) Table(name string, build func() *tensor.Dense) *ir.Node {
	value := build()
	dtype, _ := values.Like(value).Element() // the op that made the table has checked its type
	port := ir.NewPort(name, dtype, value.Shape()...)
	a.tables[port] = value
	return a.builder.Input(port)
}

func (a *standalone) CheckedIndices(name string, indices *ir.Node, r Range) *ir.Node {
	return r.Guard(a.builder, name, indices)
}

// run opens a device for this call alone, since an op is never closed.
func (a *standalone) run(s *signature, inputs []gorgonia.Value, seed uint64) (result gorgonia.Value, err error) {
	device := cpu.New(1)
	defer func() { err = errors.Join(err, device.Close()) }()
	device.Enter()
	defer device.Leave()
	executor := exec.New(device, exec.Groups{})
	defer executor.Release()
	executable, err := executor.Load(a.program, false)
	if err != nil {
		return nil, err
	}
	result, memory := values.Spec{Dtype: s.dtype, Shape: s.shape, Scalar: len(s.shape) == 0}.New()
	err = executor.Bind(a.output.Buffer, memory)
	for i, port := range a.inputs {
		if prim.Count(inputs[i].Shape()) != port.Buffer.Len || int(inputs[i].Dtype().Size()) != port.Buffer.DType.Size() {
			return nil, fmt.Errorf("operand %d has the shape %v, but its value is %v%v", i, s.shapes[i], inputs[i].Dtype(), inputs[i].Shape())
		}
		err = errors.Join(err, executor.Bind(port.Buffer, values.Flat(inputs[i])))
	}
	for port, value := range a.tables {
		err = errors.Join(err, executor.Bind(port.Buffer, values.Flat(value)))
	}
	if err != nil {
		return nil, err
	}
	return result, executable.Run(&program.Step{Seed: seed}, exec.Kind{}, nil)
}
