package importer

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/front/inspect"
	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"gorgonia.org/gorgonia"
)

const (
	kindGather = "byIndicesOp"
	kindCTC    = "ctcLossOp"
)

// operation is a node on its way in.
type operation struct {
	*inspect.Fields
	node  *gorgonia.Node
	args  []*ir.Node
	dtype prim.DType
	shape []int
}

// A native builds one kind of Gorgonia's ops. Its result may have any shape
// with the right number of elements, and is nil to leave it to the fallback.
type native func(im *importer, op operation) (*ir.Node, error)

var natives = map[string]native{
	inspect.KindUnary:     infallible(unary),
	inspect.KindBinary:    infallible(binary),
	"minBetween":          elementwise(prim.Min),
	"maxBetween":          elementwise(prim.Max),
	"linAlgBinOp":         product,
	"tensordotOp":         tensordot,
	"sumOp":               reduction(ir.Sum),
	"maxOp":               reduction(ir.Max),
	inspect.KindSize:      infallible(size),
	"reshapeOp":           infallible(func(_ *importer, op operation) *ir.Node { return op.args[0] }),
	"transposeOp":         infallible(func(im *importer, op operation) *ir.Node { return im.Permute(op.args[0], op.Ints("pattern")...) }),
	"repeatOp":            infallible(repeat),
	inspect.KindSlice:     infallible(slice),
	inspect.KindConcat:    concat,
	"atOp":                at,
	kindGather:            gather,
	inspect.KindSoftmax:   softmax,
	"sparsemaxOp":         sparsemax,
	kindCTC:               ctcLoss,
	"im2colOp":            infallible(unfold),
	"maxPoolOp":           pool(ir.MaxPool),
	"avgPoolOp":           pool(ir.AvgPool),
	"globalAveragePoolOp": infallible(func(im *importer, op operation) *ir.Node { return im.Mean(op.args[0], 2, 3) }),
	"upsampleOp":          infallible(upsample),
	kindBatchNorm:         batchNorm,
	"GroupNormOp":         groupNorm,
	inspect.KindDropout:   dropout,
	inspect.KindRandom:    random,
}

func infallible(build func(im *importer, op operation) *ir.Node) native {
	return func(im *importer, op operation) (*ir.Node, error) { return build(im, op), nil }
}

func (im *importer) operation(op operation) (*ir.Node, error) {
	if own, ok := op.node.Op().(*layer.Op); ok {
		value := own.Build(im.layers(), op.args)
		return value, value.Verify()
	}
	kind := inspect.Kind(op.node)
	floats := op.args
	if kind == kindGather || kind == kindCTC { // the rest are integers
		floats = floats[:1]
	}
	// Devices do arithmetic on floats alone, but a reshape does none.
	isNative := kind == "reshapeOp" ||
		op.dtype.IsFloat() && !slices.ContainsFunc(floats, func(arg *ir.Node) bool { return arg.DType != op.dtype })
	if build := natives[kind]; build != nil && isNative {
		op.Fields = inspect.FieldsOf(op.node)
		value, err := build(im, op)
		if err = cmp.Or(op.Err(), err); err != nil {
			return nil, err
		}
		if value != nil {
			return value, value.Verify()
		}
	}
	return im.fallback(op), nil
}

var unaryFns = map[string]prim.Fn{
	"abs": prim.Abs, "sign": prim.Sign, "ceil": prim.Ceil, "floor": prim.Floor, "sin": prim.Sin, "cos": prim.Cos,
	"exp": prim.Exp, "ln": prim.Log, "neg": prim.Neg, "sqrt": prim.Sqrt, "tanh": prim.Tanh, "sigmoid": prim.Sigmoid,
	"log1p": prim.Log1p, "expm1": prim.Expm1, "softplus": prim.Softplus,
}

func unary(im *importer, op operation) *ir.Node {
	x, name := op.args[0], operationName(op.node)
	if fn, ok := unaryFns[name]; ok {
		return im.Apply(fn, x)
	}
	switch name {
	case "log2":
		return im.With(prim.Div, im.Apply(prim.Log, x), math.Ln2)
	case "square":
		return im.Mul(x, x)
	case "cube":
		return im.Mul(x, x, x)
	case "inv":
		return im.inverse(x)
	case "invSqrt":
		return im.inverse(im.Apply(prim.Sqrt, x))
	}
	return nil
}

func (im *importer) inverse(x *ir.Node) *ir.Node { return im.Apply(prim.Div, im.Fill(x, 1), x) }

var binaryFns = map[string]prim.Fn{
	"+": prim.Add, "-": prim.Sub, "⊙": prim.Mul, "÷": prim.Div, "^": prim.Pow,
	"<": prim.Less, ">": prim.Less, "<=": prim.LessEq, ">=": prim.LessEq, "==": prim.Equal, "!=": prim.NotEqual,
}

func binary(im *importer, op operation) *ir.Node {
	name := operationName(op.node)
	fn, ok := binaryFns[name]
	if !ok {
		return nil
	}
	if name[0] == '>' {
		op.args = []*ir.Node{op.args[1], op.args[0]}
	}
	return im.pairwise(fn, op)
}

func (im *importer) pairwise(fn prim.Fn, op operation) *ir.Node {
	return im.Op(ir.Apply, op.shape, ir.Attrs{Fn: fn}, im.fit(op.args[0], op.shape), im.fit(op.args[1], op.shape))
}

func elementwise(fn prim.Fn) native {
	return infallible(func(im *importer, op operation) *ir.Node { return im.pairwise(fn, op) })
}

// checkAxes returns an error unless x has all the axes.
func checkAxes(x *ir.Node, axes ...int) error {
	if slices.ContainsFunc(axes, func(axis int) bool { return axis < 0 || axis >= len(x.Shape) }) {
		return fmt.Errorf("the shape %v has no axis %v", x.Shape, axes)
	}
	return nil
}

func reduction(reduce ir.Op) native {
	return func(im *importer, op operation) (*ir.Node, error) {
		axes := op.Ints("along")
		if err := checkAxes(op.args[0], axes...); err != nil {
			return nil, err
		}
		return im.Reduce(reduce, op.args[0], axes...), nil
	}
}

func size(im *importer, op operation) *ir.Node {
	if shape := op.args[0].Shape; len(shape) > 0 {
		return im.Const(op.dtype, float64(shape[op.Int("axis")]))
	}
	return im.Const(op.dtype, 1)
}

// Gorgonia's linear-algebra operators, in the order of its own constants.
const (
	matrixProduct = iota
	matrixVectorProduct
	dotProduct
	outerProduct
	batchedProduct
)

func product(im *importer, op operation) (*ir.Node, error) {
	x, y := op.args[0], op.args[1]
	if op.Bool("transA") {
		x = im.Transpose(x)
	}
	switch op.Int("āBinaryOperator") {
	case matrixProduct, batchedProduct:
		if op.Bool("transB") {
			y = im.Transpose(y)
		}
	case matrixVectorProduct:
		y = im.Reshape(y, y.Count(), 1)
	case dotProduct:
		x, y = im.Reshape(x, 1, x.Count()), im.Reshape(y, y.Count(), 1)
	case outerProduct:
		x, y = im.Reshape(x, x.Count(), 1), im.Reshape(y, 1, y.Count())
	default:
		return nil, nil
	}
	if len(x.Shape) != len(y.Shape) {
		return nil, fmt.Errorf("the shapes %v and %v cannot be multiplied", x.Shape, y.Shape)
	}
	return im.MatMul(x, y), nil
}

func tensordot(im *importer, op operation) (*ir.Node, error) {
	xAxes, yAxes := op.Ints("aAxes"), op.Ints("bAxes")
	if err := cmp.Or(checkAxes(op.args[0], xAxes...), checkAxes(op.args[1], yAxes...)); err != nil {
		return nil, err
	}
	free := func(x *ir.Node, contracted []int) []int {
		return slices.DeleteFunc(ir.Axes(len(x.Shape)), func(axis int) bool { return slices.Contains(contracted, axis) })
	}
	depth := prim.Count(ir.Permuted(op.args[0].Shape, xAxes))
	x := im.Permute(op.args[0], slices.Concat(free(op.args[0], xAxes), xAxes)...)
	y := im.Permute(op.args[1], slices.Concat(yAxes, free(op.args[1], yAxes))...)
	return im.MatMul(im.Reshape(x, x.Count()/depth, depth), im.Reshape(y, depth, y.Count()/depth)), nil
}
