// Package program is the lowered form of a training step: a fixed list of
// instructions over strided views of buffers. The comments on Op are the
// contract that every device implements.
package program

import (
	"iter"

	"github.com/lockstep/lockstep/internal/prim"
)

// Op says what an instruction does. Unless an op says otherwise, its float
// operands share one type, no dimension is empty, no output overlaps an input,
// and outputs have Mode Overwrite. Operands are aligned to an element only.
// The stride of a dimension of size 1 means nothing. On one device, results
// depend on shapes, strides and values alone: not on addresses or threads.
type Op uint8

const (
	// Map evaluates Expr at every point of one shape, which all operands have
	// (rank 0 to 8, outermost first). Strides are arbitrary, and 0 to
	// broadcast. Out[i] receives Expr.Results[i] and may have any Mode. A
	// reduced output has stride 0 on the axes it is reduced over, which are
	// the same for all reduced outputs. An unreduced output may be exactly the
	// same view as an input. In may be empty. When only the last axis is
	// reduced, a row's result does not depend on the number of rows.
	Map Op = iota
	// MatMul sets Out[0][b..., M, N] = In[0][b..., M, K] × In[1][b..., K, N], plus
	// the contiguous bias In[2][N] if present, then ReLU if set. Batch strides
	// are arbitrary, and may be 0 in inputs. One of each input's last two
	// strides is 1, as is the output's last. Any Mode, if there is no bias or
	// ReLU.
	MatMul
	// Conv makes Out[0][N, OH, OW, F] from the image In[0][N, H, W, C] and the
	// filter In[1][F, C, KH, KW], with bias and ReLU as for MatMul. Operands
	// of all convolutions and poolings are contiguous.
	Conv
	// ConvImageGrad makes the image's gradient Out[0] from the result's gradient
	// In[0] and the filter In[1].
	ConvImageGrad
	// ConvFilterGrad makes the filter's gradient Out[0], in any Mode, from the
	// image In[0] and the result's gradient In[1].
	ConvFilterGrad
	// MaxPool makes Out[0][N, OH, OW, C] from In[0][N, H, W, C]. Padding never
	// wins, every window holds an element, and NaN is passed on. Dilation is 1
	// for all poolings.
	MaxPool
	// MaxPoolGrad makes the image's gradient Out[0] from the image In[0] and the
	// result's gradient In[1]. A window's first maximum, row by row, gets it.
	MaxPoolGrad
	// AvgPool is as MaxPool, but divides each window's sum by its full size.
	AvgPool
	// AvgPoolGrad makes the image's gradient Out[0] from the result's, In[0].
	AvgPoolGrad
	// Attention takes q = In[0][B, H, T, D], k = In[1][B, H, S, D],
	// v = In[2][B, H, S, E] and an optional additive mask In[3][B, H, T, S],
	// and sets Out[1] = softmax(Scale·q×kᵀ + mask) and Out[0][B, H, T, E] = Out[1]×v.
	// Out[1][B, H, T, S] is contiguous. Other operands have a last stride of
	// 1; their other strides are arbitrary, and may be 0 in inputs. Only
	// devices that report FusesAttention are given it.
	Attention
	// AttentionGrad makes the gradients of q, k and v, Out[0..2], from q, k, v,
	// Attention's Out[1] and the gradient of its Out[0], In[0..4].
	AttentionGrad
	// Gather sets Out[0][A, i, B] = In[0][A, In[1][i], B]. All are contiguous. The
	// indices are Int64, and known to be in range.
	Gather
	// ScatterAdd adds In[0][A, i, B] to Out[0][A, In[1][i], B], in order of i.
	// Any Mode: when not adding, it clears Out[0] first.
	ScatterAdd
	// Random fills the contiguous Out[0] with Distribution.Draw under the key
	// Step.Key(Stream).
	Random
	// Convert copies the contiguous vector In[0] to Out[0], between a float
	// type and a half type, either way, rounding to nearest even. Float64 goes
	// by way of Float32.
	Convert
	// Update applies Step.Rule in place to the weights Out[0] and the moments
	// Out[1:], with the gradient In[0] times the scalar In[1]. If that scalar
	// is NaN it changes nothing. All others are contiguous vectors, and an
	// element's result does not depend on its position.
	Update

	// The executor runs the remaining ops itself; devices never compile them.

	// Host calls the instruction's Host function on contiguous operands.
	Host
	// Start begins Collective, in place on the contiguous vector Out[0].
	Start
	// Wait holds the compute stream until Collective has finished with Out[0].
	Wait
)

var opNames = [...]string{
	"map", "matmul", "conv", "conv-image-grad", "conv-filter-grad", "maxpool", "maxpool-grad",
	"avgpool", "avgpool-grad", "attention", "attention-grad", "gather", "scatter-add", "random",
	"convert", "update", "host", "start", "wait",
}

func (o Op) String() string { return opNames[o] }

// Instr is one instruction. Each op reads only the fields that it names.
type Instr struct {
	Op      Op
	In, Out []Operand

	Expr         *Expr
	ReLU         bool
	Window       prim.Window
	Scale        float64
	Distribution prim.Distribution
	Stream       uint64
	Host         HostFunc
	Collective   *Collective

	// Label names the source of the instruction in traces and errors.
	Label string
	// Phase decides which kinds of step run the instruction.
	Phase Phase
}

// Program is the instructions of one step, in order.
type Program []*Instr

// Operands yields the inputs, then the outputs, with whether each is an output.
func (in *Instr) Operands() iter.Seq2[*Operand, bool] {
	return func(yield func(*Operand, bool) bool) {
		for i := range in.In {
			if !yield(&in.In[i], false) {
				return
			}
		}
		for i := range in.Out {
			if !yield(&in.Out[i], true) {
				return
			}
		}
	}
}

// Expr is a list of scalar terms, each computed from earlier ones. It has at
// most MaxTerms terms, and its instruction at most MaxOperands operands.
// Devices may contract a multiplication and an addition, but must otherwise
// keep to IEEE rules: x·0 is how a NaN or an infinity is found.
type Expr struct {
	Terms   []Term
	Results []Result
}

// Limits on one Map instruction.
const (
	MaxTerms    = 96
	MaxOperands = 24
	MaxRank     = 8
)

// Term applies Fn to terms A and B. A Load reads In[A]; a Const is Value.
type Term struct {
	Fn    prim.Fn
	A, B  int
	Value float64
}

// Result sends a term, which may be a Load or a Const, to an output.
type Result struct {
	Term   int
	Reduce Reduce
}

// Reduce says how the points that share an output element are combined.
type Reduce uint8

// Sums must be blocked or pairwise, so that float32 error grows slowly with
// length. ReduceMax passes NaN on.
const (
	NoReduce Reduce = iota
	ReduceSum
	ReduceMax
)

// Step holds what may differ from one run of a program to the next.
type Step struct {
	// Accumulate makes outputs in Mode AddIfAccumulating add.
	Accumulate bool
	// Seed differs for every rank and step.
	Seed uint64
	Rule prim.Rule
}

// Key returns the generator key of one Random instruction in this step.
func (s *Step) Key(stream uint64) uint64 { return prim.Bits(s.Seed, stream) }

// Adds reports whether an output in the given mode is added to in this step.
func (s *Step) Adds(mode Mode) bool {
	return mode == Add || mode == AddIfAccumulating && s.Accumulate
}

// HostFunc computes a Host instruction's outputs from its inputs.
type HostFunc func(in, out [][]byte) error

// Phase is the part of a step that an instruction belongs to.
type Phase uint8

// A step that only accumulates skips Sync. A rank that has run out of data
// skips the computations of Forward and Backward, but not their collectives.
const (
	Forward Phase = iota
	Backward
	// Sync is the averaging of gradients and all that depends on it.
	Sync
	// Always runs in every step.
	Always
	// Idle runs only on a rank that has run out of data.
	Idle
)
