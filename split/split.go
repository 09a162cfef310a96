// Package split cuts a Gorgonia forward graph into subgraphs at bucket
// boundaries. The gradients of one subgraph's parameters travel together.
package split

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/buckets"
	"github.com/lockstep/lockstep/internal/front/inspect"
	"gorgonia.org/gorgonia"
)

// Options says where to cut. The zero value gives PyTorch's defaults.
type Options struct {
	// Cap is the parameter bytes at which a subgraph closes: 25 MiB when zero.
	// FirstCap takes its place for the subgraph nearest the output: when zero,
	// 1 MiB or Cap, whichever is less.
	Cap, FirstCap int64
	// Ignored parameters count nothing.
	Ignored gorgonia.Nodes
}

// Subgraph is a run of consecutive operations.
type Subgraph struct {
	// Nodes are the operations in forward order; inputs and constants are left
	// out. Params are the parameters counted here, each at its earliest use.
	Nodes, Params gorgonia.Nodes
	// Bytes is the size of Params.
	Bytes int64
}

// Graph splits what the outputs depend on at the caps, and returns subgraphs in
// forward order. A leaf that is not among params is frozen: it counts nothing.
// Leading operations that count nothing are fused into the subgraph after them.
func Graph(outputs, params gorgonia.Nodes, opts Options) ([]Subgraph, error) {
	layers, err := Layers(outputs, params, opts.Ignored)
	if err != nil {
		return nil, err
	}
	sizes := make([]int64, len(layers))
	for i, layer := range layers {
		sizes[i] = layer.Bytes
	}
	assigned, err := buckets.Assign(sizes, buckets.Options{Cap: opts.Cap, FirstCap: opts.FirstCap})
	if err != nil {
		return nil, fmt.Errorf("split: %w", err)
	}
	subgraphs := make([]Subgraph, len(assigned))
	for i, bucket := range assigned {
		subgraphs[i] = Join(layers[bucket.Start:bucket.End]...)
	}
	return subgraphs, nil
}

// Layers cuts the graph wherever it can be cut: before each operation that is
// the first to use a parameter. Whatever chooses the cuts, every subgraph is a
// Join of these. The operations before the first parameter are in the first layer.
func Layers(outputs, params, ignored gorgonia.Nodes) ([]Subgraph, error) {
	counts, err := counted(outputs, params, ignored)
	if err != nil {
		return nil, fmt.Errorf("split: %w", err)
	}
	operations := slices.DeleteFunc(inspect.Ancestors(outputs...), inspect.IsLeaf)
	layers := []Subgraph{{}}
	for i, first := range firstUses(operations, counts) {
		own := Subgraph{Nodes: operations[i : i+1], Params: first}
		for _, param := range first {
			own.Bytes += int64(inspect.Count(param)) * int64(param.Dtype().Size())
		}
		last := &layers[len(layers)-1]
		if own.Bytes > 0 && last.Bytes > 0 {
			layers = append(layers, own)
		} else {
			last.extend(own)
		}
	}
	return layers, nil
}

// firstUses returns, for each operation, the parameters that it is the first to use.
//
// A transpose or a reshape of a parameter is no use of it if it was made ahead of
// other layers, as a constructor might: the gradient is complete where the view is
// first used, and counting it earlier would hold it back until the backward pass ends.
func firstUses(operations gorgonia.Nodes, counts map[*gorgonia.Node]bool) []gorgonia.Nodes {
	uses := make([]gorgonia.Nodes, len(operations))
	viewed, viewedAt := map[*gorgonia.Node]*gorgonia.Node{}, map[*gorgonia.Node]int{}
	used, latestUse := map[*gorgonia.Node]bool{}, -1
	for i, node := range operations {
		kind, previousUse := inspect.Kind(node), latestUse
		for _, child := range inspect.Children(node) {
			param := cmp.Or(viewed[child], child)
			if !counts[param] || used[param] || kind == inspect.KindSize {
				continue
			}
			if _, seen := viewedAt[param]; !seen {
				viewedAt[param] = i
			}
			if kind == "transposeOp" || kind == "reshapeOp" {
				viewed[node] = param
				continue
			}
			at := viewedAt[param]
			if at < previousUse {
				at = i
			}
			uses[at], used[param], latestUse = append(uses[at], param), true, i
		}
	}
	for _, node := range operations { // a view may be an output itself
		if param := viewed[node]; param != nil && !used[param] {
			uses[viewedAt[param]], used[param] = append(uses[viewedAt[param]], param), true
		}
	}
	return uses
}

// Join returns the subgraphs as one.
func Join(subgraphs ...Subgraph) Subgraph {
	var joined Subgraph
	for _, subgraph := range subgraphs {
		joined.extend(subgraph)
	}
	return joined
}

func (s *Subgraph) extend(next Subgraph) {
	s.Nodes, s.Params, s.Bytes = append(s.Nodes, next.Nodes...), append(s.Params, next.Params...), s.Bytes+next.Bytes
}

// counted checks the arguments and returns the parameters that count.
func counted(outputs, params, ignored gorgonia.Nodes) (map[*gorgonia.Node]bool, error) {
	if len(outputs) == 0 {
		return nil, errors.New("there are no outputs")
	}
	if err := inspect.CheckLayout(); err != nil {
		return nil, err
	}
	if outputs[0] == nil {
		return nil, errors.New("an output is nil")
	}
	graph := outputs[0].Graph()
	if err := errors.Join(inspect.CheckNodes(graph, "output", outputs), inspect.CheckLeaves(graph, "parameter", params),
		inspect.CheckNodes(graph, "ignored parameter", ignored)); err != nil {
		return nil, err
	}
	set := make(map[*gorgonia.Node]bool, len(params))
	for _, param := range params {
		set[param] = true
	}
	for _, param := range ignored {
		delete(set, param)
	}
	return set, nil
}
