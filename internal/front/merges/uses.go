package merges

import (
	"slices"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/internal/front/inspect"
)

// graph indexes who uses each node.
type graph struct {
	whole, forward gorgonia.Nodes
	// users lists the forward nodes that take a node's value, once for each operand.
	users map[*gorgonia.Node]gorgonia.Nodes
	reads map[*gorgonia.Node]int
	// measured marks the nodes whose size is taken.
	measured map[*gorgonia.Node]bool
	// lastUser is the newest node of any kind that has a node as an operand.
	lastUser map[*gorgonia.Node]*gorgonia.Node
	// lastCost is the ID of the newest differentiated node, or -1 before Grad.
	lastCost int64
}

func newGraph(whole, forward gorgonia.Nodes) *graph {
	g := &graph{
		whole: whole, forward: forward, lastCost: -1, users: make(map[*gorgonia.Node]gorgonia.Nodes, len(forward)),
		reads: map[*gorgonia.Node]int{}, measured: map[*gorgonia.Node]bool{}, lastUser: make(map[*gorgonia.Node]*gorgonia.Node, len(whole)),
	}
	for _, n := range whole {
		if n.Deriv() != nil {
			g.lastCost = n.ID()
		}
		for _, child := range inspect.Children(n) {
			g.lastUser[child] = n
			switch inspect.Kind(n) {
			case inspect.KindSize:
				g.measured[child] = true
			case inspect.KindRead:
				g.reads[child]++
			}
		}
	}
	for _, n := range forward {
		if inspect.Kind(n) == inspect.KindSize {
			continue
		}
		for _, child := range inspect.Children(n) {
			g.users[child] = append(g.users[child], n)
		}
	}
	return g
}

// keepsTrace reports whether inspect.Requests is exact for n: Grad has not run,
// or has given one of n's operands no new user to overwrite the repeats with.
func (g *graph) keepsTrace(n *gorgonia.Node) bool {
	return g.lastCost < 0 || n.ID() > g.lastCost || slices.ContainsFunc(inspect.Children(n), func(child *gorgonia.Node) bool {
		// Grad asks again for the sizes that Mean took, which overwrites as well.
		return g.lastUser[child].ID() <= g.lastCost && (n.Deriv() == nil || !g.measured[child] && !g.isSize(child))
	})
}

// isRepeated says whether the program asked for n more than once, if that is known.
//
// Grad may have erased n's own count and left a later one. If n has a single user,
// both requests went on to that user, which was therefore asked for twice as well.
// A bias, say, gets no new user from Grad, so the sum with it keeps its count.
func (g *graph) isRepeated(n *gorgonia.Node) (repeated, known bool) {
	for first := n; ; {
		// Sound programs repeat these themselves, to predict or to broadcast.
		usual := n != first && slices.Contains([]string{inspect.KindSoftmax, "sumOp", "maxOp", "reshapeOp", "repeatOp", "transposeOp", inspect.KindSlice}, inspect.Kind(n))
		repeated = inspect.Requests(n) > 1
		if repeated && !usual || !repeated && g.keepsTrace(n) {
			return repeated, true
		}
		users := g.usersOf(n)
		if len(users) != 1 || g.reads[n] > 1 {
			return false, false
		}
		n = users[0]
	}
}

// usersOf leaves out a user that only feeds another.
func (g *graph) usersOf(n *gorgonia.Node) gorgonia.Nodes {
	return slices.DeleteFunc(slices.Clone(g.users[n]), func(user *gorgonia.Node) bool { return g.feedsSibling(user, n) })
}

// shared says whether two merged nodes could both have been combined with an operand.
type shared func(operand *gorgonia.Node) bool

func (g *graph) isConstant(n *gorgonia.Node) bool {
	kind := inspect.Kind(n)
	return kind == inspect.KindScalarConstant || kind == inspect.KindTensorConstant || g.isSize(n)
}

// isSize recognises the size of an axis, or a product of them.
func (g *graph) isSize(n *gorgonia.Node) bool {
	return inspect.Kind(n) == inspect.KindSize || isOp(n, "⊙") && g.isSize(inspect.Children(n)[1]) && g.isSize(inspect.Children(n)[0])
}

// isFixed also admits weights, and views of them.
func (g *graph) isFixed(n *gorgonia.Node) bool {
	for slices.Contains([]string{"reshapeOp", "repeatOp", "transposeOp"}, inspect.Kind(n)) {
		n = inspect.Children(n)[0]
	}
	return g.isConstant(n) || inspect.IsLeaf(n)
}

// fork returns the uses of the first node after n that has other than one.
//
// When two slices merge, so do the sigmoids of both, and the merge shows only
// where their paths part. So fork follows n for as long as its one user combines
// it with nothing but shared operands.
func (g *graph) fork(n *gorgonia.Node, isShared shared) (*gorgonia.Node, gorgonia.Nodes) {
	for {
		users := g.usersOf(n)
		if len(users) != 1 || g.reads[n] > 1 {
			return n, users
		}
		for _, operand := range inspect.Children(users[0]) {
			if operand != n && !isShared(operand) && !slices.Contains(g.users[n], operand) {
				return n, users
			}
		}
		n = users[0]
	}
}

func (g *graph) uses(n *gorgonia.Node, isShared shared) int {
	end, users := g.fork(n, isShared)
	return max(len(users), g.reads[end])
}

// feedsSibling reports whether user is half of one formula that names x twice:
// the comparison in Rectify's x⊙(x≥0), or the sum in x-mean(x).
func (g *graph) feedsSibling(user, x *gorgonia.Node) bool {
	if !isOp(user, ">=") && !isOp(user, "<") && inspect.Kind(user) != "sumOp" {
		return false
	}
	const longestPath = 6 // sum, divide, reshape, repeat, and to spare
	for range longestPath {
		if len(g.users[user]) != 1 {
			return false
		}
		user = g.users[user][0]
		if slices.Contains(inspect.Children(user), x) {
			return true
		}
	}
	return false
}

// meetsItself reports whether n, or what is made of it alone, is subtracted from,
// divided by, added to or joined with itself, which no program means to do.
func (g *graph) meetsItself(n *gorgonia.Node) bool {
	_, users := g.fork(n, g.isFixed)
	for i, user := range users {
		if slices.Contains(users[:i], user) && (isOp(user, "-") || isOp(user, "÷") || isOp(user, "+") || inspect.Kind(user) == inspect.KindConcat) {
			return true
		}
	}
	return false
}

func (g *graph) isFollowedBy(n *gorgonia.Node, name string) bool {
	return slices.ContainsFunc(g.users[n], func(user *gorgonia.Node) bool {
		if isOp(user, "+") && slices.ContainsFunc(inspect.Children(user), g.isConstant) { // log(p + ε)
			return g.isFollowedBy(user, name)
		}
		return isOp(user, name)
	})
}

// isOp recognises one of Gorgonia's elementwise ops by its symbol.
func isOp(n *gorgonia.Node, symbol string) bool {
	if kind := inspect.Kind(n); kind != inspect.KindUnary && kind != inspect.KindBinary {
		return false
	}
	name, _, _ := strings.Cut(n.Op().String(), " ")
	return name == symbol
}
