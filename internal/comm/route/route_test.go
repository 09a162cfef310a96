package route

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// usage is what the ranks' schedules for one call add up to.
type usage struct {
	sent, received []int // by host
}

func measure(hosts []int, c Call) usage {
	t := NewTopology(hosts)
	u := usage{sent: make([]int, t.hosts), received: make([]int, t.hosts)}
	for rank := range hosts {
		neighbours := t.Neighbours(rank)
		for i, traffic := range t.Schedule(rank, c).Peers {
			for _, send := range slices.Concat(traffic.Scatter, traffic.Publish) {
				if to := hosts[neighbours[i]]; to != hosts[rank] && send.Buffer != Token {
					u.sent[hosts[rank]] += send.Len()
					u.received[to] += send.Len()
				}
			}
		}
	}
	return u
}

var layouts = [][]int{
	{1, 1}, {1, 1, 1, 1}, {4, 4}, {3, 3}, {2, 2, 2}, {3, 5}, {1, 7}, {5, 1, 2}, {6, 6, 6, 6, 6}, {20, 20}, {16, 9, 30},
	slices.Repeat([]int{1}, 20), slices.Repeat([]int{16}, 16),
}

func TestAllReduceSendsTheLeastBytesFromEveryHost(t *testing.T) {
	for _, layout := range layouts {
		for _, n := range []int{1 << 20, 10_000_000} {
			least := float64(2*n*(len(layout)-1)) / float64(len(layout))
			for host, sent := range measure(Hosts(layout...), Call{Kind: AllReduce, Bytes: n, ElemSize: 4}).sent {
				if ratio := float64(sent) / least; ratio < 0.999 || ratio > 1.001 {
					t.Errorf("%v, %d bytes: host %d sends %.3f times the least", layout, n, host, ratio)
				}
			}
		}
	}
}

func TestCostGivesTheBytesOfTheSchedules(t *testing.T) {
	for _, layout := range layouts {
		if slices.Min(layout) != slices.Max(layout) {
			continue
		}
		for kind := range Barrier {
			for _, size := range []int{2, 4} {
				c := Call{Kind: kind, Bytes: 3 << 20, ElemSize: size}
				u, cost := measure(Hosts(layout...), c), NewTopology(Hosts(layout...)).Cost(c)
				most := max(slices.Max(u.sent), slices.Max(u.received))
				if ratio := float64(cost.NetworkBytes) / float64(most); ratio < 0.999 || ratio > 1.001 {
					t.Errorf("%v, %+v: the cost says %d bytes, and the schedules %d", layout, c, cost.NetworkBytes, most)
				}
			}
		}
	}
}

func randomHosts(random *rand.Rand) []int {
	layout := make([]int, 1+random.IntN(12))
	for i := range layout {
		layout[i] = 1 + random.IntN(1+random.IntN(20))
	}
	hosts := Hosts(layout...)
	if random.IntN(4) == 0 {
		random.Shuffle(len(hosts), func(a, b int) { hosts[a], hosts[b] = hosts[b], hosts[a] })
	}
	return hosts
}

func TestNeighboursAreMutual(t *testing.T) {
	for seed := range uint64(200) {
		hosts := randomHosts(rand.New(rand.NewPCG(seed, 0)))
		topology := NewTopology(hosts)
		for rank := range hosts {
			for _, peer := range topology.Neighbours(rank) {
				if peer == rank || !slices.Contains(topology.Neighbours(peer), rank) {
					t.Fatalf("%v: rank %d links to rank %d, but not the reverse", hosts, rank, peer)
				}
			}
		}
	}
}

func TestLinksGrowInProportionToTheWorld(t *testing.T) {
	for _, layout := range [][]int{{128}, {1024}, slices.Repeat([]int{16}, 16), slices.Repeat([]int{16}, 64), slices.Repeat([]int{1}, 1024)} {
		hosts := Hosts(layout...)
		topology, links := NewTopology(hosts), 0
		for rank := range hosts {
			links += len(topology.Neighbours(rank))
		}
		if links > 13*len(hosts) {
			t.Errorf("%d ranks on %d hosts have %d neighbours each", len(hosts), len(layout), links/len(hosts))
		}
	}
}

func TestTheTreeIsLogarithmic(t *testing.T) {
	for hostCount, want := range map[int]int{2: 1, 4: 1, 16: 2, 64: 3, 256: 4} {
		hosts := Hosts(slices.Repeat([]int{4}, hostCount)...)
		topology, deepest := NewTopology(hosts), 0
		for leaf := range hosts {
			crossings := 0
			for rank := leaf; rank > 0; rank = topology.parent(rank) {
				if hosts[rank] != hosts[topology.parent(rank)] {
					crossings++
				}
			}
			deepest = max(deepest, crossings)
		}
		if cost := topology.Cost(Call{Kind: AllReduce, Bytes: 4096, ElemSize: 4}); deepest != want || cost.NetworkHops != 2*want {
			t.Errorf("%d hosts: the tree crosses the network %d times, the cost says %d hops, want %d each way", hostCount, deepest, cost.NetworkHops, want)
		}
	}
}

func ExampleTopology_Cost() {
	cost := NewTopology(Hosts(4, 4)).Cost(Call{Kind: AllReduce, Bytes: 1 << 20, ElemSize: 4})
	fmt.Println(cost.NetworkHops, cost.NetworkBytes)
	// Output: 2 1048576
}
