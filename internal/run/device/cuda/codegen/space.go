package codegen

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// axis is one loop of a Map, with a stride for each operand.
type axis struct {
	size    int
	strides []int
}

// space is a nest of loops, innermost first.
type space []axis

// spaceOf returns the views' axes that pass the filter, leaving out those of
// size 1.
func spaceOf(views []view, wanted func(axis int) bool) space {
	var s space
	for i, size := range slices.Backward(views[0].shape) {
		if size == 1 || !wanted(i) {
			continue
		}
		a := axis{size, make([]int, len(views))}
		for j, v := range views {
			a.strides[j] = v.strides[i]
		}
		s = append(s, a)
	}
	return s
}

// along orders the loops as one operand lies in memory, so that neighbouring
// threads touch neighbouring elements of it, and joins those that every
// operand crosses as one.
func (s space) along(operand int) space {
	slices.SortStableFunc(s, func(a, b axis) int { return cmp.Compare(a.distance(operand), b.distance(operand)) })
	var joined space
	for _, a := range s {
		if last := len(joined) - 1; last >= 0 && joined[last].continuesInto(a) {
			joined[last].size *= a.size
			continue
		}
		joined = append(joined, a)
	}
	return joined
}

// distance is the operand's stride, with a broadcast as the farthest of all.
func (a axis) distance(operand int) uint { return uint(a.strides[operand] - 1) }

func (a axis) continuesInto(outer axis) bool {
	return slices.EqualFunc(a.strides, outer.strides, func(in, out int) bool { return in*a.size == out })
}

func (s space) count() int {
	n := 1
	for _, a := range s {
		n *= a.size
	}
	return n
}

// locate writes the code that takes the flat index named point apart, and
// returns each operand's offset there as an expression.
func (s space) locate(b *builder, point string, operands int) []string {
	if len(s) > 0 {
		b.line("I %s_rest = %s;", point, point)
	}
	terms := make([][]string, operands)
	for i, a := range s {
		coordinate := fmt.Sprintf("%s_rest", point)
		if i < len(s)-1 {
			coordinate = fmt.Sprintf("%s%d", point, i)
			b.divisor(coordinate+"_size", a.size)
			b.line("I %s = PEEL(%s_rest, %s_size);", coordinate, point, coordinate)
		}
		for j, stride := range a.strides {
			switch stride {
			case 0:
			case 1:
				terms[j] = append(terms[j], coordinate)
			default:
				name := fmt.Sprintf("%s_stride%d", coordinate, j)
				b.integer(name, stride)
				terms[j] = append(terms[j], coordinate+" * "+name)
			}
		}
	}
	offsets := make([]string, operands)
	for j := range offsets {
		offsets[j] = cmp.Or(strings.Join(terms[j], " + "), "0")
	}
	return offsets
}
