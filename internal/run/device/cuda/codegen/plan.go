// Package codegen turns one instruction into CUDA C kernels and cuBLAS calls.
// It needs neither cgo nor a GPU.
//
// Sizes, strides and constants are kernel parameters, so that the many
// instructions of a model share a few sources. How work is divided, and the
// order of every sum, depend on shapes and strides alone, so results repeat
// bit for bit.
package codegen

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// Plan is the work of one instruction, to be queued in order on one stream.
type Plan struct {
	Calls []Call
	// Scratch is how many bytes of working memory the calls need.
	Scratch int
	// Counters is how many bytes they need that are zero before and after each call.
	Counters int

	precision device.Precision
}

// Call is either a Kernel or a Gemm.
type Call struct {
	Kernel *Kernel
	Gemm   *Gemm
}

// The Operand of a Ref into working memory, and of one into the counters.
const (
	Scratch  = -1
	Counters = -2
)

// Ref is an address: Offset bytes past the first element of an operand,
// counting the instruction's inputs and then its outputs.
type Ref struct{ Operand, Offset int }

// Lower plans an instruction.
func Lower(instr *program.Instr, precision device.Precision) (*Plan, error) {
	return lower(instr, &Plan{precision: precision}, 0)
}

// lower adds an instruction to p, numbering its operands from first.
func lower(instr *program.Instr, p *Plan, first int) (*Plan, error) {
	var views []view
	for operand := range instr.Operands() {
		views = append(views, viewOf(first+len(views), *operand))
	}
	in, out := views[:len(instr.In)], views[len(instr.In):]
	if instr.Op != program.Convert && instr.Op != program.NonZero && instr.Op != program.Iota && len(out) > 0 && !out[0].dtype.IsFloat() {
		return nil, fmt.Errorf("%s: CUDA has no %s on %s", instr.Label, instr.Op, out[0].dtype)
	}

	switch instr.Op {
	case program.Map:
		p.evaluate(instr.Expr, in, out)
	case program.MatMul:
		left, right := p.roundOperands(in[0], in[1])
		p.multiply(left, right, out[0])
		p.finishProduct(out[0], in[2:], instr.ReLU)
	case program.Conv:
		p.convolve(instr.Window, in[0], in[1], out[0])
		p.finishProduct(out[0], in[2:], instr.ReLU)
	case program.ConvImageGrad:
		p.convolveImageGrad(instr.Window, in[0], in[1], out[0])
	case program.ConvFilterGrad:
		p.convolveFilterGrad(instr.Window, in[0], in[1], out[0])
	case program.MaxPool, program.MaxPoolGrad, program.AvgPool, program.AvgPoolGrad:
		p.pool(instr.Op, instr.Window, in, out[0])
	case program.Depthwise:
		p.depthwise(instr.Window, in[0], in[1], out[0])
	case program.DepthwiseImageGrad:
		p.depthwiseImageGrad(instr.Window, in[0], in[1], out[0])
	case program.DepthwiseFilterGrad:
		p.depthwiseFilterGrad(instr.Window, in[0], in[1], out[0])
	case program.Attention:
		p.attend(instr, in, out)
	case program.AttentionGrad:
		p.attendGrad(instr, in, out)
	case program.Iota:
		p.iota(out[0])
	case program.NonZero:
		p.nonZero(in[0], out[0])
	case program.Gather:
		p.gather(in[0], in[1], out[0])
	case program.ScatterAdd:
		p.scatterAdd(in[0], in[1], out[0])
	case program.Random:
		p.random(instr.Distribution, instr.Stream, out[0])
	case program.Convert:
		p.convert(in[0], out[0])
	case program.Update:
		p.update(instr, in, out)
	default:
		return nil, fmt.Errorf("%s: CUDA has no kernel for %s", instr.Label, instr.Op)
	}
	for _, call := range p.Calls {
		if call.Gemm != nil && !call.Gemm.fitsInt32() {
			return nil, fmt.Errorf("%s: cuBLAS takes no matrix with 2^31 or more rows or columns; use a smaller batch", instr.Label)
		}
	}
	return p, nil
}

// view is a strided tensor at an address.
type view struct {
	Ref
	dtype          prim.DType
	shape, strides []int
	mode           program.Mode
}

func viewOf(number int, o program.Operand) view {
	return view{Ref{Operand: number}, o.DType(), o.Shape, o.Strides, o.Mode}
}

// temporary reserves a contiguous tensor in working memory.
func (p *Plan) temporary(dtype prim.DType, shape ...int) view {
	at := Ref{Operand: Scratch, Offset: p.Scratch}
	p.Scratch += prim.RoundUp(prim.Count(shape)*dtype.Size(), 256)
	return view{Ref: at, dtype: dtype}.reshape(shape...)
}

func (v view) count() int { return prim.Count(v.shape) }

func (v view) span() int { return program.Operand{Shape: v.shape, Strides: v.strides}.Span() }

// reshape views the start of contiguous memory in another shape.
func (v view) reshape(shape ...int) view {
	v.shape, v.strides = shape, prim.RowMajor(shape)
	return v
}

// skip moves the view on by some elements.
func (v view) skip(elements int) view {
	v.Offset += elements * v.dtype.Size()
	return v
}

// permute makes axis order[i] the i-th.
func (v view) permute(order ...int) view {
	shape, strides := make([]int, len(order)), make([]int, len(order))
	for i, axis := range order {
		shape[i], strides[i] = v.shape[axis], v.strides[axis]
	}
	v.shape, v.strides = shape, strides
	return v
}
