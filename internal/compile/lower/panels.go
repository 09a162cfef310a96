package lower

import (
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/program"
)

// A product of few rows spends a quarter of its time on rearranging its right
// operand. Where many share one, as the steps of a recurrent net do, it is cut
// once into contiguous panels of columns, and each product becomes a batch with
// a product for each panel, which a device can read as it lies. Columns that
// are left over get a copy and a product of their own.
//
// A product of many rows gets a plain copy. That gains nothing, but ranks
// whose batches differ in size must read a sharded weight at the same points.
const (
	panelColumns = 32
	// panelUsers is the fewest products that repay the copy, and panelRows the
	// most rows at which they gain.
	panelUsers, panelRows = 8, 128
	// panelElements is the smallest operand that does not stay in L1.
	panelElements = 8 << 10
)

// sharedCopies are those that have been made of one right operand.
type sharedCopies struct{ panels, leftOver, plain program.Operand }

func (l *lowerer) suitsPanels(n *ir.Node) bool {
	right := n.Args[1]
	return len(n.Shape) == 2 && len(n.Args) == 2 && len(l.users[right.ID]) >= panelUsers &&
		n.Shape[1] > panelColumns && right.Count() >= panelElements
}

// multiplyByPanels emits a product whose right operand is the node right.
func (l *lowerer) multiplyByPanels(in *program.Instr, right *ir.Node) {
	if l.copies[right] == nil {
		l.copies[right] = &sharedCopies{}
	}
	copies, left, columns := l.copies[right], in.In[0], right.Shape[1]
	multiply := func(left, source, out program.Operand, copied *program.Operand) {
		if copied.Buffer == nil {
			*copied = l.temp(right.DType, source.Shape)
			l.emit(program.Copy(*copied, source))
		}
		l.emit(&program.Instr{Op: program.MatMul, ReLU: in.ReLU, In: []program.Operand{left, *copied}, Out: []program.Operand{out}})
	}
	if left.Shape[0] > panelRows {
		multiply(left, in.In[1], in.Out[0], &copies.plain)
		return
	}
	repeated, whole := left, columns/panelColumns*panelColumns
	repeated.Shape, repeated.Strides = append([]int{whole / panelColumns}, left.Shape...), append([]int{0}, left.Strides...)
	multiply(repeated, byPanel(in.In[1]), byPanel(in.Out[0]), &copies.panels)
	if whole < columns {
		multiply(left, in.In[1].Slice(1, whole, 1, columns-whole, 0), in.Out[0].Slice(1, whole, 1, columns-whole, 0), &copies.leftOver)
	}
}

// byPanel views a matrix's whole panels as [panels, rows, panelColumns].
func byPanel(m program.Operand) program.Operand {
	m.Shape = []int{m.Shape[1] / panelColumns, m.Shape[0], panelColumns}
	m.Strides = []int{panelColumns * m.Strides[1], m.Strides[0], m.Strides[1]}
	return m
}
