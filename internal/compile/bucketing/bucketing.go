// Package bucketing chooses where the forward graph is cut. The gradients of
// one subgraph travel together, as soon as its backward pass ends, so the cuts
// decide the buckets. Every function here is pure: ranks that have agreed on
// the costs choose the same cuts.
package bucketing

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/buckets"
	"github.com/lockstep/lockstep/internal/compile/cost"
	"github.com/lockstep/lockstep/internal/program"
)

// Gradient is a parameter's gradient, or a bucket of several.
type Gradient struct {
	Name string
	// Size is the bytes of the whole parameter, and Bytes what this rank puts on the wire for it.
	Size, Bytes int
	// Ready is how far into the step it is complete, in seconds.
	Ready float64
	Scope program.Scope
}

// Backward is all that a policy knows of a step.
type Backward struct {
	Gradients []Gradient
	// Layers are the finest cuts, in forward order. Each lists, by index, the
	// gradients of the parameters that it is the first to use.
	Layers [][]int
	// End is when the backward pass ends.
	End   float64
	Links [program.ScopeCount]cost.Link
	// AfterPerByte is the compute that each byte still needs once it has
	// landed: the optimizer's update, if that is in the plan.
	AfterPerByte float64
}

// Subgraph lists its layers and their gradients by index, in forward order.
type Subgraph struct{ Layers, Gradients []int }

// Cuts are a policy's choice.
type Cuts struct {
	// Subgraphs are in forward order: the last one's gradients are sent first.
	Subgraphs []Subgraph
	// Piece, if not zero, is the most bytes that one collective should carry.
	Piece int
}

// Policy is a way to choose cuts: Cost, Cap, Single or Prefixes.
type Policy interface {
	Cut(Backward) (Cuts, error)
}

// span returns the subgraph of the layers from start up to end.
func (b Backward) span(start, end int) Subgraph {
	var s Subgraph
	for layer := start; layer < end; layer++ {
		s.Layers, s.Gradients = append(s.Layers, layer), append(s.Gradients, b.Layers[layer]...)
	}
	return s
}

// Single does not cut.
type Single struct{}

// Cut implements Policy.
func (Single) Cut(b Backward) (Cuts, error) {
	return Cuts{Subgraphs: []Subgraph{b.span(0, len(b.Layers))}}, nil
}

// Cap cuts by the parameters' size, as PyTorch does.
type Cap buckets.Options

// Cut implements Policy.
func (c Cap) Cut(b Backward) (Cuts, error) {
	sizes := make([]int64, len(b.Layers))
	for i, layer := range b.Layers {
		for _, g := range layer {
			sizes[i] += int64(b.Gradients[g].Size)
		}
	}
	assigned, err := buckets.Assign(sizes, buckets.Options(c))
	var cuts Cuts
	for _, bucket := range assigned {
		cuts.Subgraphs = append(cuts.Subgraphs, b.span(bucket.Start, bucket.End))
	}
	return cuts, err
}

// Prefixes makes a subgraph of the parameters whose names begin with one of a
// group's prefixes, and one more of those in no group. It is the one policy
// whose subgraphs need not be contiguous. A layer goes where its first parameter does.
type Prefixes [][]string

// Cut implements Policy.
func (p Prefixes) Cut(b Backward) (Cuts, error) {
	var subgraphs []Subgraph
	// A group is complete with its earliest layer, so that decides its place.
	placeOf, matched := map[int]int{}, map[string]bool{}
	for i, layer := range b.Layers {
		for j, g := range layer {
			group, err := p.match(b.Gradients[g].Name, matched)
			if err != nil {
				return Cuts{}, err
			}
			if _, placed := placeOf[group]; !placed {
				placeOf[group], subgraphs = len(subgraphs), append(subgraphs, Subgraph{})
			}
			s := &subgraphs[placeOf[group]]
			s.Gradients = append(s.Gradients, g)
			if j == 0 {
				s.Layers = append(s.Layers, i)
			}
		}
	}
	for _, prefix := range slices.Concat(p...) {
		if !matched[prefix] {
			return Cuts{}, fmt.Errorf("the bucket prefix %q matches no synchronised parameter", prefix)
		}
	}
	return Cuts{Subgraphs: subgraphs}, nil
}

// match returns the group of a parameter, or -1, and notes the prefixes that it has.
func (p Prefixes) match(name string, matched map[string]bool) (int, error) {
	group := -1
	for i, prefixes := range p {
		for _, prefix := range prefixes {
			if !strings.HasPrefix(name, prefix) {
				continue
			}
			if group >= 0 && group != i {
				return 0, fmt.Errorf("the bucket groups %q and %q overlap: both match the parameter %q", p[group], prefixes, name)
			}
			group, matched[prefix] = i, true
		}
	}
	return group, nil
}
