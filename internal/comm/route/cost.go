package route

// Cost is what a call takes, for planning. For large arrays on hosts of equal
// size NetworkBytes is exact; the rest are estimates.
type Cost struct {
	// Hops is the number of messages on the longest path, and NetworkHops those of them between hosts.
	Hops, NetworkHops int
	// NetworkBytes is the most that any host sends or receives. Its ranks share its link.
	NetworkBytes int
	// RankBytes is what a rank sends, within its host or not.
	RankBytes int
}

// Cost returns the cost of a call, in constant time.
func (t *Topology) Cost(c Call) Cost {
	switch {
	case t.world() == 1:
		return Cost{}
	case t.flat():
		return t.flatCost(c)
	case t.small(c):
		return t.treeCost(c)
	}
	return t.pipelineCost(c)
}

func (t *Topology) flatCost(c Call) Cost {
	world := t.world()
	cost := Cost{Hops: 1, RankBytes: c.Bytes * (world - 1) / world}
	switch {
	case t.small(c):
		cost.RankBytes = c.Bytes * (world - 1)
	case c.Kind == AllReduce, c.Kind == Broadcast:
		cost.Hops, cost.RankBytes = 2, 2*cost.RankBytes
	}
	if t.hosts > 1 {
		cost.NetworkHops, cost.NetworkBytes = cost.Hops, cost.RankBytes
	}
	return cost
}

// depth returns the height of the tree over so many cells.
func depth(cells int) (levels int) {
	for reached := 1; reached < cells; reached *= radix {
		levels++
	}
	return levels
}

func (t *Topology) treeCost(c Call) Cost {
	cost := Cost{Hops: 2 * depth(len(t.cells)), NetworkHops: 2 * depth(t.crossings+1), RankBytes: c.Bytes}
	if t.widest > 1 {
		cost.Hops += 2
	}
	cost.NetworkBytes = c.Bytes * min(t.hosts-1, (radix-1)*depth(t.hosts))
	if c.Kind.Reduces() {
		cost.NetworkBytes = c.Bytes * t.world() * (t.hosts - 1) / t.hosts
	}
	return cost
}

func (t *Topology) pipelineCost(c Call) Cost {
	n, hosts, size := c.Bytes, t.hosts, t.widest
	partials := n * c.Widening()
	inCell := n * (size - 1) / size
	// Results cross each host's cells, and at worst the whole ring.
	spread := hosts + len(t.cells)/hosts - 1
	var cost Cost
	switch c.Kind {
	case AllReduce:
		cost = Cost{len(t.cells) + spread, t.crossings + hosts - 1, t.mostRuns*partials + n, 2*inCell + (partials+n)/size}
		if hosts == 2 && t.mostRuns == 1 {
			cost.NetworkBytes = partials
		}
	case ReduceScatter:
		cost = Cost{len(t.cells) + 1, t.crossings + 1, t.mostRuns * partials, inCell + partials/size}
		if hosts > 2 {
			cost.NetworkBytes += n / hosts // a host in the middle also receives its own parts
		}
	case AllGather:
		cost = Cost{spread, hosts - 1, n * (hosts - 1) / hosts, n}
	default:
		cost = Cost{spread + 1, hosts - 1, n, n}
	}
	if hosts == 1 {
		cost.NetworkHops, cost.NetworkBytes = 0, 0
	}
	return cost
}
