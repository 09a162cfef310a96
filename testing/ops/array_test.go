package ops

import (
	"math"
	"slices"
	"strings"
)

// array is the reference's tensor. It shares no code with the machine.
type array struct {
	shape []int
	data  []float64
}

func size(shape []int) int {
	n := 1
	for _, d := range shape {
		n *= d
	}
	return n
}

// each visits the indices of a shape in row-major order.
func each(shape []int, visit func(index []int)) {
	index := make([]int, len(shape))
	for i := range size(shape) {
		for axis := len(shape) - 1; axis >= 0; axis-- {
			index[axis], i = i%shape[axis], i/shape[axis]
		}
		visit(index)
	}
}

func generate(shape []int, element func(index []int) float64) array {
	a := array{shape: slices.Clone(shape)}
	each(shape, func(index []int) { a.data = append(a.data, element(index)) })
	return a
}

func zeros(shape ...int) array { return array{slices.Clone(shape), make([]float64, size(shape))} }

// offset broadcasts a scalar, and axes of size one.
func (a array) offset(index []int) (offset int) {
	for axis, d := range a.shape {
		offset = offset*d + min(index[axis], d-1)
	}
	return offset
}

func (a array) at(index ...int) float64 { return a.data[a.offset(index)] }

func (a array) reshaped(shape ...int) array { return array{shape, a.data} }

func (a array) mapped(f func(float64) float64) array {
	return generate(a.shape, func(i []int) float64 { return f(a.at(i...)) })
}

func zip(a, b array, f func(x, y float64) float64) array {
	shape := slices.Clone(a.shape)
	if len(shape) == 0 {
		shape = slices.Clone(b.shape)
	}
	for axis, d := range b.shape {
		shape[axis] = max(shape[axis], d)
	}
	return generate(shape, func(i []int) float64 { return f(a.at(i...), b.at(i...)) })
}

// reduced keeps the reduced axes, with size one. No axes means all.
func (a array) reduced(f func([]float64) float64, axes ...int) array {
	out := array{shape: slices.Clone(a.shape)}
	for axis := range out.shape {
		if len(axes) == 0 || slices.Contains(axes, axis) {
			out.shape[axis] = 1
		}
	}
	groups := make([][]float64, size(out.shape))
	each(a.shape, func(i []int) { groups[out.offset(i)] = append(groups[out.offset(i)], a.at(i...)) })
	for _, group := range groups {
		out.data = append(out.data, f(group))
	}
	return out
}

// gathered picks positions along an axis.
func (a array) gathered(axis int, positions []int) array {
	shape := slices.Clone(a.shape)
	shape[axis] = len(positions)
	return generate(shape, func(i []int) float64 {
		from := slices.Clone(i)
		from[axis] = positions[i[axis]]
		return a.at(from...)
	})
}

func (a array) normalized(epsilon float64, axes ...int) array {
	centred := zip(a, a.reduced(mean, axes...), minus)
	variance := zip(centred, centred, times).reduced(mean, axes...)
	return zip(centred, variance, func(x, v float64) float64 { return x / math.Sqrt(v+epsilon) })
}

// einsum evaluates a formula such as "ij,jk->ik".
func einsum(formula string, operands ...array) array {
	left, right, _ := strings.Cut(formula, "->")
	inputs := strings.Split(left, ",")
	letters, sizes := "", []int{}
	for i, input := range inputs {
		for axis, letter := range input {
			if !strings.ContainsRune(letters, letter) {
				letters, sizes = letters+string(letter), append(sizes, operands[i].shape[axis])
			}
		}
	}
	pick := func(axes string, from []int) (picked []int) {
		for _, letter := range axes {
			picked = append(picked, from[strings.IndexRune(letters, letter)])
		}
		return picked
	}
	out := zeros(pick(right, sizes)...)
	each(sizes, func(index []int) {
		product := 1.0
		for i, input := range inputs {
			product *= operands[i].at(pick(input, index)...)
		}
		out.data[out.offset(pick(right, index))] += product
	})
	return out
}

// window is the geometry of a convolution or pool, each as {vertical, horizontal}.
type window struct{ size, before, after, stride, dilation [2]int }

func (w window) dilationOf(axis int) int { return max(w.dilation[axis], 1) }

// patches gives [batch, channel, out row, out column, tap row, tap column].
func (w window) patches(x array, padding float64) array {
	var out [2]int
	for axis := range out {
		out[axis] = (x.shape[2+axis]+w.before[axis]+w.after[axis]-w.dilationOf(axis)*(w.size[axis]-1)-1)/w.stride[axis] + 1
	}
	return generate([]int{x.shape[0], x.shape[1], out[0], out[1], w.size[0], w.size[1]}, func(i []int) float64 {
		from := []int{i[0], i[1], 0, 0}
		for axis := range out {
			from[2+axis] = i[2+axis]*w.stride[axis] - w.before[axis] + i[4+axis]*w.dilationOf(axis)
			if from[2+axis] < 0 || from[2+axis] >= x.shape[2+axis] {
				return padding
			}
		}
		return x.at(from...)
	})
}

func plus(x, y float64) float64  { return x + y }
func minus(x, y float64) float64 { return x - y }
func times(x, y float64) float64 { return x * y }
func over(x, y float64) float64  { return x / y }

func total(xs []float64) (sum float64) {
	for _, x := range xs {
		sum += x
	}
	return sum
}

func mean(xs []float64) float64 { return total(xs) / float64(len(xs)) }

func logSumExp(xs []float64) (sum float64) {
	largest := slices.Max(xs)
	for _, x := range xs {
		sum += math.Exp(x - largest)
	}
	return largest + math.Log(sum)
}

// simplexThreshold finds by bisection the t for which the parts above t sum to 1.
func simplexThreshold(xs []float64) float64 {
	low, high := slices.Max(xs)-1, slices.Max(xs)
	for range 60 {
		middle, sum := (low+high)/2, 0.0
		for _, x := range xs {
			sum += max(x-middle, 0)
		}
		if sum > 1 {
			low = middle
		} else {
			high = middle
		}
	}
	return low
}

// alignmentLoss is CTC by brute force: it sums over every path that, with
// repeats and then blanks removed, spells the target.
func alignmentLoss(logProbs array, sample, frames int, target []int) float64 {
	likelihood := 0.0
	each(slices.Repeat([]int{logProbs.shape[2]}, frames), func(path []int) {
		spelt := slices.DeleteFunc(slices.Compact(slices.Clone(path)), func(label int) bool { return label == 0 })
		if slices.Equal(spelt, target) {
			logProb := 0.0
			for frame, label := range path {
				logProb += logProbs.at(frame, sample, label)
			}
			likelihood += math.Exp(logProb)
		}
	})
	return -math.Log(likelihood)
}
