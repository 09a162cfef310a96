package importer

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

var (
	toChannelsLast  = []int{0, 2, 3, 1}
	toChannelsFirst = []int{0, 3, 1, 2}
)

func softmax(im *importer, op operation) (*ir.Node, error) {
	x, axis, kind := op.args[0], op.Int("axis"), ir.Softmax
	if axis == -1 && op.node.Shape().IsColVec() { // Gorgonia takes a column as a vector
		axis = 0
	} else if axis < 0 {
		axis += len(x.Shape)
	}
	if op.Bool("isLog") {
		kind = ir.LogSoftmax
	}
	return im.Op(kind, x.Shape, ir.Attrs{Axes: []int{axis}}, x), nil
}

func unfold(im *importer, op operation) *ir.Node {
	window := &prim.Window{
		Size: op.Pair("h", "w"), Stride: op.Pair("strideH", "strideW"),
		Pad: op.Pair("padH", "padW"), Dilation: op.Pair("dilationH", "dilationW"),
	}
	return im.Op(ir.Unfold, op.shape, ir.Attrs{Window: window}, im.Permute(op.args[0], toChannelsLast...))
}

func pool(kind ir.Op) native {
	return func(im *importer, op operation) (*ir.Node, error) {
		// Of four pads, the tape puts those that it calls south and east first.
		w := &prim.Window{
			Size: op.Pair("h", "w"), Stride: op.Pair("strideH", "strideW"),
			Pad: op.Pair("padSouth", "padEast"), Dilation: [2]int{1, 1},
		}
		for side := range 2 {
			lastStart := (op.shape[2+side]-1)*w.Stride[side] - w.Pad[side]
			if kind == ir.MaxPool && (w.Pad[side] >= w.Size[side] || lastStart >= op.args[0].Shape[2+side]) {
				return nil, fmt.Errorf("a window of %v lies wholly in the padding; make the padding smaller than the window", w.Size)
			}
		}
		image := im.Permute(op.args[0], toChannelsLast...)
		return im.Permute(im.Op(kind, ir.Permuted(op.shape, toChannelsLast), ir.Attrs{Window: w}, image), toChannelsFirst...), nil
	}
}

// moments are the statistics of x over some axes, and how many elements made each.
type moments struct{ mean, variance, count *ir.Node }

// normalize standardises x over axes, and over all replicas too if exchange is set.
func (im *importer) normalize(x *ir.Node, axes []int, epsilon float64, exchange *ir.Exchange) (*ir.Node, moments) {
	total := func(sum *ir.Node) *ir.Node {
		if exchange != nil {
			return im.AllReduce(sum, *exchange)
		}
		return sum
	}
	sum := im.Reduce(ir.Sum, x, axes...)
	count := im.Fill(sum, float64(x.Count()/sum.Count()))
	if exchange != nil {
		rows := sum.Shape[0]
		both := total(im.Concat(0, sum, count))
		sum, count = im.Range(both, 0, 0, rows), im.Range(both, 0, rows, rows)
	}
	mean := im.Apply(prim.Div, sum, count)
	centred := im.Apply(prim.Sub, x, mean)
	variance := im.Apply(prim.Div, total(im.Reduce(ir.Sum, im.Mul(centred, centred), axes...)), count)
	args := []*ir.Node{x, mean, im.inverseDeviation(variance, epsilon)}
	if exchange != nil {
		args = append(args, count)
	}
	return im.Op(ir.Normalize, x.Shape, ir.Attrs{Axes: axes, Exchange: exchange}, args...), moments{mean, variance, count}
}

func (im *importer) inverseDeviation(variance *ir.Node, epsilon float64) *ir.Node {
	return im.inverse(im.Apply(prim.Sqrt, im.With(prim.Add, variance, epsilon)))
}

func batchNorm(im *importer, op operation) (*ir.Node, error) {
	x, norm, epsilon := op.args[0], im.model.norms[op.node], op.Float("epsilon")
	if norm == nil {
		return nil, nil
	}
	perChannel := ir.Resized(slices.Repeat([]int{1}, len(x.Shape)), 1, x.Shape[1])
	running := func(leaf *Leaf) *ir.Node { return im.Reshape(im.Input(leaf.Port), perChannel...) }
	if im.evaluate || !op.Bool("training") {
		return im.Mul(im.Apply(prim.Sub, x, running(norm.mean)), im.inverseDeviation(running(norm.variance), epsilon)), nil
	}
	var exchange *ir.Exchange
	if config := im.model.Config; config.SyncBatchNorm && config.Replicas > 1 {
		exchange = &ir.Exchange{Scope: program.Replicas}
	}
	y, batch := im.normalize(x, slices.Delete(ir.Axes(len(x.Shape)), 1, 2), epsilon, exchange)
	momentum := op.Float("momentum")
	track := func(leaf *Leaf, observed *ir.Node) {
		im.Store(leaf.Port, im.Apply(prim.Add, im.With(prim.Mul, observed, momentum), im.With(prim.Mul, running(leaf), 1-momentum)))
	}
	track(norm.mean, batch.mean)
	freedom := im.With(prim.Max, im.With(prim.Sub, batch.count, 1), 1)
	track(norm.variance, im.Mul(batch.variance, im.Apply(prim.Div, batch.count, freedom)))
	return y, nil
}

func groupNorm(im *importer, op operation) (*ir.Node, error) {
	x, groups := op.args[0], op.Int("numGroups")
	if len(x.Shape) < 2 || groups < 1 || x.Shape[1]%groups != 0 {
		return nil, fmt.Errorf("the channels of the shape %v do not divide into %d groups", x.Shape, groups)
	}
	grouped := im.Reshape(x, slices.Concat([]int{x.Shape[0], groups, x.Shape[1] / groups}, x.Shape[2:])...)
	y, _ := im.normalize(grouped, ir.Axes(len(grouped.Shape))[2:], op.Float("epsilon"), nil)
	return y, nil
}

func (im *importer) draw(distribution prim.Distribution, dtype prim.DType, shape []int) *ir.Node {
	return im.layers().Draw(distribution, dtype, shape)
}

func dropout(im *importer, op operation) (*ir.Node, error) {
	x, keep := op.args[0], 1-op.Float("probability")
	switch {
	case !(0 <= keep && keep <= 1):
		return nil, fmt.Errorf("the dropout probability %v is not from 0 to 1", 1-keep)
	case im.evaluate || !op.Bool("isTraining") || keep == 1:
		return x, nil
	case keep == 0:
		return im.With(prim.Mul, x, 0), nil
	}
	kept := im.With(prim.Less, im.draw(prim.Uniform, x.DType, x.Shape), keep)
	return im.Mul(x, im.With(prim.Mul, kept, 1/keep)), nil
}

// Gorgonia's kinds of random node, in the order of its own constants.
const (
	uniformNode = iota
	gaussianNode
	binomialNode
)

func random(im *importer, op operation) (*ir.Node, error) {
	a, b := op.Float("a"), op.Float("b")
	switch op.Int("which") {
	case uniformNode:
		return im.With(prim.Add, im.With(prim.Mul, im.draw(prim.Uniform, op.dtype, op.shape), b-a), a), nil
	case gaussianNode:
		return im.With(prim.Add, im.With(prim.Mul, im.draw(prim.Normal, op.dtype, op.shape), b), a), nil
	case binomialNode:
		if a < 1 {
			return im.Const(op.dtype, 0, op.shape...), nil
		}
		trials := im.draw(prim.Uniform, op.dtype, []int{prim.Count(op.shape), int(a)})
		return im.Reduce(ir.Sum, im.With(prim.Less, trials, b), 1), nil
	}
	return nil, fmt.Errorf("this kind of random node is not supported")
}
