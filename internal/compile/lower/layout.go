package lower

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// mainOperand returns the first view that is not broadcast, if there is one.
func mainOperand(views []program.Operand) *program.Operand {
	for i, view := range views {
		if !isBroadcast(view) {
			return &views[i]
		}
	}
	return nil
}

func isBroadcast(view program.Operand) bool {
	for axis, size := range view.Shape {
		if size > 1 && view.Strides[axis] == 0 {
			return true
		}
	}
	return false
}

// memoryOrder lists the axes of size 1, then the others from outermost to innermost.
func memoryOrder(view program.Operand) (ones, others []int) {
	for axis, size := range view.Shape {
		if size == 1 {
			ones = append(ones, axis)
		} else {
			others = append(others, axis)
		}
	}
	slices.SortStableFunc(others, func(a, b int) int { return cmp.Compare(view.Strides[b], view.Strides[a]) })
	return ones, others
}

// tempLike allocates a shape with its axes in the same order in memory as model's.
// That is how images stay channels-last from one convolution to the next.
func (l *lowerer) tempLike(dtype prim.DType, shape []int, model program.Operand) program.Operand {
	ones, others := memoryOrder(model)
	order := append(ones, others...)
	return l.temp(dtype, ir.Permuted(shape, order)).Select(ir.Inverse(order))
}

// layoutOf returns a view whose axes lie as n's do or will, or else a row-major one.
func (l *lowerer) layoutOf(n *ir.Node, depth int) program.Operand {
	view := l.values[n.ID].view
	switch {
	case view.Buffer != nil && !isBroadcast(view):
		return view
	case depth > 0 && n.Op == ir.Permute:
		return l.layoutOf(n.Args[0], depth-1).Select(n.Axes)
	case depth > 0 && n.Op == ir.Apply:
		whole := slices.IndexFunc(n.Args, func(arg *ir.Node) bool { return arg.Op != ir.Const && arg.Op != ir.Expand })
		return l.layoutOf(n.Args[max(whole, 0)], depth-1)
	}
	return program.Contiguous(nil, 0, n.Shape...)
}

// arrange drops a Map's axes of size 1, and orders the rest to walk memory forwards.
func arrange(in *program.Instr) {
	model := cmp.Or(mainOperand(in.Out), mainOperand(in.In))
	if model == nil {
		rowMajor := program.Contiguous(nil, 0, in.Out[0].Shape...)
		model = &rowMajor
	}
	_, order := memoryOrder(*model)
	for operand := range in.Operands() {
		*operand = operand.Select(order)
	}
}

// asMatrix reports whether BLAS could read the view's last two axes, by rows
// or by columns, and gives axes of size 1 the strides that say so.
func asMatrix(view program.Operand, byRows bool) (program.Operand, bool) {
	outer, inner := len(view.Shape)-2, len(view.Shape)-1
	if !byRows {
		outer, inner = inner, outer
	}
	view.Strides = slices.Clone(view.Strides)
	if view.Shape[inner] == 1 {
		view.Strides[inner] = 1
	}
	if view.Shape[outer] == 1 {
		view.Strides[outer] = view.Shape[inner]
	}
	return view, view.Strides[inner] == 1 && view.Strides[outer] >= view.Shape[inner]
}

func transposed(view program.Operand) program.Operand {
	axes := ir.Axes(len(view.Shape))
	slices.Reverse(axes[len(axes)-2:])
	return view.Select(axes)
}
