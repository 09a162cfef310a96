package ir

import (
	"fmt"
	"strings"
)

// String prints one node a line.
func (g *Graph) String() string {
	var text strings.Builder
	for _, n := range g.Nodes {
		fmt.Fprintln(&text, n)
	}
	return text.String()
}

func (n *Node) String() string {
	words := []string{n.Op.String()}
	if n.Op == Apply {
		words[0] = n.Fn.String()
	}
	for _, arg := range n.Args {
		words = append(words, fmt.Sprint("v", arg.ID))
	}
	if n.Port != nil {
		words = append(words, n.Port.Buffer.Name)
	}
	switch n.Op {
	case Attention, AttentionGrad:
		words = append(words, fmt.Sprintf("%+v", *n.Attention))
	case Const:
		words = append(words, fmt.Sprint(n.Value))
	case Pick, Random:
		words = append(words, fmt.Sprint("#", n.Index))
	case Collective:
		words = append(words, n.Exchange.Kind.String())
	}
	if n.Axes != nil {
		words = append(words, fmt.Sprint("axes", n.Axes))
	}
	for _, cut := range n.Cuts {
		words = append(words, fmt.Sprintf("axis%d[%d::%d]", cut.Axis, cut.Start, cut.Step))
	}
	if n.ReLU {
		words = append(words, "relu")
	}
	if n.Op.IsEffect() {
		return strings.Join(words, " ")
	}
	return fmt.Sprintf("v%d %v%v = %s", n.ID, n.DType, n.Shape, strings.Join(words, " "))
}
