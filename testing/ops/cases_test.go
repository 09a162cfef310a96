package ops

import (
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// opCase applies a twin to parameters of the given shapes. In its name, "+"
// draws them from (0.2, 0.8) instead of the normal distribution, and "!" marks a
// graph that Gorgonia's Grad cannot handle, so that only WithLoss can train it.
type opCase struct {
	name   string
	shapes shapes
	twin   twin
}

type shapes = [][]int

var (
	scalar = []int{}
	matrix = []int{3, 4}
	column = []int{3, 1}
	cube   = []int{2, 3, 4}
	image  = []int{2, 2, 5, 6}

	tanh     = unary(G.Tanh, math.Tanh)
	exp      = unary(G.Exp, math.Exp)
	log      = unary(G.Log, math.Log)
	neg      = unary(G.Neg, func(x float64) float64 { return -x })
	logistic = unary(G.Sigmoid, sigmoid)
	rectify  = unary(G.Rectify, relu)
	floor    = unary(G.Floor, math.Floor)
	add      = binary(G.Add, plus)
	hadamard = binary(G.HadamardProd, times)
	matmul   = product(G.Mul, "ij,jk->ik")
)

func allCases() []opCase {
	return slices.Concat(unaryCases(), binaryCases(), comparisonCases(), reductionCases(), productCases, viewCases, networkCases, idiomCases, userCases)
}

func unaryCases() (cases []opCase) {
	for name, t := range map[string]twin{
		"Abs": unary(G.Abs, math.Abs), "Sin": unary(G.Sin, math.Sin), "Cos": unary(G.Cos, math.Cos),
		"Exp": exp, "Expm1": unary(G.Expm1, math.Expm1), "Neg": neg, "Tanh": tanh, "Sigmoid": logistic, "Rectify": rectify,
		"Log+": log, "Log2+": unary(G.Log2, math.Log2), "Log1p+": unary(G.Log1p, math.Log1p), "Sqrt+": unary(G.Sqrt, math.Sqrt),
		"Softplus":     unary(G.Softplus, softplus),
		"Square":       unary(G.Square, func(x float64) float64 { return x * x }),
		"Cube":         unary(G.Cube, func(x float64) float64 { return x * x * x }),
		"Inverse+":     unary(G.Inverse, func(x float64) float64 { return 1 / x }),
		"InverseSqrt+": unary(G.InverseSqrt, func(x float64) float64 { return 1 / math.Sqrt(x) }),
		"Mish":         unary(G.Mish, func(x float64) float64 { return x * math.Tanh(softplus(x)) }),
		"LeakyRelu":    unary(func(a *G.Node) (*G.Node, error) { return G.LeakyRelu(a, 0.2) }, func(x float64) float64 { return max(x, 0.2*x) }),
	} {
		for _, shape := range (shapes{scalar, {67}, cube}) {
			cases = append(cases, opCase{fmt.Sprint(name, shape), shapes{shape}, t})
		}
	}
	for name, t := range map[string]twin{
		"Floor": floor, "Ceil": unary(G.Ceil, math.Ceil), "Sign": unary(G.Sign, func(x float64) float64 { return math.Copysign(1, x) }),
	} {
		cases = append(cases, opCase{name, shapes{matrix}, gating(t)})
	}
	return cases
}

// gating multiplies the first argument by a result that has no gradient.
func gating(t twin) twin {
	return twin{
		func(x ...*G.Node) *G.Node { return hadamard.build(x[0], t.build(x...)) },
		func(x ...array) array { return hadamard.want(x[0], t.want(x...)) },
	}
}

func binaryCases() (cases []opCase) {
	for name, op := range map[string]struct {
		plain     binaryOp
		broadcast broadcastOp
		f         func(x, y float64) float64
	}{
		"Add": {G.Add, G.BroadcastAdd, plus}, "Sub": {G.Sub, G.BroadcastSub, minus}, "HadamardProd": {G.HadamardProd, G.BroadcastHadamardProd, times},
		"HadamardDiv+": {G.HadamardDiv, G.BroadcastHadamardDiv, over}, "Pow+": {G.Pow, G.BroadcastPow, math.Pow},
	} {
		for _, s := range []shapes{{matrix, matrix}, {matrix, scalar}, {scalar, matrix}, {scalar, scalar}} {
			cases = append(cases, opCase{fmt.Sprint(name, s), s, binary(op.plain, op.f)})
		}
		for _, s := range []shapes{{matrix, {1, 4}}, {{3, 1}, matrix}, {{3, 1}, {1, 4}}, {cube, {2, 1, 4}}, {{2, 1, 3, 1}, {2, 3, 3, 2}}, {{2, 3, 2, 2}, {1, 3, 1, 1}}} {
			cases = append(cases, opCase{fmt.Sprint("Broadcast", name, s), s, broadcast(op.broadcast, op.f)})
		}
		auto := func(a, b *G.Node) (*G.Node, error) { return G.Auto(op.broadcast, a, b) }
		cases = append(cases,
			opCase{"Auto" + name, shapes{cube, {1, 3, 1}}, binary(auto, op.f)},
			opCase{name + " by a constant", shapes{matrix}, withConstant(op.plain, op.f, 1.5)},
			opCase{name + " by one", shapes{matrix}, withConstant(op.plain, op.f, 1)},
			opCase{name + " of a constant", shapes{matrix}, fromConstant(1.5, op.plain, op.f)},
			opCase{name + " with itself", shapes{matrix}, unary(func(a *G.Node) (*G.Node, error) { return op.plain(a, a) }, func(x float64) float64 { return op.f(x, x) })})
	}
	return append(cases,
		opCase{"Pow of negative numbers", shapes{matrix}, withConstant(G.Pow, math.Pow, 3)},
		opCase{"Pow by a half+", shapes{matrix}, withConstant(G.Pow, math.Pow, 0.5)},
		opCase{"Pow by minus two+", shapes{matrix}, withConstant(G.Pow, math.Pow, -2)},
		opCase{"Div+", shapes{matrix, matrix}, binary(G.Div, over)},
		opCase{"Mul by a scalar", shapes{matrix, scalar}, binary(G.Mul, times)},
		opCase{"Mul of scalars", shapes{scalar, scalar}, binary(G.Mul, times)},
		opCase{"MinBetween", shapes{matrix, matrix}, binary(G.MinBetween, math.Min)},
		opCase{"MaxBetween", shapes{matrix, matrix}, binary(G.MaxBetween, math.Max)},
		opCase{"MaxBetween with itself", shapes{matrix}, unary(func(a *G.Node) (*G.Node, error) { return G.MaxBetween(a, a) }, same)},
		opCase{"BinaryXent+", shapes{matrix, matrix}, binary(G.BinaryXent, func(p, y float64) float64 { return -y*math.Log(p) - (1-y)*math.Log(1-p) })})
}

// comparisonCases compare whole numbers, so that some are equal.
func comparisonCases() (cases []opCase) {
	for name, op := range map[string]struct {
		plain     func(a, b *G.Node, retSame bool) (*G.Node, error)
		broadcast func(a, b *G.Node, retSame bool, left, right []byte) (*G.Node, error)
		holds     func(x, y float64) bool
	}{
		"Lt":  {G.Lt, G.BroadcastLt, func(x, y float64) bool { return x < y }},
		"Lte": {G.Lte, G.BroadcastLte, func(x, y float64) bool { return x <= y }},
		"Gt":  {G.Gt, G.BroadcastGt, func(x, y float64) bool { return x > y }},
		"Gte": {G.Gte, G.BroadcastGte, func(x, y float64) bool { return x >= y }},
		"Eq":  {G.Eq, G.BroadcastEq, func(x, y float64) bool { return x == y }},
		"Ne":  {G.Ne, G.BroadcastNe, func(x, y float64) bool { return x != y }},
	} {
		f := func(x, y float64) float64 { return truth(op.holds(math.Floor(x), math.Floor(y))) }
		plain := binary(func(a, b *G.Node) (*G.Node, error) { return op.plain(floor.build(a), floor.build(b), true) }, f)
		stretched := broadcast(func(a, b *G.Node, left, right []byte) (*G.Node, error) {
			return op.broadcast(floor.build(a), floor.build(b), true, left, right)
		}, f)
		cases = append(cases,
			opCase{name + "!", shapes{{6, 5}, {6, 5}}, gating(plain)},
			opCase{name + " a scalar!", shapes{{6, 5}, scalar}, gating(plain)},
			opCase{"Broadcast" + name + "!", shapes{{6, 5}, {1, 5}}, gating(stretched)},
			opCase{name + " and plus", shapes{{6, 5}, {6, 5}}, gating(plain).then(add)})
	}
	return cases
}

// reductionCases take every set of axes of one to four.
func reductionCases() (cases []opCase) {
	for _, shape := range (shapes{{5}, matrix, column, cube, {2, 3, 4, 2}}) {
		for set := range 1 << len(shape) {
			var axes []int
			for axis := range shape {
				if set>>axis&1 == 1 {
					axes = append(axes, axis)
				}
			}
			which := fmt.Sprint(shape, "over", axes)
			cases = append(cases,
				opCase{"Sum" + which, shapes{shape}, reduction(G.Sum, total, axes...)},
				opCase{"Mean" + which, shapes{shape}, reduction(G.Mean, mean, axes...)},
				opCase{"Max" + which, shapes{shape}, reduction(G.Max, slices.Max, axes...)})
			if len(axes) == 1 || len(axes) == 0 && !slices.Equal(shape, column) {
				cases = append(cases,
					opCase{"SoftMax" + which, shapes{shape}, softmax(axes...)},
					opCase{"LogSoftMax" + which, shapes{shape}, logSoftmax(axes...)},
					opCase{"Sparsemax" + which, shapes{shape}, sparsemax(axes...)})
			}
		}
	}
	keepDims := whole(func(a *G.Node) (*G.Node, error) {
		return G.KeepDims(a, false, func(a *G.Node) (*G.Node, error) { return G.Sum(a, 1) })
	}, func(a array) array { return a.reduced(total, 1) })
	return append(cases,
		opCase{"Sum over axes out of order", shapes{cube}, reduction(G.Sum, total, 2, 0)},
		opCase{"SoftMax of a column, which counts as a vector", shapes{column}, twin{softmax().build, softmax(0).want}},
		opCase{"LogSoftMax of a column, which counts as a vector", shapes{column}, twin{logSoftmax().build, logSoftmax(0).want}},
		opCase{"SoftMax over -1", shapes{cube}, softmax(-1)},
		opCase{"KeepDims", shapes{matrix, matrix}, keepDims.then(broadcast(G.BroadcastSub, minus))},
		opCase{"Norm 1+", shapes{matrix}, norm(0, 1)}, opCase{"Norm 2", shapes{cube}, norm(1, 2)}, opCase{"Norm 3+", shapes{matrix}, norm(1, 3)})
}

var productCases = []opCase{
	{"Mul of vectors", shapes{{4}, {4}}, product(G.Mul, "i,i->")},
	{"Mul of a matrix and a vector", shapes{matrix, {4}}, product(G.Mul, "ij,j->i")},
	{"Mul of a vector and a matrix", shapes{{3}, matrix}, product(G.Mul, "i,ij->j")},
	{"Mul of matrices", shapes{{7, 5}, {5, 19}}, matmul},
	{"Mul of a row and a matrix", shapes{{1, 3}, matrix}, matmul},
	{"Mul of a matrix and a column", shapes{matrix, {4, 1}}, matmul},
	{"Mul of a row and a column", shapes{{1, 4}, {4, 1}}, matmul},
	{"Mul of a column and a row", shapes{{3, 1}, {1, 4}}, matmul},
	{"Mul of a transpose", shapes{matrix, {3, 2}}, transpose(1, 0).then(matmul)},
	{"Mul of a strided slice", shapes{{4, 6}, {3, 2}}, slice(G.S(0, 4, 2), G.S(0, 6, 2)).then(matmul)},
	{"OuterProd", shapes{{3}, {4}}, product(G.OuterProd, "i,j->ij")},
	{"OuterProd square", shapes{{4}, {4}}, product(G.OuterProd, "i,j->ij")},
	{"BatchedMatMul", shapes{cube, {2, 4, 5}}, batched(false, false, "bij,bjk->bik")},
	{"BatchedMatMul AT", shapes{cube, {2, 3, 5}}, batched(true, false, "bji,bjk->bik")},
	{"BatchedMatMul BT", shapes{cube, {2, 5, 4}}, batched(false, true, "bij,bkj->bik")},
	{"BatchedMatMul AT BT", shapes{cube, {2, 5, 3}}, batched(true, true, "bji,bkj->bik")},
	{"BatchedMatMul of one", shapes{{1, 3, 4}, {1, 4, 2}}, batched(false, false, "bij,bjk->bik")},
	{"BatchedMatMul 4-D", shapes{{2, 2, 3, 4}, {2, 2, 4, 2}}, batched(false, false, "abij,abjk->abik")},
	{"BatchedMatMul 4-D of a transpose", shapes{{2, 3, 2, 4}, {2, 2, 3, 4}}, transpose(0, 2, 1, 3).then(batched(false, true, "abij,abkj->abik"))},
	{"Tensordot last with first", shapes{cube, {4, 5}}, tensordot([]int{2}, []int{0}, "abi,ic->abc")},
	{"Tensordot inner axes", shapes{cube, {5, 3, 2}}, tensordot([]int{1}, []int{1}, "aib,cid->abcd")},
	{"Tensordot two axes crossed", shapes{cube, {4, 5, 2}}, tensordot([]int{0, 2}, []int{2, 0}, "iaj,jbi->ab")},
	{"Tensordot all axes", shapes{matrix, matrix}, tensordot([]int{0, 1}, []int{0, 1}, "ij,ij->")},
	{"Tensordot of vectors", shapes{{4}, {4}}, tensordot([]int{0}, []int{0}, "i,i->")},
	{"ReduceAdd", shapes{matrix, matrix, matrix}, twin{
		func(x ...*G.Node) *G.Node { return must(G.ReduceAdd(x)) },
		func(x ...array) array { return add.want(add.want(x...), x[2]) }}},
	{"ReduceMul", shapes{matrix, {4, 2}, {2, 5}}, twin{
		func(x ...*G.Node) *G.Node { return must(G.ReduceMul(x)) },
		func(x ...array) array { return einsum("ij,jk,kl->il", x...) }}},
}

var viewCases = []opCase{
	{"Reshape", shapes{cube}, reshape(4, 6)},
	{"Reshape of a transpose", shapes{cube}, transpose(2, 0, 1).then(reshape(8, 3))},
	{"Reshape of a slice", shapes{cube}, slice(nil, nil, G.S(1, 3)).then(reshape(12))},
	{"Reshape of a scalar", shapes{scalar}, reshape(1, 1)},
	{"Reshape to a scalar", shapes{{1, 1}}, reshape()},
	{"Reshape then an op in place", shapes{matrix, {2, 6}}, reshape(2, 6).then(add).then(tanh)},
	{"Ravel", shapes{cube}, whole(G.Ravel, func(a array) array { return a })},
	{"Transpose by default", shapes{cube}, whole(func(a *G.Node) (*G.Node, error) { return G.Transpose(a) }, func(a array) array { return einsum("abc->cba", a) })},
	{"Transpose twice", shapes{cube}, transpose(1, 2, 0).then(transpose(1, 2, 0))},
	{"Transpose and back", shapes{cube}, transpose(1, 2, 0).then(transpose(2, 0, 1))},
	{"Transpose 5-D", shapes{{2, 3, 1, 2, 2}}, transpose(4, 1, 0, 3, 2)},
	{"Slice a row", shapes{matrix}, slice(G.S(2))},
	{"Slice a column", shapes{matrix}, slice(nil, G.S(3))},
	{"Slice an element", shapes{matrix}, slice(G.S(1), G.S(2))},
	{"Slice an element of a vector", shapes{{5}}, slice(G.S(3))},
	{"Slice all", shapes{matrix}, slice(G.S(0, 3))},
	{"Slice three axes", shapes{{3, 4, 5}}, slice(G.S(1, 3), G.S(2), G.S(1, 5, 2))},
	{"Slice with a step", shapes{{7, 2}}, slice(G.S(1, 7, 3))},
	{"Slice of a slice", shapes{{8, 3}}, slice(G.S(0, 8, 2)).then(slice(G.S(1, 3)))},
	{"Slice of a transpose", shapes{matrix}, transpose(1, 0).then(slice(G.S(1, 3)))},
	{"Slice beyond 256", shapes{{300}}, slice(G.S(258, 290))},
	{"Concat vectors", shapes{{3}, {1}, {4}}, concat(0)},
	{"Concat rows", shapes{{1, 4}, matrix}, concat(0)},
	{"Concat the middle axis", shapes{cube, {2, 1, 4}, cube}, concat(1)},
	{"Concat channels", shapes{{2, 1, 2, 3}, {2, 2, 2, 3}}, concat(1)},
	{"Concat of 256-wide inputs", shapes{{1, 256}, {1, 256}}, concat(1)},
	{"Unconcat", shapes{{3, 6}}, whole(func(a *G.Node) (*G.Node, error) {
		parts, err := G.Unconcat(a, 1, 3)
		return hadamard.build(parts[0], parts[2]), err
	}, func(a array) array { return zip(a.gathered(1, []int{0, 1}), a.gathered(1, []int{4, 5}), times) })},
	{"ByIndices of a vector", shapes{{5}}, byIndices(0, 4, 0, 4)},
	{"ByIndices rows", shapes{matrix}, byIndices(0, 2, 2, 0, 2, 1)},
	{"ByIndices one row", shapes{matrix}, byIndices(0, 1)},
	{"ByIndices columns", shapes{matrix}, byIndices(1, 3, 0, 3)},
	{"ByIndices the middle axis", shapes{cube}, byIndices(1, 2, 2)},
	{"ByIndices the last axis", shapes{cube}, byIndices(2, 1, 3, 1)},
}

var (
	one, two, three = pair{1, 1}, pair{2, 2}, pair{3, 3}
	perChannel      = []int{1, 2, 1, 1}
)

var networkCases = []opCase{
	{"Conv2d", shapes{image, {3, 2, 3, 3}}, conv2d(padded(three, one, one, one))},
	{"Conv2d unpadded", shapes{image, {3, 2, 2, 3}}, conv2d(padded(pair{2, 3}, pair{}, one, one))},
	{"Conv2d 1x1", shapes{image, {3, 2, 1, 1}}, conv2d(padded(one, pair{}, one, one))},
	{"Conv2d strided", shapes{image, {2, 2, 3, 2}}, conv2d(padded(pair{3, 2}, pair{2, 1}, pair{2, 3}, one))},
	{"Conv2d dilated", shapes{image, {2, 2, 2, 3}}, conv2d(padded(pair{2, 3}, pair{1, 2}, pair{1, 2}, pair{3, 2}))},
	{"Conv2d to one pixel", shapes{{1, 1, 3, 3}, {2, 1, 3, 3}}, conv2d(padded(three, pair{}, one, one))},
	{"Conv1d", shapes{{2, 2, 1, 9}, {3, 2, 1, 3}}, conv1d(3, 1, 1, 1)},
	{"Conv1d strided and dilated", shapes{{2, 2, 1, 9}, {3, 2, 1, 3}}, conv1d(3, 2, 2, 2)},
	{"Im2Col", shapes{image}, im2col(padded(pair{2, 3}, pair{1, 0}, pair{2, 1}, pair{1, 2}))},
	{"MaxPool2D", shapes{image}, maxPool(two, two, 0, 0)},
	{"MaxPool2D overlapping", shapes{image}, maxPool(pair{3, 2}, pair{1, 2}, 1, 0)},
	{"MaxPool2D of negative numbers+", shapes{image}, neg.then(maxPool(three, two, 1, 1))},
	{"MaxPool2D with four even pads", shapes{image}, maxPool(three, two, 1, 1, 0, 0)},
	{"MaxPool2D with four uneven pads", shapes{image}, maxPool(three, two, 0, 2, 1, 0)},
	{"MaxPool2D after Rectify", shapes{image}, rectify.then(maxPool(two, two, 0, 0))},
	{"MaxPool2D of ties", shapes{{1, 2, 2, 3}}, upsample(2).then(maxPool(two, two, 0, 0))},
	{"MaxPool1D", shapes{{2, 2, 1, 9}}, twin{
		func(x ...*G.Node) *G.Node { return must(G.MaxPool1D(x[0], 3, 1, 2)) }, maxPool(pair{1, 3}, pair{1, 2}, 0, 1).want}},
	{"AveragePool2D", shapes{image}, averagePool(two, two, 0, 0)},
	{"AveragePool2D overlapping", shapes{image}, averagePool(pair{3, 2}, pair{1, 2}, 1, 0)},
	{"AveragePool2D with four pads", shapes{image}, averagePool(three, two, 0, 2, 1, 0)},
	{"GlobalAveragePool2D!", shapes{image}, whole(G.GlobalAveragePool2D, func(x array) array { return x.reduced(mean, 2, 3) })},
	{"Upsample2D by 1", shapes{{1, 2, 2, 3}}, upsample(1)},
	{"Upsample2D by 3", shapes{{2, 2, 2, 3}}, upsample(3)},
	{"BatchNorm of rows", shapes{{5, 3}, {1, 3}, {1, 3}}, batchNorm(0)},
	{"BatchNorm of sequences", shapes{cube, {1, 3, 1}, {1, 3, 1}}, batchNorm(0, 2)},
	{"BatchNorm of images", shapes{image, perChannel, perChannel}, batchNorm(0, 2, 3)},
	{"BatchNorm with a gain per element", shapes{{5, 3}, {5, 3}, {5, 3}}, batchNorm(0)},
	{"GroupNorm of one group", shapes{image, perChannel, perChannel}, groupNorm(1)},
	{"GroupNorm of one channel each", shapes{image, perChannel, perChannel}, groupNorm(2)},
	{"GroupNorm of rows", shapes{{2, 6}, {1, 6}, {1, 6}}, groupNorm(2)},
	{"CTCLoss summed", shapes{{4, 2, 3}}, logSoftmax().then(ctc(G.ReductionSum, pair{4, 4}, [2][]int{{1, 1}, {2, 1}}, false))},
	{"CTCLoss averaged", shapes{{4, 2, 3}}, logSoftmax().then(ctc(G.ReductionMean, pair{4, 4}, [2][]int{{2, 1}, {1, 2}}, false))},
	{"CTCLoss of a short target", shapes{{4, 2, 3}}, logSoftmax().then(ctc(G.ReductionSum, pair{4, 4}, [2][]int{{2, 1}, {1}}, false))},
	{"CTCLoss of a short input", shapes{{4, 2, 3}}, logSoftmax().then(ctc(G.ReductionSum, pair{4, 3}, [2][]int{{1, 2}, {2, 1}}, false))},
	{"CTCLoss of joined targets", shapes{{4, 2, 3}}, logSoftmax().then(ctc(G.ReductionMean, pair{3, 4}, [2][]int{{1}, {2, 2}}, true))},
	{"CTCLoss of free scores", shapes{{4, 2, 3}}, ctc(G.ReductionSum, pair{4, 2}, [2][]int{{1, 2}, {2}}, true)},
	{"Dropout of none", shapes{matrix}, unary(func(a *G.Node) (*G.Node, error) { return G.Dropout(a, 0) }, same)},
}

// idiomCases are what Gorgonia rewrites as it builds, what the machine treats
// as one op, and ops without a gradient.
var idiomCases = []opCase{
	{"Log of SoftMax", shapes{matrix}, softmax().then(log)},
	{"Log of a weighted SoftMax+", shapes{matrix, matrix}, softmax().then(hadamard).then(log)},
	{"SoftMax of rows far apart", shapes{matrix}, unary(func(a *G.Node) (*G.Node, error) {
		shifts := generate(matrix, func(i []int) float64 { return 800 * float64(i[0]-1) })
		return G.Add(a, shifts.leaf(a.Graph(), a.Dtype(), "shifts"))
	}, same).then(softmax())},
	{"cross-entropy of soft labels", shapes{matrix, matrix}, logSoftmax().then(hadamard).then(reduction(G.Sum, total)).then(neg)},
	{"Log of Sigmoid", shapes{matrix}, logistic.then(log)},
	{"one minus Sigmoid", shapes{matrix}, logistic.then(fromConstant(1, G.Sub, minus))},
	{"Log of one plus", shapes{matrix}, exp.then(withConstant(G.Add, plus, 1)).then(log)},
	{"Log of one minus+", shapes{matrix}, fromConstant(1, G.Sub, minus).then(log)},
	{"Log1p of minus Sigmoid", shapes{matrix}, logistic.then(neg).then(unary(G.Log1p, math.Log1p))},
	{"Exp minus one", shapes{matrix}, exp.then(withConstant(G.Sub, minus, 1))},
	{"BinaryXent of Sigmoid", shapes{matrix, matrix}, logistic.then(binary(G.BinaryXent, func(p, y float64) float64 { return -y*math.Log(p) - (1-y)*math.Log(1-p) }))},
	{"Rectify twice", shapes{matrix}, rectify.then(rectify)},
	{"Rectify of minus Rectify", shapes{matrix}, rectify.then(neg).then(rectify)},
	{"Max of ties", shapes{{1, 2, 2, 3}}, upsample(2).then(reduction(G.Max, slices.Max, 3))},
	{"RMSNorm", shapes{matrix}, whole(func(a *G.Node) (*G.Node, error) {
		return G.BroadcastHadamardProd(a, must(G.InverseSqrt(must(G.Mean(must(G.Square(a)), 1)))), nil, []byte{1})
	}, func(a array) array {
		return zip(a, zip(a, a, times).reduced(mean, 1).mapped(math.Sqrt), over)
	})},
	{"layer norm", shapes{{3, 7}, {1, 7}}, whole(func(a *G.Node) (*G.Node, error) {
		centred := must(G.BroadcastSub(a, must(G.Mean(a, 1)), nil, []byte{1}))
		deviation := must(G.Sqrt(must(G.Add(must(G.Mean(must(G.Square(centred)), 1)), constant(a, normEpsilon)))))
		return G.BroadcastHadamardDiv(centred, deviation, nil, []byte{1})
	}, func(a array) array { return a.normalized(normEpsilon, 1) }).then(broadcast(G.BroadcastHadamardProd, times))},
	{"SizeOf", shapes{matrix}, unary(func(a *G.Node) (*G.Node, error) { return G.Mul(a, must(G.SizeOf(1, a))) }, func(x float64) float64 { return 4 * x })},
	{"At", shapes{matrix}, unary(func(a *G.Node) (*G.Node, error) { return G.Mul(a, must(G.At(counting(a, 2, 3), 1, 2))) }, func(x float64) float64 { return 6 * x })},
	{"At of a parameter", shapes{matrix}, gating(whole(func(a *G.Node) (*G.Node, error) { return G.At(a, 1, 2) },
		func(a array) array { return array{data: []float64{a.at(1, 2)}} }))},
	{"OneHotVector", shapes{matrix}, whole(func(a *G.Node) (*G.Node, error) { return G.Mul(a, G.OneHotVector(2, 4, a.Dtype())) },
		func(a array) array { return a.gathered(1, []int{2}) })},
	{"ConvType from integers", shapes{{3}}, whole(func(a *G.Node) (*G.Node, error) {
		return G.HadamardProd(a, must(G.ConvType(integers(a.Graph(), "counts", []int{3, -1, 7}, 3), tensor.Int, a.Dtype())))
	}, func(a array) array { return zip(a, array{[]int{3}, []float64{3, -1, 7}}, times) })},
	{"ConvType to indices", shapes{matrix}, whole(func(a *G.Node) (*G.Node, error) {
		return G.ByIndices(a, must(G.ConvType(counting(a, 2), a.Dtype(), tensor.Int)), 0)
	}, func(a array) array { return a.gathered(0, []int{1, 2}) })},
}

// counting returns an input that holds 1, 2, 3...
func counting(like *G.Node, shape ...int) *G.Node {
	next := 0.0
	return generate(shape, func([]int) float64 { next++; return next }).leaf(like.Graph(), like.Dtype(), "counting")
}
