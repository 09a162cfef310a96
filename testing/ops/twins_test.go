package ops

import (
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/testing/conformance/zoo"
)

// twin is one computation written twice: for Gorgonia and for the reference.
// Only the order of the results' elements must agree, not their shapes.
type twin struct {
	build func(x ...*G.Node) *G.Node
	want  func(x ...array) array
}

var must = G.Must

func constant(like *G.Node, v float64) *G.Node { return zoo.Constant(like.Dtype(), v) }

func integers(g *G.ExprGraph, name string, values []int, shape ...int) *G.Node {
	return G.NodeFromAny(g, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)), G.WithName(name))
}

// then feeds the result to next as its first argument; the others pass through.
func (t twin) then(next twin) twin {
	return twin{
		func(x ...*G.Node) *G.Node { return next.build(slices.Concat(G.Nodes{t.build(x...)}, x[1:])...) },
		func(x ...array) array { return next.want(slices.Concat([]array{t.want(x...)}, x[1:])...) },
	}
}

func unary(op func(*G.Node) (*G.Node, error), f func(float64) float64) twin {
	return whole(op, func(a array) array { return a.mapped(f) })
}

func whole(op func(*G.Node) (*G.Node, error), f func(array) array) twin {
	return twin{func(x ...*G.Node) *G.Node { return must(op(x[0])) }, func(x ...array) array { return f(x[0]) }}
}

type binaryOp = func(a, b *G.Node) (*G.Node, error)

func binary(op binaryOp, f func(x, y float64) float64) twin {
	return twin{func(x ...*G.Node) *G.Node { return must(op(x[0], x[1])) }, func(x ...array) array { return zip(x[0], x[1], f) }}
}

func withConstant(op binaryOp, f func(x, y float64) float64, c float64) twin {
	return unary(func(a *G.Node) (*G.Node, error) { return op(a, constant(a, c)) }, func(x float64) float64 { return f(x, c) })
}

func fromConstant(c float64, op binaryOp, f func(x, y float64) float64) twin {
	return unary(func(a *G.Node) (*G.Node, error) { return op(constant(a, c), a) }, func(x float64) float64 { return f(c, x) })
}

type broadcastOp = func(a, b *G.Node, left, right []byte) (*G.Node, error)

// broadcast stretches each operand's axes of size one to the other's size.
func broadcast(op broadcastOp, f func(x, y float64) float64) twin {
	return binary(func(a, b *G.Node) (*G.Node, error) {
		var left, right []byte
		for axis, d := range a.Shape() {
			if other := b.Shape()[axis]; d < other {
				left = append(left, byte(axis))
			} else if other < d {
				right = append(right, byte(axis))
			}
		}
		return op(a, b, left, right)
	}, f)
}

func product(op binaryOp, formula string) twin {
	return twin{func(x ...*G.Node) *G.Node { return must(op(x[0], x[1])) }, func(x ...array) array { return einsum(formula, x[0], x[1]) }}
}

func batched(transA, transB bool, formula string) twin {
	return product(func(a, b *G.Node) (*G.Node, error) { return G.BatchedMatMul(a, b, transA, transB) }, formula)
}

func tensordot(aAxes, bAxes []int, formula string) twin {
	return product(func(a, b *G.Node) (*G.Node, error) { return G.Tensordot(aAxes, bAxes, a, b) }, formula)
}

type axialOp = func(*G.Node, ...int) (*G.Node, error)

func axial(op axialOp, f func(array) array, axes ...int) twin {
	return whole(func(a *G.Node) (*G.Node, error) { return op(a, slices.Clone(axes)...) }, f)
}

func reduction(op axialOp, f func([]float64) float64, axes ...int) twin {
	return axial(op, func(a array) array { return a.reduced(f, axes...) }, axes...)
}

func norm(axis, p int) twin {
	return whole(func(a *G.Node) (*G.Node, error) { return G.Norm(a, axis, p) }, func(a array) array {
		powers := a.mapped(func(x float64) float64 { return math.Pow(x, float64(p)) })
		return powers.reduced(total, axis).mapped(func(x float64) float64 { return math.Pow(x, 1/float64(p)) })
	})
}

// shifted covers the softmaxes, which subtract a figure of each row, then apply
// a function. No axis means the last.
func shifted(op axialOp, figure func([]float64) float64, f func(float64) float64, axis ...int) twin {
	return axial(op, func(a array) array {
		along := len(a.shape) - 1
		if len(axis) > 0 && axis[0] >= 0 {
			along = axis[0]
		}
		return zip(a, a.reduced(figure, along), minus).mapped(f)
	}, axis...)
}

func softmax(axis ...int) twin    { return shifted(G.SoftMax, logSumExp, math.Exp, axis...) }
func logSoftmax(axis ...int) twin { return shifted(G.LogSoftMax, logSumExp, same, axis...) }
func sparsemax(axis ...int) twin  { return shifted(G.Sparsemax, simplexThreshold, relu, axis...) }

func reshape(shape ...int) twin {
	return whole(func(a *G.Node) (*G.Node, error) { return G.Reshape(a, slices.Clone(shape)) }, func(a array) array { return a.reshaped(shape...) })
}

func transpose(axes ...int) twin {
	from, to := "abcde"[:len(axes)], ""
	for _, axis := range axes {
		to += from[axis : axis+1]
	}
	return axial(G.Transpose, func(a array) array { return einsum(from+"->"+to, a) }, axes...)
}

func slice(slices ...tensor.Slice) twin {
	return whole(func(a *G.Node) (*G.Node, error) { return G.Slice(a, slices...) }, func(a array) array {
		for axis, s := range slices {
			if s != nil {
				var positions []int
				for i := s.Start(); i < min(s.End(), a.shape[axis]); i += max(s.Step(), 1) {
					positions = append(positions, i)
				}
				a = a.gathered(axis, positions)
			}
		}
		return a
	})
}

func byIndices(axis int, positions ...int) twin {
	return whole(func(a *G.Node) (*G.Node, error) {
		return G.ByIndices(a, integers(a.Graph(), fmt.Sprint("indices", positions), positions, len(positions)), axis)
	}, func(a array) array { return a.gathered(axis, positions) })
}

func concat(axis int) twin {
	return twin{func(x ...*G.Node) *G.Node { return must(G.Concat(axis, x...)) }, func(x ...array) array {
		shape := slices.Clone(x[0].shape)
		for _, a := range x[1:] {
			shape[axis] += a.shape[axis]
		}
		return generate(shape, func(i []int) float64 {
			from, part := slices.Clone(i), 0
			for ; from[axis] >= x[part].shape[axis]; part++ {
				from[axis] -= x[part].shape[axis]
			}
			return x[part].at(from...)
		})
	}}
}

func padded(size, pad, stride, dilation [2]int) window {
	return window{size, pad, pad, stride, dilation}
}

func conv2d(w window) twin {
	return convolution(w, func(x, filter *G.Node) (*G.Node, error) {
		return G.Conv2d(x, filter, w.size[:], w.before[:], w.stride[:], w.dilation[:])
	})
}

func conv1d(size, pad, stride, dilation int) twin {
	return convolution(padded(pair{1, size}, pair{0, pad}, pair{1, stride}, pair{1, dilation}), func(x, filter *G.Node) (*G.Node, error) {
		return G.Conv1d(x, filter, size, pad, stride, dilation)
	})
}

func convolution(w window, op binaryOp) twin {
	return twin{
		func(x ...*G.Node) *G.Node { return must(op(x[0], x[1])) },
		func(x ...array) array {
			patches, filters := w.patches(x[0], 0), x[1]
			return generate([]int{patches.shape[0], filters.shape[0], patches.shape[2], patches.shape[3]}, func(o []int) (sum float64) {
				each(filters.shape[1:], func(k []int) {
					sum += patches.at(o[0], k[0], o[2], o[3], k[1], k[2]) * filters.at(o[1], k[0], k[1], k[2])
				})
				return sum
			})
		},
	}
}

func im2col(w window) twin {
	return whole(func(x *G.Node) (*G.Node, error) {
		return G.Im2Col(x, w.size[:], w.before[:], w.stride[:], w.dilation[:])
	}, func(x array) array { return einsum("ncyxij->nyxcij", w.patches(x, 0)) })
}

type poolOp = func(x *G.Node, kernel tensor.Shape, pad, stride []int) (*G.Node, error)

// pool takes two or four pads. Four are bottom, top, right and left, as on the tape.
func pool(op poolOp, f func([]float64) float64, padding float64, size, stride pair, pad ...int) twin {
	w := padded(size, pair(pad), stride, pair{})
	if len(pad) == 4 {
		w.after, w.before = pair{pad[0], pad[2]}, pair{pad[1], pad[3]}
	}
	return whole(func(x *G.Node) (*G.Node, error) { return op(x, size[:], pad, stride[:]) }, func(x array) array {
		pooled := w.patches(x, padding).reduced(f, 4, 5)
		return pooled.reshaped(pooled.shape[:4]...)
	})
}

func maxPool(size, stride pair, pad ...int) twin {
	return pool(G.MaxPool2D, slices.Max, math.Inf(-1), size, stride, pad...)
}

func averagePool(size, stride pair, pad ...int) twin {
	return pool(G.AveragePool2D, mean, 0, size, stride, pad...)
}

func upsample(scale int) twin {
	return whole(func(x *G.Node) (*G.Node, error) { return G.Upsample2D(x, scale) }, func(x array) array {
		return generate([]int{x.shape[0], x.shape[1], x.shape[2] * scale, x.shape[3] * scale}, func(i []int) float64 {
			return x.at(i[0], i[1], i[2]/scale, i[3]/scale)
		})
	})
}

const normEpsilon = 1e-3

func batchNorm(axes ...int) twin {
	return twin{func(x ...*G.Node) *G.Node {
		y, _, _, _, err := G.BatchNorm(x[0], x[1], x[2], 0.1, normEpsilon)
		return must(y, err)
	}, func(x ...array) array {
		return zip(zip(x[0].normalized(normEpsilon, axes...), x[1], times), x[2], plus)
	}}
}

func groupNorm(groups int) twin {
	return twin{func(x ...*G.Node) *G.Node {
		return must(G.GroupNorm(x[0], x[1], x[2], groups, x[0].Shape()[1], normEpsilon))
	}, func(x ...array) array {
		rows := x[0].shape[0] * groups
		y := x[0].reshaped(rows, len(x[0].data)/rows).normalized(normEpsilon, 1).reshaped(x[0].shape...)
		return zip(zip(y, x[1], times), x[2], plus)
	}}
}

// ctc takes log-probabilities of [4 frames, 2 samples, 3 labels].
func ctc(reduce G.Reduction, frames pair, targets [2][]int, joined bool) twin {
	lengths, flat := []int{len(targets[0]), len(targets[1])}, slices.Concat(targets[:]...)
	shape := []int{len(flat)}
	if !joined { // the first is the longer
		flat, shape = append(flat, make([]int, lengths[0]-lengths[1])...), []int{2, lengths[0]}
	}
	return whole(func(x *G.Node) (*G.Node, error) {
		g := x.Graph()
		return G.CTCLoss(x, integers(g, "targets", flat, shape...), integers(g, "frames", frames[:], 2), integers(g, "lengths", lengths, 2), reduce)
	}, func(x array) array {
		first, second := alignmentLoss(x, 0, frames[0], targets[0]), alignmentLoss(x, 1, frames[1], targets[1])
		if reduce == G.ReductionMean {
			return array{data: []float64{(first/float64(lengths[0]) + second/float64(lengths[1])) / 2}}
		}
		return array{data: []float64{first + second}}
	})
}

type pair = [2]int

func same(x float64) float64     { return x }
func relu(x float64) float64     { return max(x, 0) }
func sigmoid(x float64) float64  { return 1 / (1 + math.Exp(-x)) }
func softplus(x float64) float64 { return math.Log(1 + math.Exp(x)) }

func truth(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}
