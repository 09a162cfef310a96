package ops

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// recipe is a random graph. Values are numbered in the order they were added.
type recipe struct {
	random *rand.Rand
	steps  []recipeStep
	args   []array
	shapes shapes
	trial  G.Nodes // the graph so far, since Gorgonia decides the shapes
	graph  *G.ExprGraph
}

type recipeStep struct {
	name   string
	twin   twin
	inputs []int
	arg    int // for a parameter, which has no inputs
	used   bool
}

func (r *recipe) param(shape ...int) int {
	a := draw(r.random, shape, false)
	r.steps = append(r.steps, recipeStep{name: "parameter", arg: len(r.args)})
	r.trial = append(r.trial, a.leaf(r.graph, tensor.Float64, fmt.Sprint("p", len(r.args))))
	r.args, r.shapes = append(r.args, a), append(r.shapes, slices.Clone(shape))
	return len(r.steps) - 1
}

func pick[T any](values []T, numbers []int) (picked []T) {
	for _, i := range numbers {
		picked = append(picked, values[i])
	}
	return picked
}

// apply adds an op, unless Gorgonia would merge it with an earlier one.
func (r *recipe) apply(name string, t twin, inputs ...int) int {
	node := t.build(pick(r.trial, inputs)...)
	if earlier := slices.Index(r.trial, node); earlier >= 0 {
		return earlier
	}
	for _, i := range inputs {
		r.steps[i].used = true
	}
	r.steps = append(r.steps, recipeStep{name: name, twin: t, inputs: inputs})
	r.trial, r.shapes = append(r.trial, node), append(r.shapes, slices.Clone(node.Shape()))
	return len(r.steps) - 1
}

// like returns a value of a shape: an earlier one, which makes a branch or a
// shared weight, or else a new parameter.
func (r *recipe) like(shape ...int) int {
	for _, i := range r.random.Perm(len(r.shapes)) {
		if slices.Equal(r.shapes[i], shape) && r.random.IntN(4) > 0 {
			return i
		}
	}
	return r.param(shape...)
}

func (r *recipe) dimension() int { return 2 + r.random.IntN(3) }

func (r *recipe) grow(x int) {
	shape := slices.Clone(r.shapes[x])
	if len(shape) == 0 {
		r.apply("scale", hadamard, r.like(r.dimension(), r.dimension()), x)
		return
	}
	axis, choice := r.random.IntN(len(shape)), r.random.IntN(6)
	with := func(d int) []int { return slices.Replace(slices.Clone(shape), axis, axis+1, d) }
	switch kind := r.random.IntN(18); {
	case kind >= 14 && len(shape) > 1 && size(shape) <= 48:
		r.layer(x, axis, choice)
	case kind <= 1:
		r.apply(fmt.Sprint("unary ", choice), []twin{tanh, logistic, rectify, userUnary, unary(G.Sin, math.Sin), withConstant(G.Mul, times, 0.5)}[choice], x)
	case kind <= 3:
		r.apply(fmt.Sprint("binary ", choice%3), []twin{add, hadamard, binary(G.Sub, minus)}[choice%3], x, r.like(shape...))
	case kind == 4 && len(shape) > 1:
		r.apply(fmt.Sprint("broadcast ", choice%2), []twin{broadcast(G.BroadcastAdd, plus), broadcast(G.BroadcastHadamardProd, times)}[choice%2], x, r.like(with(1)...))
	case kind == 5 && len(shape) > 1:
		axes := r.random.Perm(len(shape))
		r.apply(fmt.Sprint("transpose ", axes), transpose(axes...), x)
	case kind == 6 && shape[axis] > 2:
		bounds := make([]tensor.Slice, axis+1)
		bounds[axis] = []tensor.Slice{G.S(1, shape[axis]), G.S(0, 2), G.S(1), G.S(0, shape[axis]/2*2, 2)}[choice%min(shape[axis], 4)]
		r.apply(fmt.Sprint("slice ", axis, bounds[axis]), slice(bounds...), x)
	case kind == 7:
		t := []twin{reduction(G.Sum, total, axis), reduction(G.Mean, mean, axis), reduction(G.Max, slices.Max, axis)}[choice%3]
		reduced := r.apply(fmt.Sprint("reduce ", choice%3, axis), t, x)
		if len(shape) > 1 && choice < 3 {
			r.apply("centre", broadcast(G.BroadcastSub, minus), x, r.apply("reshape", reshape(with(1)...), reduced))
		}
	case kind == 8 && size(shape) <= 48:
		r.apply(fmt.Sprint("concat ", axis), concat(axis), x, r.like(with(r.dimension())...))
	case kind == 9:
		r.apply(fmt.Sprint("softmax ", choice%2, axis), []twin{softmax(axis), logSoftmax(axis)}[choice%2], x)
	case kind == 10:
		positions := []int{r.random.IntN(shape[axis]), 0, r.random.IntN(shape[axis])}
		r.apply(fmt.Sprint("gather ", axis, positions), byIndices(axis, positions...), x)
	case kind >= 11 && len(shape) == 2 && shape[1] <= 12:
		r.apply("squash", tanh, r.apply("matmul", matmul, x, r.like(shape[1], r.dimension())))
	case kind >= 11 && len(shape) == 3 && shape[2] <= 8:
		r.apply("squash", tanh, r.apply("batched", batched(false, true, "bij,bkj->bik"), x, r.like(shape[0], r.dimension(), shape[2])))
	default:
		r.apply("reshape", reshape(r.factors(size(shape))...), x)
	}
}

// layer spells out something that the machine may treat as one op. Later steps
// are free to use its inner values, which such an op must then still provide.
func (r *recipe) layer(x, axis, choice int) {
	shape := r.shapes[x]
	with := func(d int) []int { return slices.Replace(slices.Clone(shape), axis, axis+1, d) }
	meanOf := func(v int) int {
		return r.apply("reshape", reshape(with(1)...), r.apply(fmt.Sprint("mean ", axis), reduction(G.Mean, mean, axis), v))
	}
	switch {
	case choice == 0:
		centred := r.apply("centre", broadcast(G.BroadcastSub, minus), x, meanOf(x))
		variance := meanOf(r.apply("square", unary(G.Square, func(x float64) float64 { return x * x }), centred))
		deviation := r.apply("sqrt", unary(G.Sqrt, math.Sqrt), r.apply("epsilon", withConstant(G.Add, plus, 0.1), variance))
		r.apply("layer norm", broadcast(G.BroadcastHadamardDiv, over), centred, deviation)
	case choice == 1:
		picked := r.apply("pick", hadamard, r.apply(fmt.Sprint("log-softmax ", axis), logSoftmax(axis), x), r.like(shape...))
		r.apply("scale", hadamard, x, r.apply("cross-entropy", reduction(G.Mean, mean), picked))
	case len(shape) == 2:
		sum := r.apply("bias", broadcast(G.BroadcastAdd, plus), r.apply("matmul", matmul, x, r.like(shape[1], 3)), r.like(1, 3))
		r.apply("dense", []twin{rectify, tanh}[choice%2], sum)
	case len(shape) == 3 && choice < 4:
		scores := r.apply("scores", batched(false, true, "bij,bkj->bik"), x, r.like(shape...))
		attended := r.apply("softmax", softmax(2), r.apply("temper", withConstant(G.Mul, times, 0.3), scores))
		r.apply("attention", batched(false, false, "bij,bjk->bik"), attended, r.like(shape...))
	case len(shape) == 3:
		r.layer(r.apply("reshape", reshape(1, shape[0], shape[1], shape[2]), x), 1, 2+r.random.IntN(4))
	case choice == 2:
		r.apply("average pool", averagePool(two, one, 1, 0), x)
	case choice == 3:
		r.apply("max pool", maxPool(two, two, 1, 1), x)
	default:
		convolved := r.apply("convolution", conv2d(padded(two, one, pair{choice - 3, 2}, one)), x, r.like(2, shape[1], 2, 2))
		r.apply("rectify", rectify, r.apply("bias", broadcast(G.BroadcastAdd, plus), convolved, r.like(1, 2, 1, 1)))
	}
}

// factors splits n into at most four sizes.
func (r *recipe) factors(n int) (sizes []int) {
	for range 6 {
		if d := r.dimension(); n%d == 0 && n > d && len(sizes) < 3 {
			sizes, n = append(sizes, d), n/d
		}
	}
	return append(sizes, n)
}

// newRecipe passes over graphs with large results, whose rounding would swamp a
// finite difference.
func newRecipe(random *rand.Rand) *recipe {
	for {
		r := anyRecipe(random)
		if slices.Max(r.twin().want(r.args...).mapped(math.Abs).data) < 100 {
			return r
		}
	}
}

func anyRecipe(random *rand.Rand) *recipe {
	r := &recipe{random: random, graph: G.NewGraph()}
	r.param(r.dimension(), r.dimension())
	r.param(append([]int{2, 2}[:1+random.IntN(2)], r.dimension(), 2+random.IntN(2))...)
	for range 4 + random.IntN(14) {
		recent := max(len(r.steps)-1-random.IntN(6), 0)
		if shape := r.shapes[recent]; !slices.Contains(shape, 1) {
			r.grow(recent)
		}
	}
	// The result joins all loose ends, so that every value counts.
	var ends []int
	for i, s := range slices.Clone(r.steps) {
		if !s.used && len(r.shapes[i]) > 0 {
			ends = append(ends, r.apply("flatten", reshape(size(r.shapes[i])), i))
		}
	}
	ends = append(ends, r.param(2), r.param(3))
	r.apply("join", concat(0), ends...)
	return r
}

func evaluate[T any](r *recipe, args []T, apply func(step int, inputs []T) T) T {
	var values []T
	for i, s := range r.steps {
		if s.inputs == nil {
			values = append(values, args[s.arg])
		} else {
			values = append(values, apply(i, pick(values, s.inputs)))
		}
	}
	return values[len(values)-1]
}

func (r *recipe) twin() twin {
	return twin{
		func(x ...*G.Node) *G.Node {
			return evaluate(r, x, func(i int, in []*G.Node) *G.Node { return r.steps[i].twin.build(in...) })
		},
		func(x ...array) array {
			return evaluate(r, x, func(i int, in []array) array { return r.steps[i].twin.want(in...).reshaped(r.shapes[i]...) })
		},
	}
}

func (r *recipe) String() string {
	var text strings.Builder
	for i, s := range r.steps {
		fmt.Fprintf(&text, "\nv%d %v = %s of %v", i, r.shapes[i], s.name, s.inputs)
	}
	return text.String()
}
