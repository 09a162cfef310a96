package nn

import (
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
)

// Reduction says what becomes of the losses of single targets.
type Reduction int

const (
	// Mean averages them, to a scalar.
	Mean Reduction = iota
	// Sum adds them, to a scalar.
	Sum
	// None keeps them, in the targets' shape.
	None
)

// Ignored is the target that CrossEntropy leaves out by default.
const Ignored = -100

// CrossEntropyOptions are the settings of CrossEntropy. The zero value has PyTorch's defaults.
type CrossEntropyOptions struct {
	// Ignore points at the target that counts for nothing; nil stands for Ignored.
	Ignore *int
	// Smoothing is the share of each target that is spread evenly over all classes.
	Smoothing float64
	Reduction Reduction
}

// CrossEntropy is the negative log-likelihood of integer targets [...] under the
// softmax of logits [..., classes]. The mean is over the targets that are not
// ignored, and is NaN if there are none. A target out of range fails the run.
func CrossEntropy(logits, targets *gorgonia.Node, opts CrossEntropyOptions) (*gorgonia.Node, error) {
	c := begin("CrossEntropy", logits, targets)
	last, ok := c.axis(-1)
	if !ok || !c.floats(logits) {
		return nil, c.err
	}
	classes := layer.Range{Limit: logits.Shape()[last], Ignored: Ignored, Ignores: true}
	if opts.Ignore != nil {
		classes.Ignored = *opts.Ignore
	}
	c.require(isInteger(targets) && has(targets, logits.Shape()[:last]...), "the logits must be [..., classes], and the targets [...] of tensor.Int")
	c.require(0 <= opts.Smoothing && opts.Smoothing <= 1, fmt.Sprintf("the smoothing %v is not from 0 to 1", opts.Smoothing))
	c.Settings = fmt.Sprintf("ignoring %d, smoothing %v, ", classes.Ignored, opts.Smoothing)
	name := targets.Name()
	return c.loss(opts.Reduction, func(b *builder, args []*ir.Node) (losses, count *ir.Node) {
		rows := args[1].Count()
		checked := b.Reshape(b.CheckedIndices(name, args[1], classes), rows)
		losses, counted := b.CrossEntropy(b.Reshape(args[0], rows, classes.Limit), checked, classes.Ignored, opts.Smoothing)
		return losses, b.Reduce(ir.Sum, counted, 0)
	})
}

// BCEWithLogits is the binary cross-entropy of sigmoid(logits) against targets of
// the same shape: floats from 0 to 1, or the integers 0 and 1.
func BCEWithLogits(logits, targets *gorgonia.Node, reduction Reduction) (*gorgonia.Node, error) {
	c := begin("BCEWithLogits", logits, targets)
	if !c.floats(logits) {
		return nil, c.err
	}
	c.require(has(targets, logits.Shape()...) && (isInteger(targets) || targets.Dtype() == logits.Dtype()),
		"the targets must have the logits' shape, and their type or tensor.Int")
	name := targets.Name()
	return c.loss(reduction, func(b *builder, args []*ir.Node) (losses, count *ir.Node) {
		x, y := args[0], args[1]
		if !y.DType.IsFloat() {
			y = b.Convert(b.CheckedIndices(name, y, layer.Range{Limit: 2}), x.DType)
		}
		return b.BinaryCrossEntropy(x, y), b.Const(x.DType, float64(x.Count()), 1)
	})
}

// loss ends a call whose second operand is the targets. build gives each target's
// loss, and as a vector of one element what a mean divides by.
func (c *call) loss(reduction Reduction, build func(b *builder, args []*ir.Node) (losses, count *ir.Node)) (*node, error) {
	c.require(Mean <= reduction && reduction <= None, fmt.Sprintf("the reduction %d is not Mean, Sum or None", reduction))
	c.Settings += fmt.Sprint("reduction ", reduction)
	var shape []int
	if reduction == None {
		shape = c.operands[1].Shape()
	}
	return c.end(c.operands[0].Dtype(), shape, func(b *builder, args []*ir.Node) *ir.Node {
		losses, count := build(b, args)
		if reduction != None {
			losses = b.Reduce(ir.Sum, b.Reshape(losses, losses.Count()), 0)
		}
		if reduction == Mean {
			losses = b.Apply(prim.Div, losses, count)
		}
		return b.Reshape(losses, shape...)
	})
}
