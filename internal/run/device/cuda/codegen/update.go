package codegen

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// factors names the fields of prim.Factors in the kernel.
var factors = []struct {
	name  string
	value func(prim.Factors) float64
}{
	{"decay", func(k prim.Factors) float64 { return k.Decay }},
	{"shrink", func(k prim.Factors) float64 { return k.Shrink }},
	{"rate", func(k prim.Factors) float64 { return k.Rate }},
	{"gain1", func(k prim.Factors) float64 { return k.First }},
	{"keep", func(k prim.Factors) float64 { return k.Keep }},
	{"gain2", func(k prim.Factors) float64 { return k.Second }},
	{"unbias", func(k prim.Factors) float64 { return k.Unbias }},
	{"epsilon", func(k prim.Factors) float64 { return k.Epsilon }},
}

func (p *Plan) update(_ *program.Instr, in, state []view) {
	grad, scale := in[0], in[1]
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
	b.flag("adam", 0, func(step *program.Step) bool { return step.Rule.Method == prim.Adam })
	b.flag("nesterov", 0, func(step *program.Step) bool { return step.Rule.Nesterov })
	for _, c := range factors {
		b.ofStep("T", c.name, 0, func(step *program.Step) uint64 { return FloatBits(dtype, c.value(step.Rule.Factors())) })
	}
	p.launchEach(b, grad.count())
}
