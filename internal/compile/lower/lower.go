// Package lower turns an IR graph into instructions. Views become strides,
// elementwise chains and reductions are fused, and a value that only goes into
// a gradient, a concatenation or a collective is computed in place there.
package lower

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Lower returns the instructions that carry out the graph's effects.
func Lower(g *ir.Graph) (program.Program, error) {
	users := g.Users()
	l := &lowerer{
		users: users, stored: chooseStored(g, users), values: make([]value, len(g.Nodes)),
		homes: map[*ir.Node]*home{}, copies: map[*ir.Node]*sharedCopies{}, written: map[*program.Buffer]bool{},
	}
	for _, n := range g.Nodes {
		if len(n.Shape) > program.MaxRank {
			return nil, fmt.Errorf("%s has %d axes, and at most %d are supported", n.Label, len(n.Shape), program.MaxRank)
		}
		l.origin = n.Origin
		l.node(n)
	}
	return mergeMaps(l.program), nil
}

type lowerer struct {
	program program.Program
	origin  ir.Origin
	users   [][]*ir.Node
	stored  []bool
	values  []value
	homes   map[*ir.Node]*home
	copies  map[*ir.Node]*sharedCopies
	written map[*program.Buffer]bool // gradients that have had their first write
	temps   int
}

// value says where a node's elements are. With no view yet, it is computed
// inside its users.
type value struct {
	view      program.Operand
	packed    program.Operand // a contiguous copy of the view, if one was needed
	results   []program.Operand
	delivered bool // its one user already has it
}

func (l *lowerer) node(n *ir.Node) {
	if n.Op.IsView() {
		l.lowerView(n)
		return
	}
	switch n.Op {
	case ir.Const:
	case ir.Input:
		l.values[n.ID].view = portView(n.Port)
	case ir.Apply, ir.Sum, ir.Max:
		if l.stored[n.ID] {
			l.lowerMap(n)
		}
	case ir.Pick:
		l.values[n.ID].view = l.values[n.Args[0].ID].results[n.Index]
	case ir.Write:
		l.values[n.ID].view = portView(n.Port)
		l.copyInto(cutOf(portView(n.Port), n.Cuts[0], n.Args[0].Shape), n.Args[0])
	case ir.Store:
		l.lowerStore(n)
	case ir.Accumulate, ir.Overlay:
		l.collect(n)
	case ir.Collective:
		l.lowerCollective(n)
	case ir.MatMul:
		l.lowerMatMul(n)
	case ir.Attention, ir.AttentionGrad:
		l.lowerAttention(n)
	default:
		l.lowerDense(n)
	}
}

func portView(port *ir.Port) program.Operand {
	return program.Contiguous(port.Buffer, port.Offset, port.Shape...)
}

func (l *lowerer) emit(in *program.Instr) {
	in.Label, in.Block = l.origin.Label, l.origin.Block
	if l.origin.Backward {
		in.Phase = program.Backward
	}
	if in.Op == program.Map {
		arrange(in)
	}
	l.program = append(l.program, in)
}

func (l *lowerer) temp(dtype prim.DType, shape []int) program.Operand {
	l.temps++
	return program.Contiguous(&program.Buffer{Name: fmt.Sprint("t", l.temps), DType: dtype, Len: prim.Count(shape)}, 0, shape...)
}

// view returns where n is, and computes it now if it was left to its users.
func (l *lowerer) view(n *ir.Node) program.Operand {
	if l.values[n.ID].view.Buffer == nil {
		l.lowerMap(n)
	}
	return l.values[n.ID].view
}

// contiguous returns n in row-major memory.
func (l *lowerer) contiguous(n *ir.Node) program.Operand {
	view, v := l.view(n), &l.values[n.ID]
	if view.IsContiguous() {
		view.Strides = prim.RowMajor(view.Shape)
		return view
	}
	if v.packed.Buffer == nil {
		v.packed = l.temp(n.DType, n.Shape)
		l.emit(program.Copy(v.packed, view))
	}
	return v.packed
}

func (l *lowerer) lowerView(n *ir.Node) {
	x, v := n.Args[0], &l.values[n.ID]
	v.delivered = l.values[x.ID].delivered
	if v.delivered {
		return
	}
	source := l.view(x)
	switch n.Op {
	case ir.Permute:
		v.view = source.Select(n.Axes)
	case ir.Expand:
		v.view = source.Expand(n.Shape)
	case ir.Slice:
		v.view = cutOf(source, n.Cuts[0], n.Shape)
	case ir.Reshape:
		var ok bool
		v.view, ok = source.Reshape(n.Shape)
		if !ok {
			v.view, _ = l.contiguous(x).Reshape(n.Shape)
		}
	}
}

func cutOf(whole program.Operand, cut ir.Cut, shape []int) program.Operand {
	return whole.Slice(cut.Axis, cut.Start, cut.Step, shape[cut.Axis], cut.Slot)
}

func (l *lowerer) lowerStore(n *ir.Node) {
	if n.DType.IsFloat() {
		l.copyInto(portView(n.Port), n.Args[0])
		return
	}
	l.emit(&program.Instr{
		Op: program.Host, In: []program.Operand{l.contiguous(n.Args[0])}, Out: []program.Operand{portView(n.Port)},
		Host: func(in, out [][]byte) error { copy(out[0], in[0]); return nil },
	})
}

func (l *lowerer) copyInto(dst program.Operand, n *ir.Node) {
	if n.Op == ir.Const {
		l.emit(program.Fill(dst, n.Value))
		return
	}
	l.emit(program.Copy(dst, l.view(n)))
}
