package conformance

import (
	_ "embed"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/split"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

//go:embed testdata/buckets.jsonl
var bucketLines []byte

func TestBuckets(t *testing.T) {
	cases, err := decodeLines[bucketCase](bucketLines)
	if err != nil || len(cases) == 0 {
		t.Fatalf("read %d cases: %v", len(cases), err)
	}
	for _, c := range cases {
		if err := c.check(); err != nil {
			t.Errorf("%s: %v", c.Name, err)
		}
	}
}

type bucket struct {
	Params, Nodes []string
	Bytes         int64
}

// A bucketCase is a forward graph and the cuts that PyTorch's DDPOptimizer makes in it.
type bucketCase struct {
	Name     string
	Cap      int64 `json:"bucket_cap_bytes"`
	FirstCap int64 `json:"first_bucket_cap_bytes"`
	Params   []struct {
		Name               string
		Shape              []int
		Trainable, Ignored bool
	}
	Nodes []struct {
		Name, Op       string
		Inputs, Params []string
		Shape          []int
	}
	Outputs []string
	Want    []bucket `json:"expected_buckets"` // nil when an error is expected
}

func (c bucketCase) check() error {
	g := G.NewGraph()
	nodes, names := map[string]*G.Node{}, map[*G.Node]string{}
	add := func(name string, n *G.Node) *G.Node {
		nodes[name], names[n] = n, name
		return n
	}
	matrix := func(name string, shape []int) *G.Node {
		return add(name, G.NewMatrix(g, tensor.Float32, G.WithShape(shape...), G.WithName(name), G.WithInit(G.Zeroes())))
	}
	opts := split.Options{Cap: c.Cap, FirstCap: c.FirstCap}
	var params, outputs G.Nodes
	for _, p := range c.Params {
		n := matrix(p.Name, p.Shape)
		if p.Trainable {
			params = append(params, n)
		}
		if p.Ignored {
			opts.Ignored = append(opts.Ignored, n)
		}
	}
	for _, n := range c.Nodes {
		switch n.Op {
		case "input":
			matrix(n.Name, n.Shape)
		case "matmul":
			add(n.Name, must(G.Mul(nodes[n.Inputs[0]], nodes[n.Params[0]])))
		case "add_bias":
			add(n.Name, must(G.BroadcastAdd(nodes[n.Inputs[0]], nodes[n.Params[0]], nil, []byte{0})))
		case "add":
			add(n.Name, must(G.Add(nodes[n.Inputs[0]], nodes[n.Inputs[1]])))
		case "relu":
			add(n.Name, must(G.Rectify(nodes[n.Inputs[0]])))
		}
	}
	for _, name := range c.Outputs {
		outputs = append(outputs, nodes[name])
	}

	subgraphs, err := split.Graph(outputs, params, opts)
	switch {
	case c.Want == nil && err == nil:
		return errors.New("no error, want one")
	case c.Want == nil:
		return nil
	case err != nil:
		return err
	}
	named := func(list G.Nodes) []string { // leaves out the nodes that Gorgonia expands an op into
		out := []string{}
		for _, n := range list {
			if name, ok := names[n]; ok {
				out = append(out, name)
			}
		}
		return out
	}
	var got []bucket
	for _, s := range subgraphs {
		got = append(got, bucket{named(s.Params), named(s.Nodes), s.Bytes})
	}
	if !slices.EqualFunc(got, c.Want, func(a, b bucket) bool { return reflect.DeepEqual(a, b) }) {
		return fmt.Errorf("got %v, want %v", got, c.Want)
	}
	return nil
}
