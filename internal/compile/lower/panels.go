package lower

import (
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/program"
)

// A product of few rows spends a quarter of its time on rearranging its right
// operand. Where many share one, as the steps of a recurrent net do, it is cut
// once into contiguous panels of columns, and each product becomes a batch with
// a product for each panel, which a device can read as it lies.
const (
	panelColumns = 32
	// panelUsers is the fewest products that repay the copy, and panelRows the
	// most rows at which they gain.
	panelUsers, panelRows = 8, 64
	// panelElements is the smallest operand that does not stay in L1.
	panelElements = 8 << 10
)

func (l *lowerer) suitsPanels(n *ir.Node) bool {
	right := n.Args[1]
	return len(n.Shape) == 2 && len(n.Args) == 2 && n.Shape[0] <= panelRows && len(l.users[right.ID]) >= panelUsers &&
		n.Shape[1] > panelColumns && n.Shape[1]%panelColumns == 0 && right.Count() >= panelElements
}

// usePanels rewrites the instruction of a product whose right operand is the node right.
func (l *lowerer) usePanels(in *program.Instr, right *ir.Node) {
	v := &l.values[right.ID]
	if v.panels.Buffer == nil {
		source := byPanel(in.In[1])
		v.panels = l.temp(right.DType, source.Shape)
		l.emit(program.Copy(v.panels, source))
	}
	left := in.In[0]
	left.Shape, left.Strides = append([]int{v.panels.Shape[0]}, left.Shape...), append([]int{0}, left.Strides...)
	in.In, in.Out[0] = []program.Operand{left, v.panels}, byPanel(in.Out[0])
}

// byPanel views a matrix as [panels, rows, panelColumns].
func byPanel(m program.Operand) program.Operand {
	m.Shape = []int{m.Shape[1] / panelColumns, m.Shape[0], panelColumns}
	m.Strides = []int{panelColumns * m.Strides[1], m.Strides[0], m.Strides[1]}
	return m
}
