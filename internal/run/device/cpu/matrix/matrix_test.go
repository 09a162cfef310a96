package matrix

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

func (p *problem) compile(tb testing.TB, dtype prim.DType, pool *workers.Pool, level isa.Level) (device.Kernel, []*device.Arg) {
	instr, args := p.typed(dtype)
	kernel, err := CompileSharing(instr, args, pool, level, new(PackedWeights))
	if err != nil {
		tb.Fatal(err)
	}
	p.bind(tb, dtype, args)
	return kernel, args
}

// everyOp returns a problem for each kind of kernel.
func everyOp() []*problem {
	d := newDice(7)
	problems := []*problem{d.matMul(70, 90, 60), d.matMul(5, 6, 7, 3), d.layer(1, 90, 70, true), d.layer(9, 90, 70, true), d.panels(9, 20, 3)}
	for _, op := range convolutions {
		problems = append(problems, d.anyConv(op, d.geometry()), d.anyConv(op, same3x3(4, 8, 32, 32)))
	}
	problems = append(problems, d.constantConv(program.Conv, d.geometry()), d.constantConv(program.Conv, same3x3(4, 8, 32, 32)))
	for _, op := range poolings {
		problems = append(problems, d.pooling(op, d.poolingGeometry()))
	}
	for _, op := range attentions {
		problems = append(problems, d.attention(op, headShape{2, 2, 20, 20, 8, 8}, causal),
			d.attentionWith(op, headShape{2, 2, 20, 20, 8, 8}, extras{1, true, 2, 0.5}, causal, causal))
	}
	for _, op := range depthwises {
		problems = append(problems, d.depthwise(op, d.geometry()))
	}
	return problems
}

func TestLaunchAllocatesNothing(t *testing.T) {
	skipIfShort(t)
	pool := workers.New(2)
	defer pool.Close()
	for _, level := range isa.Available() {
		for _, p := range everyOp() {
			kernel, _ := p.compile(t, prim.Float32, pool, level)
			step := &program.Step{}
			allocations := 1.0
			for try := 0; allocations > 0 && try < 3; try++ { // a pool's threads may still be starting, and they count too
				allocations = testing.AllocsPerRun(3, func() { kernel.Launch(step) })
			}
			if allocations > 0 {
				t.Errorf("%v %v: %v allocations", level, p, allocations)
			}
		}
	}
}

func TestLaunchReadsAddressesAnew(t *testing.T) {
	skipIfShort(t)
	pool := workers.New(1)
	defer pool.Close()
	for _, p := range everyOp() {
		kernel, args := p.compile(t, prim.Float32, pool, isa.Active())
		step := &program.Step{Accumulate: p.accumulate}
		kernel.Launch(step)
		first := snapshot(args)
		for _, arg := range args {
			clear(arg.Block.Host)
		}
		p.bind(t, prim.Float32, args)
		kernel.Launch(step)
		if !slices.EqualFunc(first, snapshot(args), bytes.Equal) {
			t.Errorf("%v: other memory gives another result", p)
		}
	}
}

func TestCompileRefusesBrokenInstructions(t *testing.T) {
	d := newDice(0)
	product := &problem{instr: program.Instr{Op: program.MatMul}, in: []tensor{d.contiguous(2, 3), d.contiguous(3, 4)}, out: []tensor{d.contiguous(2, 4)}}
	conv, pooling := d.conv(program.Conv, same3x3(1, 4, 2, 3)), d.pooling(program.MaxPool, same3x3(1, 4, 2, 2))
	for _, c := range []struct {
		problem *problem
		damage  func(*program.Instr)
		want    string
	}{
		{product, func(i *program.Instr) { i.Op = program.Gather }, "not a matrix op"},
		{product, func(i *program.Instr) { i.In = i.In[:1] }, "1 inputs"},
		{product, func(i *program.Instr) { i.In[1].Buffer.DType = prim.Int64 }, "operand 1 is i64"},
		{product, func(i *program.Instr) { i.In[1].Shape = []int{2, 4} }, "operand 1 has the shape [2 4]"},
		{product, func(i *program.Instr) { i.In[0].Shape = []int{0, 3} }, "operand 0 has the shape [0 3]"},
		{product, func(i *program.Instr) { i.In[0].Strides = []int{6, 2} }, "strides [6 2]"},
		{product, func(i *program.Instr) { i.Out[0].Strides = []int{1, 2} }, "strides [1 2]"},
		{product, func(i *program.Instr) { i.ReLU, i.Out[0].Mode = true, program.Add }, "only be overwritten"},
		{conv, func(i *program.Instr) { i.Window.Size[0] = 2 }, "operand 1 has the shape"},
		{conv, func(i *program.Instr) { i.Window.Stride[1] = 0 }, "at least 1"},
		{conv, func(i *program.Instr) { i.In[0].Strides = []int{32, 1, 4, 16} }, "strides"},
		{pooling, func(i *program.Instr) { i.Window.Pad[0] = 3 }, "only padding"},
	} {
		instr, args := c.problem.typed(prim.Float32)
		instr.Label = "layer"
		c.damage(instr)
		if _, err := Compile(instr, args, nil, isa.Portable); err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), "layer") {
			t.Errorf("got %v, want an error about %q", err, c.want)
		}
	}
}
