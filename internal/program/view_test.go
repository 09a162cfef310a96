package program

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func addresses(o Operand) []int {
	all := []int{o.Offset}
	for axis, size := range o.Shape {
		var next []int
		for _, at := range all {
			for i := range size {
				next = append(next, at+i*o.Strides[axis])
			}
		}
		all = next
	}
	return all
}

func randomShape(random *rand.Rand, factors []int) []int {
	shape := slices.Repeat([]int{1}, 1+random.IntN(4))
	for _, factor := range factors {
		shape[random.IntN(len(shape))] *= factor
	}
	return shape
}

func TestReshapeKeepsEveryAddressOrRefuses(t *testing.T) {
	random, factors, accepted := rand.New(rand.NewPCG(3, 4)), []int{2, 2, 3}, 0
	for range 5000 {
		shape := randomShape(random, factors)
		wider, axis := slices.Clone(shape), random.IntN(len(shape))
		step := 1 + random.IntN(2)
		wider[axis] = shape[axis]*step + random.IntN(2)
		view := Contiguous(&Buffer{}, 5, wider...).Slice(axis, 0, step, shape[axis], 0)
		if random.IntN(2) == 0 {
			view = view.Select(random.Perm(len(shape)))
		}
		to := randomShape(random, factors)
		reshaped, ok := view.Reshape(to)
		if ok && !slices.Equal(addresses(reshaped), addresses(view)) || !ok && view.IsContiguous() {
			t.Fatalf("%v as %v gave %v, %t", view, to, reshaped, ok)
		}
		if ok && !view.IsContiguous() {
			accepted++
		}
	}
	if accepted < 500 {
		t.Errorf("only %d strided views were reshaped without a copy", accepted)
	}
}
