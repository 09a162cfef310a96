package ir

import (
	"hash/maphash"
	"math"
	"slices"
)

// Builder makes a graph. A value that it has already built is returned again.
type Builder struct {
	// Origin is given to new nodes.
	Origin Origin
	nodes  []*Node
	// latest holds, for each hash, the ID of the last node that has it, plus one.
	// earlier leads on from each node to the one before it.
	latest  map[uint64]int32
	earlier []int32
	// spare is room for nodes. Every pass builds the graph anew, so they are allocated together.
	spare []Node
}

// NewBuilder starts an empty graph.
func NewBuilder() *Builder { return newBuilder(0) }

func newBuilder(expected int) *Builder {
	return &Builder{
		nodes: make([]*Node, 0, expected), latest: make(map[uint64]int32, expected),
		earlier: make([]int32, 0, expected), spare: make([]Node, expected),
	}
}

// Add appends a node, or finds its equal.
func (b *Builder) Add(n Node) *Node {
	var earlier int32
	if !n.Op.IsEffect() && n.Op != Host {
		key := n.hash()
		earlier = b.latest[key]
		for at := earlier; at > 0; at = b.earlier[at-1] {
			if b.nodes[at-1].equals(&n) {
				return b.nodes[at-1]
			}
		}
		b.latest[key] = int32(len(b.nodes) + 1)
	}
	if len(b.spare) == 0 {
		b.spare = make([]Node, 16)
	}
	node := &b.spare[0]
	*node, b.spare = n, b.spare[1:]
	node.ID, node.Origin = len(b.nodes), b.Origin
	b.nodes, b.earlier = append(b.nodes, node), append(b.earlier, earlier)
	return node
}

// Like adds a copy of n that takes other arguments.
func (b *Builder) Like(n *Node, args ...*Node) *Node {
	return b.Add(Node{Op: n.Op, DType: n.DType, Shape: n.Shape, Args: args, Attrs: n.Attrs})
}

// Graph ends the building, and leaves out the nodes that no effect depends on.
// Host and Write nodes stay, since they may leave state behind.
func (b *Builder) Graph() *Graph {
	live := make([]bool, len(b.nodes))
	for _, n := range slices.Backward(b.nodes) {
		live[n.ID] = live[n.ID] || n.Op.IsEffect() || n.Op == Host || n.Op == Write
		if live[n.ID] {
			for _, arg := range n.Args {
				live[arg.ID] = true
			}
		}
	}
	nodes := slices.DeleteFunc(b.nodes, func(n *Node) bool { return !live[n.ID] })
	for id, n := range nodes {
		n.ID = id
	}
	*b = Builder{}
	return &Graph{nodes}
}

// Rule rebuilds old, whose arguments have become args. It returns nil to keep
// the node as it is.
type Rule func(b *Builder, old *Node, args []*Node) *Node

// Rewrite applies a rule to every node, in order.
func (g *Graph) Rewrite(rule Rule) *Graph {
	b := newBuilder(len(g.Nodes))
	rebuilt, allArgs := make([]*Node, len(g.Nodes)), make([]*Node, 0, 2*len(g.Nodes))
	for _, old := range g.Nodes {
		b.Origin = old.Origin
		for _, arg := range old.Args {
			allArgs = append(allArgs, rebuilt[arg.ID])
		}
		args := slices.Clip(allArgs[len(allArgs)-len(old.Args):])
		rebuilt[old.ID] = rule(b, old, args)
		if rebuilt[old.ID] == nil {
			rebuilt[old.ID] = b.Like(old, args...)
		}
	}
	return b.Graph()
}

// Lookup returns the entries of a table, indexed by ID, for the given nodes.
func Lookup(table, nodes []*Node) []*Node {
	found := make([]*Node, len(nodes))
	for i, n := range nodes {
		found[i] = table[n.ID]
	}
	return found
}

var hashSeed = maphash.MakeSeed()

func (n *Node) hash() uint64 {
	h := uint64(n.Op)<<8 | uint64(n.Fn)
	mix := func(x int) { h = (h ^ uint64(x)) * 0x9E3779B97F4A7C15; h ^= h >> 29 }
	mix(n.Index)
	h ^= math.Float64bits(n.Value)
	for _, arg := range n.Args {
		mix(arg.ID)
	}
	for _, size := range n.Shape {
		mix(size)
	}
	for _, cut := range n.Cuts {
		mix(cut.Start)
		mix(cut.Slot)
	}
	if n.Port != nil {
		h ^= maphash.Comparable(hashSeed, n.Port)
	}
	return h
}

func (n *Node) equals(o *Node) bool {
	return n.Op == o.Op && n.DType == o.DType && n.Fn == o.Fn && n.Distribution == o.Distribution && n.ReLU == o.ReLU &&
		math.Float64bits(n.Value) == math.Float64bits(o.Value) && n.Index == o.Index && n.Port == o.Port &&
		slices.Equal(n.Args, o.Args) && slices.Equal(n.Shape, o.Shape) && slices.Equal(n.Axes, o.Axes) &&
		slices.Equal(n.Cuts, o.Cuts) && sameContents(n.Window, o.Window) && sameContents(n.Exchange, o.Exchange) &&
		sameContents(n.Attention, o.Attention)
}

func sameContents[T comparable](a, b *T) bool { return a == b || a != nil && b != nil && *a == *b }
