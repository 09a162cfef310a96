package routines

import "github.com/lockstep/lockstep/internal/kernels/asmgen/simd"

// golden is the step of prim.Bits, whose mixing is repeated here.
const golden = 0x9E3779B97F4A7C15

// uniform writes float32 draws. A state takes two lanes, so one vector has those
// of the even elements and another those of the odd ones. evens points at the
// multiples of 2·golden, and skip leads from a row's first state to the next one's.
func (g *gen) uniform() {
	g.routine("uniform", "uniform", "dst Tile, rows, cols int, state, skip uint64, evens unsafe.Pointer", func() {
		plus := func(states bundle, steps int) bundle {
			return g.Apply(simd.WideAdd, states, g.Repeat(uint64(steps)*golden))
		}
		top := func(z bundle) bundle {
			z = g.Apply(simd.WideMul, g.Apply(simd.Xor, z, g.Shift(simd.WideRight, z, 30)), g.Repeat(0xBF58476D1CE4E5B9))
			z = g.Apply(simd.WideMul, g.Apply(simd.Xor, z, g.Shift(simd.WideRight, z, 27)), g.Repeat(0x94D049BB133111EB))
			return g.Shift(simd.WideRight, z, 40)
		}
		dst, bytes, skip := g.Argument("dst.At"), g.length("cols"), g.Pattern("skip")
		first := g.Apply(simd.WideAdd, g.Pattern("state"), g.Read(address{Base: g.Argument("evens")}, 1))
		g.repeat(g.Argument("rows"), 1, func() {
			states := g.Variables(first, 1)
			g.sweep(bytes, 1, func(w window) {
				draws := g.Apply(simd.Or, top(states), g.Shift(simd.WideLeft, top(plus(states, 1)), 32))
				w.write(dst, g.mul(g.Apply(simd.ToFloat, draws), g.constant(0x1p-24)))
				g.Set(states, plus(states, g.width/g.size))
			})
			g.Set(first, g.Apply(simd.WideAdd, first, skip))
			g.AdvanceByArgument(dst, "dst.Step")
		})
	})
}
