package merges

import (
	"cmp"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/internal/front/inspect"
)

// period is how far apart two slices of one width lie that hash alike: Gorgonia
// hashes one byte of each bound.
const period = 256

type slice struct {
	node       *gorgonia.Node
	start, end int
}

// axis is one axis of a node, with the slices that are taken of it.
type axis struct {
	of     *gorgonia.Node
	index  int
	size   int
	slices []slice
	taken  []bool
}

func (g *graph) slices() error {
	for _, a := range g.slicedAxes() {
		byWidth := map[int][]slice{}
		for _, s := range a.slices {
			byWidth[s.end-s.start] = append(byWidth[s.end-s.start], s)
		}
		for _, s := range a.slices {
			twin, possible := a.untakenTwin(s)
			if possible && g.isMerged(s, byWidth[s.end-s.start], a.size) {
				return fmt.Errorf("the slice %d:%d on axis %d of %s, of the shape %v, has several uses while nothing takes %d:%d; "+
					"Gorgonia makes one node of slices that lie a multiple of 256 apart, so use nn.Slice, nn.Select or nn.Split",
					s.start, s.end, a.index, a.of.Name(), a.of.Shape(), twin, twin+s.end-s.start)
			}
		}
	}
	return nil
}

// slicedAxes lists the sliced axes that are long enough for a merge.
func (g *graph) slicedAxes() (axes []*axis) {
	type key struct {
		of    *gorgonia.Node
		index int
	}
	found := map[key]*axis{}
	for _, n := range g.forward {
		if inspect.Kind(n) != inspect.KindSlice {
			continue
		}
		fields := inspect.FieldsOf(n)
		k := key{inspect.Children(n)[0], fields.Int("along")}
		size := k.of.Shape()[k.index]
		start, end, _, err := tensor.SliceDetails(*inspect.Watch[tensor.Slice](fields, "Slice"), size)
		if err != nil || size <= period {
			continue
		}
		if found[k] == nil {
			found[k] = &axis{of: k.of, index: k.index, size: size, taken: make([]bool, size)}
			axes = append(axes, found[k])
		}
		found[k].slices = append(found[k].slices, slice{n, start, end})
		for i := start; i < end && end-start < size; i++ {
			found[k].taken[i] = true
		}
	}
	for _, a := range axes {
		slices.SortStableFunc(a.slices, func(s, t slice) int { return cmp.Compare(s.start, t.start) })
	}
	return axes
}

// untakenTwin finds bounds that hash as s does, and hold a position that no slice takes.
func (a *axis) untakenTwin(s slice) (start int, found bool) {
	for start = s.start % period; start+s.end-s.start <= a.size; start += period {
		if slices.Contains(a.taken[start:start+s.end-s.start], false) {
			return start, true
		}
	}
	return 0, false
}

// isMerged judges a slice that could have a twin. family holds the slices of its
// axis and width, in order.
//
// Once Grad has erased the count of requests, the evidence is that the slice has
// several uses, weighed by how the family lies. Slices 0:128 and 128:256 of 512
// stop just where a loop's next one would have merged with its first, so any
// second use condemns them. Slices 0, 1, ... 99 stop where the next would have
// been a node of its own, so the loop did end there.
func (g *graph) isMerged(s slice, family []slice, size int) bool {
	if repeated, known := g.isRepeated(s.node); known {
		return repeated
	}
	span, even := evenSpan(family)
	switch {
	case g.meetsItself(s.node):
		return true
	case even && span%period == 0 && (family[0].end+span <= size || family[len(family)-1].start >= span):
		return g.uses(s.node, g.isFixed) > 1
	case len(family) < 3:
		return g.uses(s.node, g.isConstant) > 1
	case even:
		return false
	}
	uses := g.uses(s.node, g.isFixed)
	return slices.ContainsFunc(family, func(other slice) bool { return g.uses(other.node, g.isFixed) < uses })
}

// evenSpan reports whether two or more slices are evenly spaced, and how far
// the one after the last would lie from the first.
func evenSpan(family []slice) (span int, even bool) {
	if len(family) < 2 {
		return 0, false
	}
	gap := family[1].start - family[0].start
	for i, s := range family {
		if s.start != family[0].start+i*gap {
			return 0, false
		}
	}
	return gap * len(family), true
}
