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
	_, byRows := asMatrix(out, true)
	if !byRows { // Cᵀ = Bᵀ×Aᵀ
		out, in.In[0], in.In[1] = transposed(out), transposed(in.In[1]), transposed(in.In[0])
	}
	out, _ = asMatrix(out, true)
	in.Out = []program.Operand{out}
	if byRows && l.suitsPanels(n) && !in.In[1].Buffer.Constant { // a device keeps a constant one packed
		l.multiplyByPanels(in, n.Args[1])
		return
	}
	l.emit(in)
}

// lowerAttention lays each result out as the queries are, so that heads are
// merged again with no copy.
func (l *lowerer) lowerAttention(n *ir.Node) {
	in := &program.Instr{Op: program.Attention, Attention: *n.Attention, Stream: uint64(n.Index)}
	for i, arg := range n.Args {
		switch {
		case len(arg.Shape) == 0:
			in.In = append(in.In, l.view(arg))
		case 3 <= i && i < 3+n.Attention.Masks:
			in.In = append(in.In, l.mask(arg))
		default:
			in.In = append(in.In, l.rows(arg))
		}
	}
	result := func(shape []int) program.Operand {
		view, ok := asMatrix(l.tempLike(n.DType, shape, in.In[0]), true)
		if !ok {
			return l.temp(n.DType, shape)
		}
		return view
	}
	if n.Op == ir.Attention {
		in.Out = []program.Operand{result(n.Shape)}
		l.values[n.ID].view = in.Out[0]
	} else {
		in.Op = program.AttentionGrad
		for _, arg := range n.Args[:3] {
			in.Out = append(in.Out, result(ir.Resized(arg.Shape, 1, n.Shape[1])))
		}
		l.values[n.ID].results = in.Out
	}
	l.emit(in)
}

// mask is rows for a value that is mostly repeated: a copy leaves the repeats out.
func (l *lowerer) mask(n *ir.Node) program.Operand {
	view, last := l.view(n), len(n.Shape)-1
	if view.Strides[last] == 1 || view.Shape[last] == 1 {
		return view
	}
	for axis := range last {
		if view.Strides[axis] == 0 {
			view = view.Slice(axis, 0, 1, 1, 0)
		}
	}
	rows := l.temp(n.DType, view.Shape)
	l.emit(program.Copy(rows, view))
	return rows.Expand(n.Shape)
}

var denseOps = map[ir.Op]program.Op{
	ir.Conv: program.Conv, ir.ConvImageGrad: program.ConvImageGrad, ir.ConvFilterGrad: program.ConvFilterGrad,
	ir.MaxPool: program.MaxPool, ir.MaxPoolGrad: program.MaxPoolGrad, ir.AvgPool: program.AvgPool,
	ir.AvgPoolGrad: program.AvgPoolGrad, ir.Gather: program.Gather, ir.ScatterAdd: program.ScatterAdd,
	ir.Random: program.Random, ir.Host: program.Host, ir.Iota: program.Iota, ir.Convert: program.Convert,
	ir.Depthwise: program.Depthwise, ir.DepthwiseImageGrad: program.DepthwiseImageGrad,
	ir.DepthwiseFilterGrad: program.DepthwiseFilterGrad,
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
	canAdd := op == program.ConvFilterGrad || op == program.DepthwiseFilterGrad || op == program.ScatterAdd
	in.Out = []program.Operand{l.place(n,
		func(view program.Operand, adds bool) bool { return view.IsContiguous() && (canAdd || !adds) },
		func() program.Operand { return l.temp(n.DType, n.Shape) })}
	if op == program.Convert {
		in.In[0], _ = in.In[0].Reshape([]int{n.Count()})
		in.Out[0], _ = in.Out[0].Reshape([]int{n.Count()})
	}
	if op == program.Gather || op == program.ScatterAdd {
		in.In[0], _ = in.In[0].Reshape(ir.Around(in.In[0].Shape, n.Axes[0]))
		in.In[1], _ = in.In[1].Reshape([]int{in.In[1].Count()})
		in.Out[0], _ = in.Out[0].Reshape(ir.Around(n.Shape, n.Axes[0]))
	}
	l.emit(in)
}
