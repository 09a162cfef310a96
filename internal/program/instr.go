package program

import (
	"iter"

	"github.com/lockstep/lockstep/internal/prim"
)

// Instr is one instruction. Each op reads only the fields that it names.
type Instr struct {
	Op      Op
	In, Out []Operand

	Expr         *Expr
	ReLU         bool
	Window       prim.Window
	Attention    prim.Attention
	Distribution prim.Distribution
	Stream       uint64
	Group        int // 0, or the number of an Update's parameter group
	Rows         RowSpan
	Stage        TableStage
	Host         HostFunc
	Collective   *Collective

	// Reproducible asks a Map or a MatMul for the same bits on every kind of CPU,
	// because all ranks compute it and must agree.
	Reproducible bool

	// Label names the source of the instruction in traces and errors.
	Label string
	// Block is that of the IR node which the instruction computes.
	Block int
	// Phase decides which kinds of step run the instruction.
	Phase Phase
}

// RowSpan places an Update's vectors in a table: they start at its element
// First, and a row has Width elements.
type RowSpan struct {
	First, Width int
	// Packed means that row i of the gradient belongs to the i-th listed row. Only
	// devices with HostMemory are given that.
	Packed bool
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
	// Inherited means that the dense gradients hold what another program has computed.
	Inherited bool
	// Seed differs for every rank and step.
	Seed uint64
	Rule prim.Rule
	// Groups holds the rules of parameter groups 1, 2...
	Groups []prim.Rule
}

// RuleOf returns the rule of a parameter group.
func (s *Step) RuleOf(group int) *prim.Rule {
	if group == 0 || len(s.Groups) == 0 {
		return &s.Rule
	}
	return &s.Groups[group-1]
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
