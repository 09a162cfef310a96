package lower

import (
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/program"
)

// matrix returns n as a product can read it, copying it only if it must.
func (l *lowerer) matrix(n *ir.Node) program.Operand {
	for _, byRows := range []bool{true, false} {
		if view, ok := asMatrix(l.view(n), byRows); ok {
			return view
		}
	}
	return l.contiguous(n)
}

// rows is matrix for ops that need each row to be contiguous.
func (l *lowerer) rows(n *ir.Node) program.Operand {
	if view, ok := asMatrix(l.view(n), true); ok {
		return view
	}
	return l.contiguous(n)
}

func (l *lowerer) lowerMatMul(n *ir.Node) {
	in := &program.Instr{Op: program.MatMul, ReLU: n.ReLU, In: []program.Operand{l.matrix(n.Args[0]), l.matrix(n.Args[1])}}
	if len(n.Args) > 2 {
		in.In = append(in.In, l.contiguous(n.Args[2]))
	}
	plain := len(n.Args) == 2 && !n.ReLU
	out := l.place(n, func(view program.Operand, adds bool) bool {
		_, byRows := asMatrix(view, true)
		_, byColumns := asMatrix(view, false)
		return byRows && (plain || !adds) || byColumns && plain
	}, func() program.Operand { return l.temp(n.DType, n.Shape) })
	if _, byRows := asMatrix(out, true); !byRows { // Cᵀ = Bᵀ×Aᵀ
		out, in.In[0], in.In[1] = transposed(out), transposed(in.In[1]), transposed(in.In[0])
	}
	out, _ = asMatrix(out, true)
	in.Out = []program.Operand{out}
	l.emit(in)
}

// lowerAttention lays each result out as the matching input is, so that heads
// are merged again with no copy.
func (l *lowerer) lowerAttention(n *ir.Node) {
	in := &program.Instr{Op: program.Attention, Scale: n.Value}
	for _, arg := range n.Args {
		in.In = append(in.In, l.rows(arg))
	}
	like := func(result *ir.Node, model program.Operand) program.Operand {
		if view, ok := asMatrix(l.tempLike(result, model), true); ok {
			return view
		}
		return l.temp(result.DType, result.Shape)
	}
	if n.Op == ir.Attention {
		in.Out = []program.Operand{like(n, in.In[0]), l.temp(n.DType, ir.Resized(n.Shape, 3, n.Args[1].Shape[2]))}
	} else {
		in.Op = program.AttentionGrad
		for i, arg := range n.Args[:3] {
			in.Out = append(in.Out, like(arg, in.In[i]))
		}
	}
	l.values[n.ID].results = in.Out
	l.emit(in)
}

var denseOps = map[ir.Op]program.Op{
	ir.Conv: program.Conv, ir.ConvImageGrad: program.ConvImageGrad, ir.ConvFilterGrad: program.ConvFilterGrad,
	ir.MaxPool: program.MaxPool, ir.MaxPoolGrad: program.MaxPoolGrad, ir.AvgPool: program.AvgPool,
	ir.AvgPoolGrad: program.AvgPoolGrad, ir.Gather: program.Gather, ir.ScatterAdd: program.ScatterAdd,
	ir.Random: program.Random, ir.Host: program.Host,
}

// lowerDense handles the ops whose operands are all contiguous.
func (l *lowerer) lowerDense(n *ir.Node) {
	op, ok := denseOps[n.Op]
	if !ok {
		panic("lower: the passes left a " + n.Op.String())
	}
	in := &program.Instr{Op: op, ReLU: n.ReLU, Distribution: n.Distribution, Stream: uint64(n.Index)}
	if n.Window != nil {
		in.Window = *n.Window
	}
	if n.Host != nil {
		in.Host = n.Host.Run
	}
	for _, arg := range n.Args {
		in.In = append(in.In, l.contiguous(arg))
	}
	canAdd := op == program.ConvFilterGrad || op == program.ScatterAdd
	in.Out = []program.Operand{l.place(n,
		func(view program.Operand, adds bool) bool { return view.IsContiguous() && (canAdd || !adds) },
		func() program.Operand { return l.temp(n.DType, n.Shape) })}
	if op == program.Gather || op == program.ScatterAdd {
		in.In[0], _ = in.In[0].Reshape(ir.Around(in.In[0].Shape, n.Axes[0]))
		in.In[1], _ = in.In[1].Reshape([]int{in.In[1].Count()})
		in.Out[0], _ = in.Out[0].Reshape(ir.Around(n.Shape, n.Axes[0]))
	}
	l.emit(in)
}
