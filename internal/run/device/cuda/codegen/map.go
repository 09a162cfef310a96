package codegen

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// unroll is how many points a thread loads before it computes any: enough
// loads in flight to fill the memory bus without vector types, which operands
// aligned to an element cannot use.
const unroll = 4

// evaluate plans a Map.
func (p *Plan) evaluate(expr *program.Expr, in, out []view) {
	m := mapKernel{expr: expr, inputs: len(in), views: slices.Concat(in, out)}
	for i, result := range expr.Results {
		if result.Reduce != program.NoReduce {
			m.reduced = append(m.reduced, len(in)+i)
		}
	}
	if len(m.reduced) > 0 {
		if summed := spaceOf(m.views, m.reduces); len(summed) > 0 {
			p.reduce(&m, summed)
			return
		}
		m.reduced = nil // over axes of size 1, which leaves every value as it is
	}

	points := spaceOf(m.views, func(int) bool { return true }).along(m.inputs)
	m.declare("elementwise")
	m.integer("end", points.count())
	m.line("const I first = (I)block * (THREADS * UNROLL) + (I)threadIdx.x, step = THREADS;")
	m.sweep(points)
	p.launch(&m.builder, prim.CeilDiv(points.count(), Threads*unroll))
}

// copy plans a Map that only moves values.
func (p *Plan) copy(from, to view) {
	p.evaluate(&program.Expr{Terms: []program.Term{{Fn: prim.Load}}, Results: []program.Result{{}}}, []view{from}, []view{to})
}

// mapKernel writes the parts that elementwise and reducing kernels share.
// Operands are numbered inputs first; operand j is the pointer pj.
type mapKernel struct {
	builder
	expr    *program.Expr
	inputs  int
	views   []view
	reduced []int // the operands that are reduced outputs
}

func (m *mapKernel) reduces(axis int) bool { return m.views[m.reduced[0]].strides[axis] == 0 }

func (m *mapKernel) result(operand int) program.Result { return m.expr.Results[operand-m.inputs] }

func (m *mapKernel) declare(name string) {
	m.name, m.dtype = name, m.views[m.inputs].dtype
	if m.dtype == prim.BFloat16 {
		m.dtype = prim.Float32
	}
	for j, v := range m.views {
		m.pointer(fmt.Sprint("p", j), v)
		if j >= m.inputs && v.mode != program.Overwrite {
			m.adds(fmt.Sprint("adds", j), v.mode)
		}
	}
}

// sweep writes the evaluation of up to UNROLL points: those from first on,
// step apart, that are below end. A reduced operand j's values are combined
// into partj. All loads come before any store, since an output may be an
// input and the compiler could not move them itself.
func (m *mapKernel) sweep(points space) {
	const loop = "#pragma unroll\nfor (int u = 0; u < UNROLL; u++) {\nconst I point = first + u * step;\nif (point < end) {"
	for j := range m.views {
		switch {
		case j < m.inputs:
			m.line("T x%d[UNROLL];", j)
		case !slices.Contains(m.reduced, j):
			m.line("I at%d[UNROLL];", j)
		}
	}
	m.line(loop)
	for j, offset := range points.locate(&m.builder, "point", len(m.views)) {
		switch {
		case j < m.inputs:
			m.line("x%d[u] = p%d[%s];", j, j, offset)
		case !slices.Contains(m.reduced, j):
			m.line("at%d[u] = %s;", j, offset)
		}
	}
	m.line("}\n}")

	m.line(loop)
	for i, term := range m.expr.Terms {
		m.line("const T t%d = %s;", i, m.term(i, term))
	}
	for j := m.inputs; j < len(m.views); j++ {
		value := fmt.Sprint("t", m.result(j).Term)
		if slices.Contains(m.reduced, j) {
			m.combine(j, fmt.Sprint("part", j), value)
		} else {
			m.store(j, fmt.Sprintf("at%d[u]", j), value)
		}
	}
	m.line("}\n}")
}

// term returns the C expression of a term; the prelude defines fn_NAME for
// every prim.Fn.
func (m *mapKernel) term(i int, term program.Term) string {
	switch {
	case term.Fn == prim.Load:
		return fmt.Sprintf("x%d[u]", term.A)
	case term.Fn == prim.Const:
		name := fmt.Sprint("constant", i)
		m.param("T", name, Param{Bits: FloatBits(m.dtype, term.Value)})
		return name
	case term.Fn.Arity() == 1:
		return fmt.Sprintf("fn_%s(t%d)", term.Fn, term.A)
	}
	return fmt.Sprintf("fn_%s(t%d, t%d)", term.Fn, term.A, term.B)
}

func (m *mapKernel) store(j int, at, value string) {
	if m.views[j].dtype != m.dtype {
		m.line("assign(p%d[%s], %s);", j, at, value)
		return
	}
	if m.views[j].mode == program.Overwrite {
		m.line("p%d[%s] = %s;", j, at, value)
		return
	}
	m.line("p%[1]d[%[2]s] = adds%[1]d ? p%[1]d[%[2]s] + %[3]s : %[3]s;", j, at, value)
}
