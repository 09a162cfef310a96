package codegen

import (
	"math"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

func (p *Plan) random(distribution prim.Distribution, stream uint64, out view) {
	b := &builder{name: "draw_uniform", dtype: out.dtype}
	if distribution == prim.Normal {
		b.name = "draw_normal"
	}
	b.pointer("out", out)
	b.param("u64", "key", Param{OfStep: func(step *program.Step) uint64 { return step.Key(stream) }})
	p.launchEach(b, out.count())
}

func (p *Plan) convert(in, out view) {
	b := &builder{name: "convert", dtype: prim.Float32}
	b.pointer("in", in)
	b.pointer("out", out)
	p.launchEach(b, out.count())
}

// coefficients are the numbers of an update that the host works out, in
// float64, once for all elements.
var coefficients = []struct {
	name  string
	value func(*prim.Rule) float64
}{
	{"shrink", func(r *prim.Rule) float64 {
		if r.Decoupled {
			return 1 - r.LearningRate*r.WeightDecay
		}
		return 1
	}},
	{"decay", func(r *prim.Rule) float64 {
		if r.Decoupled {
			return 0
		}
		return r.WeightDecay
	}},
	{"rate", func(r *prim.Rule) float64 {
		if r.Method == prim.Adam {
			return r.LearningRate / (1 - math.Pow(r.Beta1, float64(r.Step)))
		}
		return r.LearningRate
	}},
	{"momentum", func(r *prim.Rule) float64 { return r.Momentum }},
	{"gain1", func(r *prim.Rule) float64 { return 1 - r.Beta1 }},
	{"beta2", func(r *prim.Rule) float64 { return r.Beta2 }},
	{"gain2", func(r *prim.Rule) float64 { return 1 - r.Beta2 }},
	{"correction2", func(r *prim.Rule) float64 { return math.Sqrt(1 - math.Pow(r.Beta2, float64(r.Step))) }},
	{"epsilon", func(r *prim.Rule) float64 { return r.Epsilon }},
}

func (p *Plan) update(grad, scale view, state []view) {
	dtype := state[0].dtype
	b := &builder{name: "update", dtype: dtype}
	b.pointer("grads", grad)
	b.pointer("scale", scale)
	for i, name := range []string{"weights", "first", "second"} {
		if i < len(state) {
			b.pointer(name, state[i])
		} else {
			b.param("T*", name, Param{})
		}
	}
	b.flag("adam", func(step *program.Step) bool { return step.Rule.Method == prim.Adam })
	b.flag("nesterov", func(step *program.Step) bool { return step.Rule.Nesterov })
	for _, c := range coefficients {
		b.param("T", c.name, Param{OfStep: func(step *program.Step) uint64 { return FloatBits(dtype, c.value(&step.Rule)) }})
	}
	p.launchEach(b, grad.count())
}
