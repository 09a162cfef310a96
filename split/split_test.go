package split_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/split"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

func matrix(g *G.ExprGraph, name string) *G.Node {
	return G.NewMatrix(g, tensor.Float32, G.WithShape(8, 8), G.WithName(name))
}

func chain(x *G.Node, weights ...*G.Node) *G.Node {
	for _, w := range weights {
		x = G.Must(G.Mul(x, w))
	}
	return x
}

func describe(subgraphs []split.Subgraph) string {
	var parts []string
	for _, s := range subgraphs {
		var names []string
		for _, param := range s.Params {
			names = append(names, param.Name())
		}
		parts = append(parts, fmt.Sprintf("%v %d nodes %d bytes", names, len(s.Nodes), s.Bytes))
	}
	return strings.Join(parts, "; ")
}

func ExampleGraph() {
	g := G.NewGraph()
	w0, w1 := matrix(g, "w0"), matrix(g, "w1")
	preamble := G.Must(G.Add(matrix(g, "x"), matrix(g, "y")))
	subgraphs, _ := split.Graph(G.Nodes{chain(preamble, w0, w1)}, G.Nodes{w0, w1}, split.Options{Cap: 256})
	fmt.Println(describe(subgraphs))
	// Output: [w0] 2 nodes 256 bytes; [w1] 1 nodes 256 bytes
}

func TestSharedCountsOnceAndDeadNodesNotAtAll(t *testing.T) {
	g := G.NewGraph()
	shared, middle, dead := matrix(g, "shared"), matrix(g, "middle"), matrix(g, "dead")
	hidden := chain(matrix(g, "x"), shared)
	chain(hidden, dead)
	subgraphs, err := split.Graph(G.Nodes{chain(hidden, middle, shared)}, G.Nodes{shared, middle, dead}, split.Options{Cap: 1})
	if want := "[shared] 1 nodes 256 bytes; [middle] 2 nodes 256 bytes"; err != nil || describe(subgraphs) != want {
		t.Errorf("got %s and %v, want %s", describe(subgraphs), err, want)
	}
}

func TestViewsMadeAheadCountWhereTheyAreUsed(t *testing.T) {
	g := G.NewGraph()
	params := G.Nodes{matrix(g, "w0"), matrix(g, "w1"), matrix(g, "w2"), matrix(g, "late"), matrix(g, "shown")}
	views := make(G.Nodes, 3)
	for _, i := range []int{2, 0, 1} {
		views[i] = G.Must(G.Transpose(G.Must(G.Reshape(params[i], tensor.Shape{8, 8}))))
	}
	hidden := chain(matrix(g, "x"), views...)
	out := chain(hidden, G.Must(G.Transpose(params[3])))
	layers, err := split.Layers(G.Nodes{out, G.Must(G.Transpose(params[4]))}, params, nil)
	want := "[w0] 7 nodes 256 bytes; [w1] 1 nodes 256 bytes; [w2] 1 nodes 256 bytes; [late] 2 nodes 256 bytes; [shown] 1 nodes 256 bytes"
	if err != nil || describe(layers) != want {
		t.Errorf("got %s and %v, want %s", describe(layers), err, want)
	}
}

func TestBadArgumentsAreNamed(t *testing.T) {
	g := G.NewGraph()
	w := matrix(g, "w")
	out := chain(matrix(g, "x"), w)
	for want, c := range map[string]struct {
		outputs, params G.Nodes
		cap             int64
	}{
		"no outputs":                {nil, G.Nodes{w}, 0},
		"output is nil":             {G.Nodes{nil}, G.Nodes{w}, 0},
		"parameter 1 is nil":        {G.Nodes{out}, G.Nodes{w, nil}, 0},
		`"w" is listed twice`:       {G.Nodes{out}, G.Nodes{w, w}, 0},
		`"v" belongs to another`:    {G.Nodes{out}, G.Nodes{matrix(G.NewGraph(), "v")}, 0},
		"must be an input node":     {G.Nodes{out}, G.Nodes{out}, 0},
		"cap is negative: -5 bytes": {G.Nodes{out}, G.Nodes{w}, -5},
	} {
		if _, err := split.Graph(c.outputs, c.params, split.Options{Cap: c.cap}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
