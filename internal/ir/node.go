// Package ir is the graph of tensor values that the compiler works on. Nodes
// never change: a pass builds a new graph from an old one.
package ir

import (
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Op is what a node computes.
type Op uint8

// The ops: leaves, views, arithmetic, composites, and last the effects.
const (
	// Input is the value of Port.
	Input Op = iota
	// Const has Value in every element.
	Const
	// Random draws from Distribution; Index tells its stream from the others'.
	Random
	// Iota is the vector 0, 1, 2...
	Iota
	// Convert turns Int64 into a float type.
	Convert
	// Apply applies Fn to arguments of its own shape.
	Apply

	// Reshape keeps row-major order.
	Reshape
	// Permute takes its axis i from axis Axes[i] of its argument.
	Permute
	// Expand repeats its argument along axes of size 1.
	Expand
	// Slice takes the elements at Cuts[0].
	Slice

	// Sum reduces Axes to size 1.
	Sum
	// Max reduces Axes to size 1.
	Max
	// Overlay is zero but for the sum of its arguments, each put at its Cut.
	Overlay
	// MatMul multiplies [b..., M, K] by [b..., K, N]. After differentiation it
	// may gain a bias [N] as a third argument, and ReLU.
	MatMul
	// Gather takes the entries of argument 0 along Axes[0] that argument 1 lists.
	Gather
	// ScatterAdd is Gather's gradient.
	ScatterAdd

	// Conv and the ops down to AttentionGrad are the program ops of the same
	// names, with the same arguments. Images are [N, H, W, C].
	Conv
	ConvImageGrad
	ConvFilterGrad
	MaxPool
	MaxPoolGrad
	AvgPool
	AvgPoolGrad
	Depthwise
	DepthwiseImageGrad
	DepthwiseFilterGrad
	// Attention draws its dropout from the stream Index. AttentionGrad has three results.
	Attention
	AttentionGrad
	// Pick is result Index of its argument.
	Pick

	// Write puts its argument into Port at Cuts[0], and is all of Port afterwards.
	Write
	// Host runs a function outside the device.
	Host
	// Collective communicates along axis 0; an all-gather multiplies that axis
	// by the number of ranks and a reduce-scatter divides it. Index is this
	// rank's place among them.
	Collective

	// Unfold turns an image into patches, [N, OH, OW, C·KH·KW]. It is gone before
	// differentiation.
	Unfold
	// Softmax and LogSoftmax work along Axes[0]. With Normalize, they have
	// gradient rules of their own, and are then decomposed.
	Softmax
	LogSoftmax
	// Normalize is (x - mean)·scale, where the three arguments are x, its mean
	// over Axes and the inverse of its deviation. If Exchange is set, those
	// statistics are taken over all replicas, and argument 3 is their count.
	// With a mean that is the constant 0, it is an RMS norm.
	Normalize
	// Clamp limits argument 0 to the range from argument 1 to argument 2, which
	// are constants. Its slope is 0 at the bounds.
	Clamp
	// Detach is its argument, but passes no gradient on.
	Detach
	// Tap is its argument, marked so that GradOf can name it.
	Tap
	// GradOf is the gradient of the loss with respect to its Tap.
	GradOf

	// Loss marks argument 0 to be differentiated, with argument 1 as its gradient.
	// Index is Trained or Inner.
	Loss
	// Store writes its argument to Port.
	Store
	// Accumulate adds its argument to the gradient of Port.
	Accumulate
)

// The roles of a Loss. If a graph has an Inner one, GradOf refers to that, and
// the Trained one may depend on the result.
const (
	Trained = iota
	Inner
)

var opNames = [...]string{
	"input", "const", "random", "iota", "convert", "apply", "reshape", "permute", "expand", "slice", "sum", "max",
	"overlay", "matmul", "gather", "scatter-add", "conv", "conv-image-grad", "conv-filter-grad", "maxpool",
	"maxpool-grad", "avgpool", "avgpool-grad", "depthwise", "depthwise-image-grad", "depthwise-filter-grad",
	"attention", "attention-grad", "pick", "write", "host", "collective", "unfold", "softmax", "logsoftmax",
	"normalize", "clamp", "detach", "tap", "grad-of", "loss", "store", "accumulate",
}

func (o Op) String() string { return opNames[o] }

// IsView reports whether the op only changes how elements are addressed.
func (o Op) IsView() bool { return Reshape <= o && o <= Slice }

// IsEffect reports whether the op matters although it has no value.
func (o Op) IsEffect() bool { return o >= Loss }

// Node is one value or effect.
type Node struct {
	// ID is the node's index in its graph.
	ID    int
	Op    Op
	DType prim.DType
	Shape []int
	Args  []*Node
	Attrs
	Origin
}

// Attrs are the settings of a node. Each op reads only those that it names.
type Attrs struct {
	Fn           prim.Fn
	Distribution prim.Distribution
	ReLU         bool
	Value        float64
	Index        int
	Axes         []int
	Cuts         []Cut
	Window       *prim.Window
	Attention    *prim.Attention
	Port         *Port
	Host         *HostOp
	Exchange     *Exchange
}

// Origin says where a node came from.
type Origin struct {
	// Label names the parameter or operation of the user's graph.
	Label string
	// Block, if above zero, names a block whose activations are computed again
	// in the backward pass.
	Block    int
	Backward bool
}

// Cut picks positions Start, Start+Step... of one axis. A Slot above zero
// names bounds that the user can move between steps.
type Cut struct{ Axis, Start, Step, Slot int }

// Port is an array outside the graph.
type Port struct {
	// Buffer holds the value, row-major from Offset.
	Buffer *program.Buffer
	Offset int
	// Gradient is nil unless the port is a trained parameter.
	Gradient *program.Buffer
	Shape    []int
}

// NewPort makes a port with an external buffer.
func NewPort(name string, dtype prim.DType, shape ...int) *Port {
	return &Port{Buffer: &program.Buffer{Name: name, DType: dtype, Len: prim.Count(shape), Class: program.External}, Shape: shape}
}

// HostOp is an operation that only its owner can run or differentiate.
type HostOp struct {
	Run program.HostFunc
	// Flows says for each argument whether the result has a gradient with respect to it.
	Flows []bool
	// Grad builds the gradients of those arguments of n that are wanted.
	Grad func(b *Builder, n, dy *Node, wanted []bool) ([]*Node, error)
}

// Exchange describes a collective.
type Exchange struct {
	Kind  program.CollectiveKind
	Scope program.Scope
	Mean  bool
	// Deferred makes it part of gradient averaging: a step that only
	// accumulates keeps the local value.
	Deferred bool
}

// Graph lists nodes so that each comes after its arguments. Effects, and Host
// nodes, happen in this order.
type Graph struct{ Nodes []*Node }

// Count returns the number of elements.
func (n *Node) Count() int { return prim.Count(n.Shape) }

// Is reports whether the node applies fn.
func (n *Node) Is(fn prim.Fn) bool { return n.Op == Apply && n.Fn == fn }

// IsConst reports whether every element is known to be value.
func (n *Node) IsConst(value float64) bool { return n.Op == Const && n.Value == value }

// Users returns, by ID, the nodes that take each node, once for each argument.
func (g *Graph) Users() [][]*Node {
	counts, total := make([]int, len(g.Nodes)), 0
	for _, n := range g.Nodes {
		total += len(n.Args)
		for _, arg := range n.Args {
			counts[arg.ID]++
		}
	}
	users, room := make([][]*Node, len(g.Nodes)), make([]*Node, total)
	for id, count := range counts {
		users[id], room = room[:0:count], room[count:]
	}
	for _, n := range g.Nodes {
		for _, arg := range n.Args {
			users[arg.ID] = append(users[arg.ID], n)
		}
	}
	return users
}
