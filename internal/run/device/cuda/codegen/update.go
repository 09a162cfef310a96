package codegen

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// factors names the numbers of a rule in the kernel.
var factors = []struct {
	name  string
	value func(prim.Rule) float64
}{
	{"decay", func(r prim.Rule) float64 { return r.Factors().Decay }},
	{"shrink", func(r prim.Rule) float64 { return r.Factors().Shrink }},
	{"rate", func(r prim.Rule) float64 { return r.Factors().Rate }},
	{"gain1", func(r prim.Rule) float64 { return r.Factors().First }},
	{"keep", func(r prim.Rule) float64 { return r.Factors().Keep }},
	{"gain2", func(r prim.Rule) float64 { return r.Factors().Second }},
	{"unbias", func(r prim.Rule) float64 { return r.Factors().Unbias }},
	{"epsilon", func(r prim.Rule) float64 { return r.Factors().Epsilon }},
	{"l1", func(r prim.Rule) float64 { return r.L1 }},
	{"l2", func(r prim.Rule) float64 { return r.L2 }},
	{"perBatch", func(r prim.Rule) float64 { return 1 / max(r.Batch, 1) }},
	{"limit", func(r prim.Rule) float64 { return r.Clip }},
}

// rowGroups is how many threads share each column of a table that is updated by rows.
const rowGroups = 256

func (p *Plan) update(instr *program.Instr, in, state []view) {
	dtype, group, byRows := state[0].dtype, instr.Group, len(in) > 2
	b := &builder{name: "update", dtype: dtype}
	b.pointer("grads", in[0])
	b.pointer("scale", in[1])
	for i, name := range []string{"weights", "first", "second"} {
		if i < len(state) {
			b.pointer(name, state[i])
		} else {
			b.param("T*", name, Param{})
		}
	}
	key := uint64(group)
	for _, method := range []struct {
		name string
		is   prim.Method
	}{{"adam", prim.Adam}, {"velocity", prim.Velocity}, {"rmsprop", prim.RMSProp}} {
		b.flag(method.name, key, func(step *program.Step) bool { return step.RuleOf(group).Method == method.is })
	}
	b.flag("nesterov", key, func(step *program.Step) bool { return step.RuleOf(group).Nesterov })
	for _, c := range factors {
		b.ofStep("T", c.name, key, func(step *program.Step) uint64 {
			rule := *step.RuleOf(group)
			if byRows {
				rule = rule.ForRows()
			}
			return FloatBits(dtype, c.value(rule))
		})
	}
	if !byRows {
		b.line("#define EACH_ELEMENT(at) const I at = point;")
		p.launchEach(b, in[0].count())
		return
	}
	groups := min(rowGroups, in[2].count())
	b.pointer("rows", in[2])
	b.integer("listed", in[2].count())
	b.integer("groups", groups)
	b.integer("width", instr.Rows.Width)
	b.integer("start", instr.Rows.First)
	b.integer("length", in[0].count())
	// Only reading the list from its start finds its end, so every thread does, and takes one column of some rows.
	b.line("#define EACH_ELEMENT(at) for (i64 i = 0, at; i < listed && rows[i] >= 0; i++) " +
		"if (i %% groups == point / width && (at = rows[i] * width + point %% width - start) >= 0 && at < length)")
	p.launchEach(b, groups*instr.Rows.Width)
}
