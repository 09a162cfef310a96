package models

import (
	"fmt"
	"math/rand/v2"

	G "gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp/nn"
)

// recsys says whether a user takes an item, from two large tables of Width
// columns and Depth hidden layers.
func recsys(l *layers) *G.Node {
	const userCount, itemCount = 1_000_000, 100_000
	var users, items []int
	l.randomize = func(random *rand.Rand) {
		for i := range users {
			users[i], items[i] = random.IntN(userCount), random.IntN(itemCount)
		}
	}
	x := must(nn.Concat(1,
		must(nn.Embedding(l.integers("user", &users, l.Batch), l.normal("users", 1, userCount, l.Width))),
		must(nn.Embedding(l.integers("item", &items, l.Batch), l.normal("items", 1, itemCount, l.Width)))))
	for i := range l.Depth {
		x = must(nn.ReLU(l.linear(fmt.Sprint("layer", i), x, 2*l.Width, true)))
	}
	return l.linear("head", x, l.Classes, true)
}
