package matrix

import (
	"math"
	"testing"

	"github.com/lockstep/lockstep/internal/program"
)

var poolings = []program.Op{program.MaxPool, program.MaxPoolGrad, program.AvgPool, program.AvgPoolGrad}

func (d dice) pooling(op program.Op, g geometry) *problem {
	image, pooled := d.contiguous(g.images, g.in[0], g.in[1], g.channels), d.contiguous(g.images, g.out[0], g.out[1], g.channels)
	p := &problem{instr: program.Instr{Op: op, Window: g.window}, in: []tensor{image}, out: []tensor{pooled}}
	switch op {
	case program.MaxPoolGrad:
		p.in, p.out = []tensor{image, pooled}, []tensor{image}
	case program.AvgPoolGrad:
		p.in, p.out = p.out, p.in
	}
	p.reference = func(p *problem) [][]sum {
		out, winners := make([]sum, len(p.out[0].values)), make(map[int]int)
		area := float64(g.window.Size[0] * g.window.Size[1])
		g.eachTap(func(pixel, result, _ int) {
			for c := range g.channels {
				from, to := pixel*g.channels+c, result*g.channels+c
				x := image.values[from]
				switch best, seen := winners[to]; {
				case op == program.AvgPool:
					out[to].add(x / area)
				case op == program.AvgPoolGrad:
					out[from].add(pooled.values[to] / area)
				case !seen || x > image.values[best] || math.IsNaN(x) && !math.IsNaN(image.values[best]):
					winners[to] = from
				}
			}
		})
		for to, from := range winners {
			if op == program.MaxPool {
				out[to].value = image.values[from]
			} else {
				out[from].add(pooled.values[to])
			}
		}
		return [][]sum{out}
	}
	return p
}

func (d dice) poolingGeometry() geometry {
	g := geometry{images: d.between(1, 3), channels: d.oneOf(1, 8, 32, d.between(1, 21))}
	w := &g.window
	for axis := range 2 {
		w.Size[axis], w.Stride[axis], w.Dilation[axis] = d.between(1, 4), d.between(1, 4), 1
		w.Pad[axis], g.in[axis] = d.IntN(w.Size[axis]), d.between(1, 12)
		g.out[axis] = max((g.in[axis]+w.Pad[axis]-1)/w.Stride[axis]+d.oneOf(1, 1, 0), 1)
	}
	return g
}

func TestPoolingAnyWindow(t *testing.T) {
	eachOp(t, poolings, func(t *testing.T, op program.Op) {
		verify(t, draw(60, func(d dice) *problem { return d.pooling(op, d.poolingGeometry()) })...)
	})
}

func TestPoolingTiesAndNaN(t *testing.T) {
	few := []float64{math.Inf(-1), math.Inf(-1), -1, -1, 0, 0, 2, 2, 2, math.NaN()}
	eachOp(t, poolings, func(t *testing.T, op program.Op) {
		verify(t, draw(20, func(d dice) *problem {
			p := d.pooling(op, d.poolingGeometry())
			for i := range p.in[0].values {
				p.in[0].values[i] = few[d.IntN(len(few))]
			}
			return p
		})...)
	})
}

func TestPoolingOnThreads(t *testing.T) {
	skipIfShort(t)
	g := same3x3(7, 24, 26, 0)
	g.window.Stride, g.out = [2]int{2, 2}, [2]int{12, 12}
	eachOp(t, poolings, func(t *testing.T, op program.Op) { verify(t, newDice(1).pooling(op, g)) })
}
