package matrix

import (
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/kernels/workers"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

func referenceMatMul(p *problem) [][]sum {
	a, b, rank := p.in[0], p.in[1], len(p.in[0].shape)
	m, k, n := a.shape[rank-2], a.shape[rank-1], b.shape[rank-1]
	out := make([]sum, len(p.out[0].values))
	for row := range len(out) / n {
		for l := range k {
			for col, weight := range b.values[(row/m*k+l)*n:][:n] {
				out[row*n+col].add(a.values[row*k+l] * weight)
			}
		}
	}
	return p.epilogue(out)
}

// epilogue applies the mode, the bias and ReLU.
func (p *problem) epilogue(out []sum) [][]sum {
	for i := range out {
		if p.adds() {
			out[i].add(p.out[0].values[i])
		}
		if len(p.in) > 2 {
			out[i].add(p.in[2].values[i%len(p.in[2].values)])
		}
		if p.instr.ReLU {
			out[i].value = prim.ReLU.Eval(out[i].value, 0)
		}
	}
	return [][]sum{out}
}

func (d dice) biasAndReLU(p *problem, n int) {
	p.instr.ReLU = d.coin()
	if d.coin() {
		p.in = append(p.in, d.contiguous(n))
	}
}

// matMul draws the layouts and the epilogue of a product.
func (d dice) matMul(m, k, n int, batch ...int) *problem {
	operand := func(rows, cols int, input bool) tensor {
		order := []int{len(batch) + 1, len(batch)}
		if input && d.coin() {
			slices.Reverse(order)
		}
		for _, axis := range d.Perm(len(batch)) {
			if !input || d.IntN(4) > 0 {
				order = slices.Insert(order, d.between(1, len(order)), axis)
			}
		}
		return d.scattered(append(slices.Clone(batch), rows, cols), order...)
	}
	p := &problem{
		instr: program.Instr{Op: program.MatMul}, reference: referenceMatMul,
		in: []tensor{operand(m, k, true), operand(k, n, true)}, out: []tensor{operand(m, n, false)},
	}
	if d.coin() {
		d.anyMode(p)
	} else {
		d.biasAndReLU(p, n)
	}
	return p
}

func TestMatMulOddSizes(t *testing.T) {
	verify(t, draw(300, func(d dice) *problem {
		size := func() int { return d.oneOf(1, d.between(2, 12), d.between(1, 70), 16*d.between(1, 4)) }
		return d.matMul(size(), size(), size(), []int{d.between(1, 3), d.between(1, 2)}[:d.IntN(3)]...)
	})...)
}

func TestMatMulAcrossBlocks(t *testing.T) {
	skipIfShort(t)
	shapes := [][3]int{
		{1500, 40, 19}, {13, 530, 600}, {130, 300, 70}, {1, 700, 800}, {3, 260, 512}, {900, 600, 1},
		{128, 1024, 10}, {700, 1, 650}, {2000, 9, 32}, {4, 20000, 5}, {61, 257, 401},
	}
	verify(t, draw(5*len(shapes), func(d dice) *problem {
		shape := shapes[0]
		shapes = append(shapes[1:], shape)
		return d.matMul(shape[0], shape[1], shape[2])
	})...)
}

func TestMatMulOfMostlyZeros(t *testing.T) {
	verify(t, draw(40, func(d dice) *problem {
		p := d.matMul(d.oneOf(d.between(32, 50), d.between(32, 50), 259), d.oneOf(32, d.between(33, 110), 97), d.oneOf(256, 512, d.between(257, 530)))
		tenths := d.oneOf(0, 2, 4, 6)
		for i := range p.in[0].values {
			if d.IntN(10) >= tenths {
				p.in[0].values[i] *= 0 // keeps its sign, as a ReLU's zeros do
			}
		}
		return p
	})...)
}

// These are large enough for each thread's share to be cut into slices, which reuse the copy of the left operand.
func TestMatMulInSlices(t *testing.T) {
	verify(t, draw(12, func(d dice) *problem {
		return d.matMul(d.between(100, 200), d.oneOf(d.between(90, 130), 300), d.between(400, 500))
	})...)
}

func TestMatMulBatchesOnThreads(t *testing.T) {
	verify(t, draw(10, func(d dice) *problem { return d.matMul(d.between(40, 50), 70, 50, d.between(2, 3), d.between(1, 2)) })...)
}

// spoil puts one NaN into each input.
func (d dice) spoil(p *problem) *problem {
	for _, in := range p.in {
		if !slices.Contains(in.strides, 0) {
			in.values[d.IntN(len(in.values))] = math.NaN()
		}
	}
	return p
}

func TestMatMulPassesNaNOn(t *testing.T) {
	verify(t, draw(30, func(d dice) *problem { return d.spoil(d.matMul(d.between(2, 20), d.between(2, 20), d.between(2, 40))) })...)
}

func TestReLUKeepsTheSlopeInTheSign(t *testing.T) {
	inputs := []float64{-3, 0, math.Copysign(0, -1), 2, math.Inf(-1), math.Inf(1), math.NaN(), -math.NaN(), -1e-30}
	d := newDice(0)
	p := &problem{
		instr: program.Instr{Op: program.MatMul, ReLU: true},
		in:    []tensor{d.contiguous(1, 1), d.contiguous(1, len(inputs))}, out: []tensor{d.contiguous(1, len(inputs))},
	}
	p.in[0].values, p.in[1].values = []float64{1}, inputs
	pool := workers.New(1)
	defer pool.Close()
	for _, level := range isa.Available() {
		for _, dtype := range []prim.DType{prim.Float32, prim.Float64} {
			kernel, args := p.compile(t, dtype, pool, level)
			kernel.Launch(&program.Step{})
			for i, x := range inputs {
				got, want := dtype.Get(args[2].Block.Host, guardElements+i), prim.ReLU.Eval(x, 0)
				if math.Signbit(got) != math.Signbit(want) || got != want && !math.IsNaN(got+want) || math.IsNaN(got) != math.IsNaN(want) {
					t.Errorf("%v %v: ReLU(%g) is %g, want %g", level, dtype, x, got, want)
				}
			}
		}
	}
}
