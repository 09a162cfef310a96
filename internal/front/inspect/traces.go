package inspect

import (
	"hash/fnv"
	"slices"

	"gorgonia.org/gorgonia"
)

// LeafRequests counts how often the program asked for each childless node.
// Gorgonia lists such a node anew every time that it hands it out.
func LeafRequests(g *gorgonia.ExprGraph) map[*gorgonia.Node]int {
	requests := map[*gorgonia.Node]int{}
	for _, n := range graphLeaves.of(g) {
		requests[n]++
	}
	return requests
}

// Requests returns how often, at least, the program asked for a computed node.
//
// Every request adds the node to its operands' lists of users. Grad and the
// tape shorten those lists by moving repeats past the end, where they stay
// until a later user overwrites them, so the spare capacity is read too.
func Requests(n *gorgonia.Node) int {
	requests := 1
	for _, child := range Children(n) {
		users := graphUsers.of(n.Graph())[child]
		requests = max(requests, occurrences(users[:cap(users)], n)/occurrences(Children(n), child))
	}
	return requests
}

func occurrences(nodes gorgonia.Nodes, n *gorgonia.Node) (count int) {
	for _, other := range nodes {
		if other == n {
			count++
		}
	}
	return count
}

// IsUnnamed reports whether the node was never given a name.
func IsUnnamed(n *gorgonia.Node) bool { return nodeName.of(n) == "" }

// IsRenamed reports whether an input's name was set after the input was made.
// Gorgonia keeps the hash of the first name.
func IsRenamed(n *gorgonia.Node) bool {
	fresh := fnv.New32a()
	n.WriteHash(fresh)
	return fresh.Sum32() != n.Hashcode()
}

// MadeByGrad reports whether Grad made the node as the gradient of an operand.
func MadeByGrad(n *gorgonia.Node) bool {
	return len(n.DerivOf()) > 0 || slices.Contains([]string{"gradients", "undifferentiated nodes"}, nodeGroup.of(n))
}
