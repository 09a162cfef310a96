// Package split cuts a Gorgonia forward graph into subgraphs at bucket
// boundaries. The gradients of one subgraph's parameters travel together.
package split

import (
	"errors"
	"fmt"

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
	uncounted, err := counted(outputs, params, ignored)
	if err != nil {
		return nil, fmt.Errorf("split: %w", err)
	}
	layers := []Subgraph{{}}
	for _, node := range inspect.Ancestors(outputs...) {
		if inspect.IsLeaf(node) {
			continue
		}
		own := Subgraph{Nodes: gorgonia.Nodes{node}}
		for _, child := range inspect.Children(node) {
			if uncounted[child] && inspect.Kind(node) != inspect.KindSize {
				delete(uncounted, child)
				own.Params = append(own.Params, child)
				own.Bytes += int64(inspect.Count(child)) * int64(child.Dtype().Size())
			}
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
