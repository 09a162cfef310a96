package main

import (
	"fmt"
	"math"
	"strings"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// elementwise describes one of vec's Ops.
type elementwise struct {
	op string // its index in Go
	// forms has a letter for each operand: V for a vector and S for a scalar.
	// Where a and b commute, vec makes the forms that start with SV from these.
	forms   string
	unroll  int
	compute func(x ...bundle) bundle
}

const (
	unary      = "V"
	commuting  = "VV VS"
	ordered    = "VV VS SV"
	commuting3 = "VVV VSV VVS VSS SSV"
	ordered3   = commuting3 + " SVV SVS"
)

func (g *gen) maps() {
	binary := func(f func(a, b bundle) bundle) func(...bundle) bundle {
		return func(x ...bundle) bundle { return f(x[0], x[1]) }
	}
	comparison := func(predicate uint8) func(...bundle) bundle {
		return func(x ...bundle) bundle { return g.truth(g.compare(x[0], predicate, x[1])) }
	}
	contracted := func(stem string) func(...bundle) bundle {
		return func(x ...bundle) bundle {
			// The result overwrites an operand, which must not be a scalar.
			if x[2].inMemory() {
				return g.fused(stem+"231", x[2], x[1], x[0])
			}
			return g.fused(stem+"213", g.copies(x[0], max(len(x[0]), len(x[1]))), x[1], x[2])
		}
	}
	thenMul := func(f func(a, b bundle) bundle) func(...bundle) bundle {
		return func(x ...bundle) bundle { return g.mul(f(x[0], x[1]), x[2]) }
	}
	ops := []elementwise{
		{"Copy", "V S", 4, func(x ...bundle) bundle { return x[0] }},
		{"prim.Neg", unary, 4, func(x ...bundle) bundle { return g.binary("VXOR", g.signBit(), x[0]) }},
		{"prim.Abs", unary, 4, func(x ...bundle) bundle { return g.abs(x[0]) }},
		{"prim.Sign", unary, 2, func(x ...bundle) bundle { return g.sign(x[0]) }},
		{"prim.Floor", unary, 4, func(x ...bundle) bundle { return g.round(x[0], 1) }},
		{"prim.Ceil", unary, 4, func(x ...bundle) bundle { return g.round(x[0], 2) }},
		{"prim.Sqrt", unary, 2, func(x ...bundle) bundle { return g.sqrt(x[0]) }},
		{"prim.ReLU", unary, 4, func(x ...bundle) bundle { return g.relu(x[0]) }},
		{"prim.Add", commuting, 4, binary(g.add)},
		{"prim.Sub", ordered, 4, binary(g.sub)},
		{"prim.Mul", commuting, 4, binary(g.mul)},
		{"prim.Div", ordered, 2, binary(g.div)},
		{"prim.Max", commuting, 2, binary(g.maximum)},
		{"prim.Min", commuting, 2, binary(g.minimum)},
		{"prim.Less", ordered, 4, comparison(less)},
		{"prim.LessEq", ordered, 4, comparison(lessEq)},
		{"prim.Equal", commuting, 4, comparison(equal)},
		{"prim.NotEqual", commuting, 4, comparison(notEqual)},
		{"prim.ReLUGrad", ordered, 4, func(x ...bundle) bundle { return g.choose(g.signs(x[0]), g.constant(0), x[1]) }},
		{"MulAdd", commuting3, 4, contracted("VFMADD")},
		{"MulSub", commuting3, 4, contracted("VFMSUB")},
		{"NegMulAdd", commuting3, 4, contracted("VFNMADD")},
		{"AddMul", commuting3, 4, thenMul(g.add)},
		{"SubMul", ordered3, 4, thenMul(g.sub)},
		{"MulMul", commuting3, 4, thenMul(g.mul)},
	}
	for _, e := range ops {
		for form := range strings.FieldsSeq(e.forms) {
			g.tileRoutine(e.op, form, nil, func(row *tileRow) {
				g.sweep(row.bytes, e.unroll, func(w window) { w.write(row.at["dst"], e.compute(row.read(w)...)) })
			})
		}
	}
}

// transcendentals writes the functions that have assembly for float32 alone.
// They leave memory idle, and so fetch b and c for the caller meanwhile.
func (g *gen) transcendentals() {
	const line = 64
	hints := []string{"b", "c"}
	for _, t := range []struct {
		op      string
		unroll  int
		compute func(bundle) bundle
	}{
		{"prim.Exp", 4, g.exp},
		{"prim.Expm1", 4, g.expm1},
		{"prim.Tanh", 4, g.tanh},
		{"prim.Sigmoid", 4, g.sigmoid},
		{"prim.GELU", 4, g.gelu},
		{"prim.GELUSlope", 3, g.geluSlope},
		{"prim.Log", 3, g.log},
		{"prim.Log1p", 2, g.log1p},
		{"prim.Softplus", 2, g.softplus},
	} {
		g.tileRoutine(t.op, unary, hints, func(row *tileRow) {
			g.sweep(row.bytes, t.unroll, func(w window) {
				for offset := 0; w.vectors > 1 && offset < w.vectors*g.width; offset += line {
					for _, hint := range hints {
						g.PREFETCHT1(w.address(row.at[hint], 0).Offset(offset))
					}
				}
				w.write(row.at["dst"], t.compute(w.read(row.at["a"])))
			})
		})
	}
}

func (g *gen) rowReductions() {
	for _, r := range []struct {
		op, forms string
		identity  float64
		combine   func(a, b bundle) bundle
	}{
		{"RowSum", unary, 0, g.add},
		{"RowDot", commuting, 0, g.add},
		{"RowMax", unary, math.Inf(-1), g.maximum},
	} {
		for form := range strings.FieldsSeq(r.forms) {
			g.tileRoutine(r.op, form, []string{"c"}, func(row *tileRow) {
				total := g.fold(row.bytes, r.identity, r.combine, func(w window) bundle {
					x := row.read(w)
					if len(x) == 2 {
						return g.mul(x[1], x[0])
					}
					return x[0]
				})
				total = r.combine(total, g.broadcast(operand.Mem{Base: row.at["c"]}))
				g.emit(g.single("VMOV"), total[0].(reg.Vec).AsX(), operand.Mem{Base: row.at["dst"]})
			})
		}
	}
}

// tileRow is the current row of a routine with vec.Kernel's signature.
type tileRow struct {
	at      map[string]reg.Register
	bytes   reg.Register
	sources []string
	scalars map[string]bundle
}

func (r *tileRow) read(w window) (operands []bundle) {
	for _, name := range r.sources {
		if scalar, ok := r.scalars[name]; ok {
			operands = append(operands, scalar)
		} else {
			operands = append(operands, w.read(r.at[name]))
		}
	}
	return operands
}

// tileRoutine runs body on each row. Besides dst and the operands in the form,
// it steps through those named in others.
func (g *gen) tileRoutine(op, form string, others []string, body func(*tileRow)) {
	name, index := strings.TrimPrefix(op, "prim."), 0
	for i, kind := range form {
		if kind == 'S' {
			index |= 1 << i
		}
	}
	field := fmt.Sprintf("ops[%s][0b%03b]", op, index)
	g.routine("tile"+name+form, field, "dst, a, b, c Tile, rows, cols int", func() {
		row := &tileRow{
			at: map[string]reg.Register{}, bytes: g.length("cols"),
			sources: []string{"a", "b", "c"}[:len(form)], scalars: map[string]bundle{},
		}
		tiles := append(append([]string{"dst"}, row.sources...), others...)
		for _, tile := range tiles {
			row.at[tile] = g.word(tile + ".At")
		}
		rows := g.word("rows")
		next := g.here("row")
		for i, source := range row.sources {
			if form[i] == 'S' {
				row.scalars[source] = g.broadcast(operand.Mem{Base: row.at[source]})
			}
		}
		body(row)
		for _, tile := range tiles {
			g.ADDQ(g.argument(tile+".Step"), row.at[tile])
		}
		g.DECQ(rows)
		g.JG(next)
	})
}
