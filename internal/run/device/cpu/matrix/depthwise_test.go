package matrix

import (
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/program"
)

var depthwises = []program.Op{program.Depthwise, program.DepthwiseImageGrad, program.DepthwiseFilterGrad}

func (d dice) depthwise(op program.Op, g geometry) *problem {
	taps := g.window.Size[0] * g.window.Size[1]
	tensors := [3]tensor{
		d.contiguous(g.images, g.in[0], g.in[1], g.channels),
		d.contiguous(g.channels, 1, g.window.Size[0], g.window.Size[1]),
		d.contiguous(g.images, g.out[0], g.out[1], g.channels),
	}
	roles := [][3]int{{0, 1, 2}, {2, 1, 0}, {0, 2, 1}}[slices.Index(depthwises, op)]
	p := &problem{
		instr: program.Instr{Op: op, Window: g.window},
		in:    []tensor{tensors[roles[0]], tensors[roles[1]]}, out: []tensor{tensors[roles[2]]},
	}
	if op == program.DepthwiseFilterGrad {
		d.anyMode(p)
	}
	p.reference = func(p *problem) [][]sum {
		out := make([]sum, len(p.out[0].values))
		g.eachTap(func(pixel, result, tap int) {
			for c := range g.channels {
				at := [3]int{pixel*g.channels + c, c*taps + tap, result*g.channels + c}
				out[at[roles[2]]].add(p.in[0].values[at[roles[0]]] * p.in[1].values[at[roles[1]]])
			}
		})
		return p.epilogue(out)
	}
	return p
}

func TestDepthwiseAnyWindow(t *testing.T) {
	eachOp(t, depthwises, func(t *testing.T, op program.Op) {
		problems := draw(60, func(d dice) *problem { return d.depthwise(op, d.geometry()) })
		verify(t, append(problems, newDice(0).depthwise(op, same3x3(3, 14, 72, 72)))...)
	})
}
