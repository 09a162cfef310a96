// Package program is the lowered form of a training step: a fixed list of
// instructions over strided views of buffers. The comments on Op are the
// contract that every device implements.
package program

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
	// Depthwise is a Conv in which each channel has a filter of its own,
	// In[1][C, 1, KH, KW], and reads no other channel. It has no bias or ReLU.
	Depthwise
	// DepthwiseImageGrad is ConvImageGrad for Depthwise.
	DepthwiseImageGrad
	// DepthwiseFilterGrad is ConvFilterGrad for Depthwise.
	DepthwiseFilterGrad
	// Attention sets Out[0][B, H, T, E] = dropout(softmax(Scale·q×kᵀ + masks))×v,
	// as the field Attention describes. Its inputs are q[B, H, T, D],
	// k[B, G, S, D], v[B, G, S, E], the masks [B, H, T, S] and, if it is causal,
	// the scalar offset. Head h uses the keys and values of group h/(H/G).
	// Dropout draws as a Random of the shape [B, H, T, S] would. Operands have a
	// last stride of 1; their other strides are arbitrary, and may be 0 in
	// inputs. Only devices that report FusesAttention are given it.
	Attention
	// AttentionGrad takes Attention's inputs and then the gradient of its result.
	// It makes the gradients of q, k and v, Out[0..2]. The last two have all H
	// heads, which the caller adds up group by group.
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
	// Iota sets element i of the contiguous vector Out[0], which may be Int64, to i.
	Iota
	// NonZero lists in the Int64 vector Out[0] the positions, ascending, at which
	// the float vector In[0] is not zero, and then -1 if there is room. Both are
	// contiguous and equally long.
	NonZero
	// Convert copies the contiguous vector In[0] to Out[0], between a float
	// type and a half type, either way, rounding to nearest even. Float64 goes
	// by way of Float32. It also turns Int64 into a float type.
	Convert
	// Update applies Step.RuleOf(Group) in place to the weights Out[0] and the moments
	// Out[1:], with the gradient In[0] times the scalar In[1]. If that scalar
	// is NaN it changes nothing. All others are contiguous vectors, and an
	// element's result does not depend on its position. With In[2], an Int64
	// vector of distinct row numbers that ends at its first negative one, it
	// changes only those rows: see RowSpan.
	Update
	// BlockNorms sets Out[0][R] to the L2 norm of each row of In[0][R, 256]; both
	// are contiguous. Its bits are the same on every instruction set. Only
	// devices with HostMemory are given it.
	BlockNorms
	// Table is one stage, Stage, in the handling of a gradient that is kept by
	// rows. Only devices with HostMemory are given it.
	Table

	// The executor runs the remaining ops itself; devices never compile them.

	// Host calls the instruction's Host function on contiguous operands.
	Host
	// Start begins Collective, in place on the contiguous vector Out[0]. With
	// In[0], an Int64 scalar that is the same on all ranks, only that many
	// elements take part. Only devices with HostMemory are given one.
	Start
	// Wait holds the compute stream until Collective has finished with Out[0].
	Wait
)

var opNames = [...]string{
	"map", "matmul", "conv", "conv-image-grad", "conv-filter-grad", "maxpool", "maxpool-grad",
	"avgpool", "avgpool-grad", "depthwise", "depthwise-image-grad", "depthwise-filter-grad",
	"attention", "attention-grad", "gather", "scatter-add", "random", "iota", "non-zero", "convert", "update",
	"block-norms", "table", "host", "start", "wait",
}

func (o Op) String() string { return opNames[o] }
