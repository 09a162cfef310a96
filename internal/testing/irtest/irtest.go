// Package irtest builds IR graphs with seeded values and runs their programs on
// the CPU, for the compiler's tests.
package irtest

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/compile/arena"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
	"github.com/lockstep/lockstep/internal/run/device/cpu"
)

// Model is a graph under construction, with the values of its inputs.
type Model struct {
	*ir.Builder
	DType prim.DType
	// Weights are the trained ports, and Outputs the stored ones.
	Weights, Outputs []*ir.Port
	Values           map[*program.Buffer][]float64
	random           *rand.Rand
}

// New starts a model. Models that ask for the same inputs get the same values.
func New(dtype prim.DType) *Model {
	return &Model{Builder: ir.NewBuilder(), DType: dtype, Values: map[*program.Buffer][]float64{}, random: rand.New(rand.NewPCG(1, 2))}
}

// Given is an input with the values that a function gives, by row-major index.
func (m *Model) Given(dtype prim.DType, value func(i int) float64, shape ...int) *ir.Node {
	port := ir.NewPort(fmt.Sprint("in", len(m.Values)), dtype, shape...)
	values := make([]float64, port.Buffer.Len)
	for i := range values {
		values[i] = value(i)
	}
	m.Values[port.Buffer] = values
	return m.Input(port)
}

// Data is an input with normally distributed values.
func (m *Model) Data(shape ...int) *ir.Node {
	return m.Given(m.DType, func(int) float64 { return m.random.NormFloat64() }, shape...)
}

// Ints is an Int64 vector.
func (m *Model) Ints(values ...int) *ir.Node {
	return m.Given(prim.Int64, func(i int) float64 { return float64(values[i]) }, len(values))
}

// Weight is Data that is trained.
func (m *Model) Weight(shape ...int) *ir.Node { return m.Trained(m.Data(shape...)) }

// Trained makes an input a parameter.
func (m *Model) Trained(input *ir.Node) *ir.Node {
	buffer := input.Port.Buffer
	input.Port.Gradient = &program.Buffer{Name: "∇" + buffer.Name, DType: m.DType, Len: buffer.Len, Class: program.State}
	m.Weights = append(m.Weights, input.Port)
	return input
}

// Output stores a value.
func (m *Model) Output(y *ir.Node) {
	m.Outputs = append(m.Outputs, ir.NewPort(fmt.Sprint("out", len(m.Outputs)), y.DType, y.Shape...))
	m.Store(m.Outputs[len(m.Outputs)-1], y)
}

// Train stores y, and then a loss that weighs each of its elements differently.
func (m *Model) Train(y *ir.Node) {
	m.Output(y)
	weights := m.Given(m.DType, func(i int) float64 { return math.Sin(float64(3*i + 1)) }, y.Shape...)
	loss := m.Reshape(m.Reduce(ir.Sum, m.Mul(y, weights), ir.Axes(len(y.Shape))...))
	m.Output(loss)
	m.Op(ir.Loss, nil, ir.Attrs{}, loss, m.Fill(loss, 1))
}

// Run returns the outputs and then the weights' gradients. Temporaries share an
// arena, as in a machine.
func (m *Model) Run(tb testing.TB, p program.Program) [][]float64 {
	tb.Helper()
	dev := cpu.New(1)
	defer func() { _ = dev.Close() }()
	offsets, size := arena.Place(p)
	temporaries, blocks := &device.Block{Host: prim.Bytes(slices.Repeat([]int64{-1}, size/8+1))}, map[*program.Buffer]*device.Block{}
	blockOf := func(buffer *program.Buffer) *device.Block {
		if buffer.Class == program.Temp {
			return temporaries
		}
		if blocks[buffer] == nil {
			blocks[buffer] = m.load(buffer)
		}
		return blocks[buffer]
	}
	for _, in := range p {
		var args []*device.Arg
		for o := range in.Operands() {
			args = append(args, &device.Arg{Block: blockOf(o.Buffer), Offset: offsets[o.Buffer] + o.Offset*o.DType().Size()})
		}
		kernel, err := dev.Compile(in, args)
		if err != nil {
			tb.Fatal(err)
		}
		kernel.Launch(&program.Step{Seed: 7})
	}
	var results [][]float64
	read := func(buffer *program.Buffer) {
		values := make([]float64, buffer.Len)
		for i := range values {
			values[i] = buffer.DType.Get(blockOf(buffer).Host, i)
		}
		results = append(results, values)
	}
	for _, port := range m.Outputs {
		read(port.Buffer)
	}
	for _, port := range m.Weights {
		read(port.Gradient)
	}
	return results
}

func (m *Model) load(buffer *program.Buffer) *device.Block {
	words := make([]int64, buffer.Len)
	for i, value := range m.Values[buffer] {
		if buffer.DType == prim.Int64 {
			words[i] = int64(value)
		} else {
			buffer.DType.Set(prim.Bytes(words), i, value)
		}
	}
	return &device.Block{Host: prim.Bytes(words)}
}

// Compare returns an error unless each list is within a share of the size of its
// wanted values, or of 1 if that is larger. NaN is near nothing.
func Compare(got, want [][]float64, tolerance float64) error {
	if len(got) != len(want) {
		return fmt.Errorf("got %d results, want %d", len(got), len(want))
	}
	for i := range want {
		size := max(1, slices.Max(want[i]), -slices.Min(want[i]))
		for j, x := range want[i] {
			if !(math.Abs(got[i][j]-x) <= tolerance*size) {
				return fmt.Errorf("element %d of result %d is %g, want %g", j, i, got[i][j], x)
			}
		}
	}
	return nil
}
