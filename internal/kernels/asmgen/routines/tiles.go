package routines

import (
	"fmt"
	"math"
	"strings"

	"github.com/lockstep/lockstep/internal/kernels/asmgen/simd"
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

// exactOps lists the ops whose bits are the same on every processor.
func (g *gen) exactOps() []elementwise {
	direct := func(op simd.Op) func(...bundle) bundle {
		return func(x ...bundle) bundle { return g.Apply(op, x...) }
	}
	comparison := func(op simd.Op) func(...bundle) bundle {
		return func(x ...bundle) bundle { return g.truth(g.Apply(op, x...)) }
	}
	return []elementwise{
		{"Copy", "V S", 4, func(x ...bundle) bundle { return x[0] }},
		{"prim.Neg", unary, 4, func(x ...bundle) bundle { return g.Apply(simd.Xor, g.signBit(), x[0]) }},
		{"prim.Abs", unary, 4, func(x ...bundle) bundle { return g.abs(x[0]) }},
		{"prim.Sign", unary, 2, func(x ...bundle) bundle { return g.sign(x[0]) }},
		{"prim.Floor", unary, 4, direct(simd.Floor)},
		{"prim.Ceil", unary, 4, direct(simd.Ceil)},
		{"prim.Sqrt", unary, 2, direct(simd.Sqrt)},
		{"prim.ReLU", unary, 4, func(x ...bundle) bundle { return g.relu(x[0]) }},
		{"prim.Add", commuting, 4, direct(simd.Add)},
		{"prim.Sub", ordered, 4, direct(simd.Sub)},
		{"prim.Div", ordered, 2, direct(simd.Div)},
		{"prim.Max", commuting, 2, direct(simd.Max)},
		{"prim.Min", commuting, 2, direct(simd.Min)},
		{"prim.Less", ordered, 4, comparison(simd.Less)},
		{"prim.LessEq", ordered, 4, comparison(simd.LessEq)},
		{"prim.Equal", commuting, 4, comparison(simd.Equal)},
		{"prim.NotEqual", commuting, 4, comparison(simd.NotEqual)},
		{"prim.ReLUGrad", ordered, 4, func(x ...bundle) bundle { return g.choose(g.signs(x[0]), g.constant(0), x[1]) }},
	}
}

// productOps lists the ops that multiply.
func (g *gen) productOps() []elementwise {
	contracted := func(op simd.Op) func(...bundle) bundle {
		return func(x ...bundle) bundle { return g.fused(op, x[0], x[1], x[2]) }
	}
	thenMul := func(f func(a, b bundle) bundle) func(...bundle) bundle {
		return func(x ...bundle) bundle { return g.mul(f(x[0], x[1]), x[2]) }
	}
	return []elementwise{
		{"prim.Mul", commuting, 4, func(x ...bundle) bundle { return g.mul(x[0], x[1]) }},
		{"MulAdd", commuting3, 4, contracted(simd.MulAdd)},
		{"MulSub", commuting3, 4, contracted(simd.MulSub)},
		{"NegMulAdd", commuting3, 4, contracted(simd.NegMulAdd)},
		{"AddMul", commuting3, 4, thenMul(g.add)},
		{"SubMul", ordered3, 4, thenMul(g.sub)},
		{"MulMul", commuting3, 4, thenMul(g.mul)},
	}
}

func (g *gen) maps(ops []elementwise) {
	for _, e := range ops {
		// Narrow vectors come with more registers, and need longer turns to repay a loop.
		if g.width == 16 && !g.reproducible {
			e.unroll *= 2
		}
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
				for offset := 0; w.vectors > 1 && offset < w.vectors*g.width; offset += cacheLine {
					for _, hint := range hints {
						g.Prefetch(w.in(row.at[hint]).Plus(offset), 2)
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
		combine   simd.Op
	}{
		{"RowSum", unary, 0, simd.Add},
		{"RowDot", commuting, 0, simd.Add},
		{"RowMax", unary, math.Inf(-1), simd.Max},
	} {
		for form := range strings.FieldsSeq(r.forms) {
			g.tileRoutine(r.op, form, []string{"c"}, func(row *tileRow) {
				row.finish(g, r.combine, g.fold(row.bytes, r.identity, r.combine, row.terms))
			})
		}
	}
}

// orderedVectorBytes is the width of the vectors whose order of summation
// reproducible sums follow. The package vec repeats it.
const orderedVectorBytes = 64

// orderedSums writes the sums that fold gives with vectors of that width, for rows
// that are a multiple of four of them.
func (g *gen) orderedSums() {
	parts := orderedVectorBytes / g.width
	for _, r := range [][2]string{{"RowSum", "V"}, {"RowDot", "VV"}} {
		g.tileRoutine(r[0], r[1], []string{"c"}, func(row *tileRow) {
			totals, w := g.Variables(g.constant(0), parts), window{gen: g, offset: g.Zero(), vectors: parts}
			next := func() bundle {
				terms := g.Hold(row.terms(w))
				g.Advance(w.offset, orderedVectorBytes)
				return terms
			}
			loop := g.here("loop")
			g.AddTo(totals, g.add(g.add(next(), next()), g.add(next(), next())))
			g.JumpIf(w.offset, simd.Different, row.bytes, loop)
			for len(totals) > 1 {
				totals = g.add(totals[:len(totals)/2], totals[len(totals)/2:])
			}
			row.finish(g, simd.Add, g.across(totals, simd.Add))
		})
	}
}

// tileRow is the current row of a routine with vec.Kernel's signature.
type tileRow struct {
	at      map[string]simd.Word
	bytes   simd.Word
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

// terms returns what a row reduction combines.
func (r *tileRow) terms(w window) bundle {
	x := r.read(w)
	if len(x) == 2 {
		return w.mul(x[1], x[0])
	}
	return x[0]
}

// finish combines a row's total with its element of c, and stores the result.
func (r *tileRow) finish(g *gen, combine simd.Op, total bundle) {
	g.WriteFirst(address{Base: r.at["dst"]}, g.Apply(combine, total, g.Broadcast(address{Base: r.at["c"]})))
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
			at: map[string]simd.Word{}, bytes: g.length("cols"),
			sources: []string{"a", "b", "c"}[:len(form)], scalars: map[string]bundle{},
		}
		tiles := append(append([]string{"dst"}, row.sources...), others...)
		for _, tile := range tiles {
			row.at[tile] = g.Argument(tile + ".At")
		}
		g.repeat(g.Argument("rows"), 1, func() {
			for i, source := range row.sources {
				if form[i] == 'S' {
					row.scalars[source] = g.Broadcast(address{Base: row.at[source]})
				}
			}
			body(row)
			for _, tile := range tiles {
				g.AdvanceByArgument(row.at[tile], tile+".Step")
			}
		})
	})
}
