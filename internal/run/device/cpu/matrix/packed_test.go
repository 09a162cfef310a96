package matrix

import (
	"bytes"
	"slices"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// layer is x×Wᵀ or x×W with a constant W.
func (d dice) layer(m, k, n int, transposed bool) *problem {
	p := d.matMul(m, k, n)
	p.in[0], p.in[1], p.constant = d.scattered([]int{m, k}, 1, 0), d.scattered([]int{k, n}, 1, 0), true
	if transposed {
		p.in[1] = d.scattered([]int{k, n}, 0, 1)
	}
	return p
}

func TestConstantWeightsAndFewRows(t *testing.T) {
	verify(t, draw(60, func(d dice) *problem {
		m := d.oneOf(1, d.between(1, 5), d.between(5, 20), 150)
		return d.layer(m, d.oneOf(d.between(1, 70), 64, d.between(500, 600)), d.between(1, 6000/(m+20)), d.coin())
	})...)
}

func (d dice) panels(m, k, count int) *problem {
	p := d.matMul(m, k, 32, count)
	p.in[0], p.in[1] = d.scattered([]int{count, m, k}, 2, 1), d.contiguous(count, k, 32)
	return p
}

func TestOneMatrixByManyPanels(t *testing.T) {
	verify(t, draw(20, func(d dice) *problem {
		return d.panels(d.between(1, 33), d.oneOf(d.between(1, 70), 600), d.between(2, 5))
	})...)
}

func (d dice) constantConv(op program.Op, g geometry) *problem {
	p := d.anyConv(op, g)
	p.constant = true
	return p
}

func TestConstantFilters(t *testing.T) {
	eachOp(t, []program.Op{program.Conv, program.ConvImageGrad}, func(t *testing.T, op program.Op) {
		problems := draw(20, func(d dice) *problem { return d.constantConv(op, d.geometry()) })
		verify(t, append(problems, newDice(0).constantConv(op, same3x3(4, 8, 16, 20)))...)
	})
}

func TestGoroutinesShareOnePackedCopy(t *testing.T) {
	d := newDice(1)
	shareOneCopy(t, d.layer(9, 70, 100, true))
	shareOneCopy(t, d.constantConv(program.Conv, same3x3(1, 5, 3, 4)))
	shareOneCopy(t, d.constantConv(program.Conv, same3x3(4, 8, 16, 16)))
}

func shareOneCopy(t *testing.T, p *problem) {
	t.Helper()
	weights := new(PackedWeights)
	instr, shared := p.typed(prim.Float32)
	p.bind(t, prim.Float32, shared)
	results := make([][]byte, 4)
	run := func(i int) {
		pool, args := workers.New(1), slices.Clone(shared)
		defer pool.Close()
		out := *args[len(args)-1]
		results[i] = slices.Clone(out.Block.Host)
		args[len(args)-1] = &device.Arg{Block: &device.Block{Host: results[i]}, Offset: out.Offset}
		kernel, err := CompileSharing(instr, args, pool, isa.Active(), weights)
		if err != nil {
			t.Error(err)
			return
		}
		kernel.Launch(&program.Step{})
	}
	var group sync.WaitGroup
	for i := range 3 {
		group.Go(func() { run(i) })
	}
	group.Wait()
	clear(shared[1].Block.Host) // only the copy is read from now on
	run(3)
	if len(weights.entries) != 1 || len(slices.CompactFunc(results, bytes.Equal)) != 1 {
		t.Errorf("%d copies, or the results differ", len(weights.entries))
	}
}
