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

// geometry is a window that slides over a batch of images.
type geometry struct {
	window                    prim.Window
	images, channels, filters int
	in, out                   [2]int
}

func same3x3(images, size, channels, filters int) geometry {
	ones := [2]int{1, 1}
	return geometry{prim.Window{Size: [2]int{3, 3}, Stride: ones, Pad: ones, Dilation: ones}, images, channels, filters, [2]int{size, size}, [2]int{size, size}}
}

// eachTap visits, row by row, the taps of every window that fall inside the image.
func (g geometry) eachTap(visit func(pixel, result, tap int)) {
	w := g.window
	for result := range g.images * g.out[0] * g.out[1] {
		for tap := range w.Size[0] * w.Size[1] {
			y := result/g.out[1]%g.out[0]*w.Stride[0] - w.Pad[0] + tap/w.Size[1]*w.Dilation[0]
			x := result%g.out[1]*w.Stride[1] - w.Pad[1] + tap%w.Size[1]*w.Dilation[1]
			if y >= 0 && y < g.in[0] && x >= 0 && x < g.in[1] {
				visit((result/(g.out[0]*g.out[1])*g.in[0]+y)*g.in[1]+x, result, tap)
			}
		}
	}
}

var convolutions = []program.Op{program.Conv, program.ConvImageGrad, program.ConvFilterGrad}

// conv makes one of the three convolutions. Each sums the products of two of
// the image, the filter and the result into the third.
func (d dice) conv(op program.Op, g geometry) *problem {
	taps := g.window.Size[0] * g.window.Size[1]
	tensors := [3]tensor{
		d.contiguous(g.images, g.in[0], g.in[1], g.channels),
		d.contiguous(g.filters, g.channels, g.window.Size[0], g.window.Size[1]),
		d.contiguous(g.images, g.out[0], g.out[1], g.filters),
	}
	roles := map[program.Op][3]int{program.Conv: {0, 1, 2}, program.ConvImageGrad: {2, 1, 0}, program.ConvFilterGrad: {0, 2, 1}}[op]
	p := &problem{
		instr: program.Instr{Op: op, Window: g.window},
		in:    []tensor{tensors[roles[0]], tensors[roles[1]]}, out: []tensor{tensors[roles[2]]},
	}
	p.reference = func(p *problem) [][]sum {
		out := make([]sum, len(p.out[0].values))
		g.eachTap(func(pixel, result, tap int) {
			for f := range g.filters {
				for c := range g.channels {
					at := [3]int{pixel*g.channels + c, (f*g.channels+c)*taps + tap, result*g.filters + f}
					out[at[roles[2]]].add(p.in[0].values[at[roles[0]]] * p.in[1].values[at[roles[1]]])
				}
			}
		})
		return p.epilogue(out)
	}
	return p
}

// anyConv draws the epilogue too.
func (d dice) anyConv(op program.Op, g geometry) *problem {
	p := d.conv(op, g)
	switch op {
	case program.Conv:
		d.biasAndReLU(p, g.filters)
	case program.ConvFilterGrad:
		d.anyMode(p)
	}
	return p
}

// geometry draws a window whose last positions may stop short of the image's end, or pass it.
func (d dice) geometry() geometry {
	g := geometry{images: d.between(1, 4), channels: d.oneOf(1, 3, d.between(1, 20)), filters: d.oneOf(1, 16, d.between(1, 36))}
	w := &g.window
	for axis := range 2 {
		w.Size[axis], w.Stride[axis] = d.oneOf(1, 2, 3, 3, 5), d.oneOf(1, 1, 2, 3, 4)
		w.Pad[axis], w.Dilation[axis] = d.oneOf(0, 1, 1, 2, 4), d.oneOf(1, 1, 2, 3)
		g.in[axis] = d.between(1, 13)
		fitting := (g.in[axis]+2*w.Pad[axis]-(w.Size[axis]-1)*w.Dilation[axis]-1)/w.Stride[axis] + 1
		g.out[axis] = max(fitting+d.oneOf(0, 0, -1, 2), 1)
	}
	return g
}

func eachOp(t *testing.T, ops []program.Op, test func(t *testing.T, op program.Op)) {
	for _, op := range ops {
		t.Run(op.String(), func(t *testing.T) { test(t, op) })
	}
}

func TestConvAnyWindow(t *testing.T) {
	eachOp(t, convolutions, func(t *testing.T, op program.Op) {
		verify(t, draw(120, func(d dice) *problem { return d.anyConv(op, d.geometry()) })...)
	})
}

func TestConvAcrossBands(t *testing.T) {
	skipIfShort(t)
	strided, wide, pointwise := same3x3(3, 40, 18, 20), same3x3(2, 3, 2, 9), same3x3(11, 7, 70, 80)
	strided.window.Stride, strided.out = [2]int{2, 2}, [2]int{20, 20}
	wide.in[1], wide.out[1] = 600, 600
	pointwise.window.Size, pointwise.window.Pad = [2]int{1, 1}, [2]int{}
	wideTiles := same3x3(1, 4, 16, 17)
	wideTiles.in[1], wideTiles.out[1] = 301, 301
	deep := same3x3(2, 5, 70, 200)
	deep.window.Dilation = [2]int{2, 1}
	eachOp(t, convolutions, func(t *testing.T, op program.Op) {
		var problems []*problem
		for i, g := range []geometry{same3x3(5, 28, 1, 32), same3x3(3, 32, 3, 16), same3x3(3, 14, 32, 64), strided, wide, pointwise, deep, wideTiles, same3x3(4, 7, 130, 70), same3x3(11, 7, 130, 70), same3x3(6, 30, 16, 20), same3x3(4, 13, 8, 11)} {
			problems = append(problems, newDice(uint64(i)).anyConv(op, g))
		}
		verify(t, problems...)
	})
}

// plain3x3 draws a convolution that Winograd's form is used for.
func (d dice) plain3x3() geometry {
	g := same3x3(d.between(1, 3), 0, d.oneOf(16, d.between(16, 40)), d.oneOf(16, d.between(16, 50)))
	for axis := range 2 {
		g.window.Pad[axis], g.in[axis] = d.oneOf(0, 1, 1, 2, 3), d.between(7, 21)
		g.out[axis] = g.in[axis] + 2*g.window.Pad[axis] - 2 + d.oneOf(0, 0, -1, 1)
	}
	g.images = max(g.images, prim.CeilDiv(gradPositions, min(g.in[0]*g.in[1], g.out[0]*g.out[1])))
	return g
}

// Winograd's form is held to the same bound on its error as the direct one.
func TestWinograd(t *testing.T) {
	eachOp(t, convolutions, func(t *testing.T, op program.Op) {
		verify(t, draw(20, func(d dice) *problem {
			g := d.plain3x3()
			p := d.anyConv(op, g)
			if c := forward(g.window, []int{g.images, g.in[0], g.in[1], g.channels}, []int{g.images, g.out[0], g.out[1], g.filters}, 4); !c.suitsWinograd(resultChannels, resultPositions) {
				t.Fatalf("%v does not use Winograd's form", p)
			}
			if in := p.in[0]; d.coin() {
				in.values[(3*in.shape[2]+3)*in.shape[3]+d.IntN(in.shape[3])] = math.NaN()
			}
			return p
		})...)
	})
}

// A ReLU's gradient jumps at zero, so rounding noise there would change it by whole terms.
func TestWindowOfZerosGivesExactlyZero(t *testing.T) {
	eachOp(t, convolutions[:2], func(t *testing.T, op program.Op) {
		verify(t, draw(10, func(d dice) *problem {
			p := d.conv(op, d.plain3x3())
			// Only one pixel in each image is left, so most windows hold nothing.
			in := p.in[0]
			for image := range slices.Chunk(in.values, prim.Count(in.shape[1:])) {
				kept := d.IntN(in.shape[1]*in.shape[2]) * in.shape[3]
				clear(image[:kept])
				clear(image[kept+in.shape[3]:])
			}
			p.reference = onlyZeros(p.reference)
			return p
		})...)
	})
}

// onlyZeros accepts any number for a result that has terms.
func onlyZeros(reference func(*problem) [][]sum) func(*problem) [][]sum {
	return func(p *problem) [][]sum {
		want := reference(p)
		for i, s := range want[0] {
			if s.magnitude > 0 {
				want[0][i].magnitude = math.Inf(1)
			}
		}
		return want
	}
}

// Padding is multiplied like any zero, so only a NaN that never meets it has one right answer.
func TestConvPassesNaNOn(t *testing.T) {
	eachOp(t, convolutions, func(t *testing.T, op program.Op) {
		verify(t, draw(20, func(d dice) *problem {
			p := d.anyConv(op, d.geometry())
			p.in[0].values[d.IntN(len(p.in[0].values))] = math.NaN()
			return p
		})...)
	})
}

// The gradient reads from a zero's sign whether the ReLU blocked it. Odd sides make tiles overhang.
func TestRectifiedConvolutionMarksWhatItBlocks(t *testing.T) {
	pool := workers.New(1)
	defer pool.Close()
	p := newDice(0).conv(program.Conv, same3x3(5, 7, 16, 17))
	p.instr.ReLU = true
	for i, sign := range []float64{1, -1} {
		for j, x := range p.in[i].values {
			p.in[i].values[j] = math.Copysign(x, sign)
		}
	}
	for _, level := range isa.Available() {
		kernel, args := p.compile(t, prim.Float32, pool, level)
		kernel.Launch(&program.Step{})
		out := prim.As[int32](args[2].Block.Host[args[2].Offset:])[:len(p.out[0].values)]
		if at := slices.IndexFunc(out, func(bits int32) bool { return bits != math.MinInt32 }); at >= 0 {
			t.Errorf("%v: element %d has the bits %#x, not those of -0", level, at, out[at])
		}
	}
}
