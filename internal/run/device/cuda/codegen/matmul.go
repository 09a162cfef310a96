package codegen

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/device"
)

// Gemm is a strided batched product in cuBLAS's column-major terms:
// C[M, N] = A[M, K] × B[K, N], Batch times. Mode says whether it adds to C.
type Gemm struct {
	// DType is the type of C and of the sums, and Operands that of A and B.
	DType, Operands prim.DType
	// TF32 lets cuBLAS round float32 operands for the tensor cores.
	TF32           bool
	M, N, K, Batch int
	A, B, C        Matrix
	Mode           program.Mode
}

// Matrix is an operand of a Gemm. Lead is the elements from one stored column
// to the next, and Stride those from one matrix of the batch to the next.
type Matrix struct {
	Ref
	Transposed   bool
	Lead, Stride int
}

func (g *Gemm) fitsInt32() bool {
	return max(g.M, g.N, g.K, g.Batch, g.A.Lead, g.B.Lead, g.C.Lead) <= math.MaxInt32
}

// multiply plans out = left × right over any batch axes. Row-major memory is
// the transpose in cuBLAS's terms, so it is asked for rightᵀ × leftᵀ.
func (p *Plan) multiply(left, right, out view) {
	left, right = p.pack(left), p.pack(right)
	rank := len(out.shape)
	g := Gemm{DType: out.dtype, M: out.shape[rank-1], N: out.shape[rank-2], K: left.shape[rank-1], Batch: 1, Mode: out.mode}
	g.Operands, g.TF32 = left.dtype, left.dtype == prim.Float32 && p.precision != device.FullPrecision
	g.A, _ = matrixOf(right)
	g.B, _ = matrixOf(left)
	g.C = Matrix{Ref: out.Ref, Lead: g.M}
	if g.N > 1 {
		g.C.Lead = out.strides[rank-2]
	}

	// cuBLAS takes one batch stride: it gets the longest axis, and the others
	// become separate calls.
	operands := []view{right, left, out}
	batch := spaceOf(operands, func(axis int) bool { return axis < rank-2 }).along(2)
	slices.SortStableFunc(batch, func(a, b axis) int { return b.size - a.size })
	if len(batch) > 0 {
		g.Batch, g.A.Stride, g.B.Stride, g.C.Stride = batch[0].size, batch[0].strides[0], batch[0].strides[1], batch[0].strides[2]
		batch = batch[1:]
	}
	for rest := range batch.count() {
		call := g
		for _, a := range batch {
			for j, matrix := range []*Matrix{&call.A, &call.B, &call.C} {
				matrix.Offset += rest % a.size * a.strides[j] * operands[j].dtype.Size()
			}
			rest /= a.size
		}
		p.Calls = append(p.Calls, Call{Gemm: &call})
	}
}

// matrixOf describes a view's last two axes to cuBLAS, which takes no matrix
// whose rows overlap or repeat.
func matrixOf(v view) (m Matrix, ok bool) {
	rank := len(v.shape)
	for _, order := range [][2]int{{rank - 2, rank - 1}, {rank - 1, rank - 2}} {
		outer, inner := order[0], order[1]
		lead := v.strides[outer]
		if v.shape[outer] == 1 {
			lead = v.shape[inner]
		}
		if (v.shape[inner] == 1 || v.strides[inner] == 1) && lead >= v.shape[inner] {
			return Matrix{Ref: v.Ref, Transposed: inner < outer, Lead: lead}, true
		}
	}
	return Matrix{}, false
}

// pack copies a view to working memory if cuBLAS cannot read it as it is.
func (p *Plan) pack(v view) view {
	if _, ok := matrixOf(v); ok {
		return v
	}
	packed := p.temporary(v.dtype, v.shape...)
	p.copy(v, packed)
	return packed
}

// worthRounding is the least side of a product whose operands are copied to
// bfloat16. In a thinner one each element is used too few times to pay for
// the copy, and TF32 needs none.
const worthRounding = 64

// roundOperands gives a product's operands the type that the precision asks for.
func (p *Plan) roundOperands(left, right view) (view, view) {
	rank := len(left.shape)
	if p.precision != device.BF16 || left.dtype != prim.Float32 || min(left.shape[rank-2], left.shape[rank-1], right.shape[rank-1]) < worthRounding {
		return left, right
	}
	defer p.together(len(p.Calls))
	return p.toBFloat16(left), p.toBFloat16(right)
}

// toBFloat16 copies matrices without transposing or repeating them. Their rows
// start at multiples of 16 bytes, which the fastest kernels of cuBLAS need.
func (p *Plan) toBFloat16(v view) view {
	rank, from := len(v.shape), v
	from.shape = slices.Clone(v.shape)
	inner, outer := rank-1, rank-2
	if v.strides[inner] != 1 {
		inner, outer = outer, inner
	}
	strides := make([]int, rank)
	strides[inner], strides[outer] = 1, prim.RoundUp(v.shape[inner], 8)
	size := strides[outer] * v.shape[outer]
	for axis := rank - 3; axis >= 0; axis-- {
		if v.strides[axis] == 0 {
			from.shape[axis] = 1
			continue
		}
		strides[axis], size = size, size*v.shape[axis]
	}
	to := p.temporary(prim.BFloat16, size)
	to.shape, to.strides = from.shape, strides
	p.copy(from, to)
	to.shape = v.shape
	return to
}

// finishProduct adds the bias, if there is one, and applies ReLU, in place.
func (p *Plan) finishProduct(out view, bias []view, relu bool) {
	terms, in := []program.Term{{Fn: prim.Load}}, []view{out}
	for _, b := range bias {
		b.shape, b.strides = out.shape, make([]int, len(out.shape))
		b.strides[len(b.strides)-1] = 1
		in = append(in, b)
		terms = append(terms, program.Term{Fn: prim.Load, A: 1}, program.Term{Fn: prim.Add, B: 1})
	}
	if relu {
		terms = append(terms, program.Term{Fn: prim.ReLU, A: len(terms) - 1})
	}
	if len(terms) > 1 {
		p.evaluate(&program.Expr{Terms: terms, Results: []program.Result{{Term: len(terms) - 1}}}, in, []view{out})
	}
}
