package cost

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/comm/route"
	"github.com/lockstep/lockstep/internal/program"
)

// Link is the cost of all-reducing among one scope's ranks.
type Link struct {
	Latency, PerByte float64
	// Tiny, if not zero, is the time for a few numbers, which take a shorter way than a bucket.
	Tiny float64
	// Busy is the share of a collective's time that it takes from compute: near
	// 0 on a slow wire, and 1 for shared memory on a rank with no spare core.
	Busy float64
	// Scatter and Gather are the times of a reduce-scatter and an all-gather, as
	// shares of an all-reduce's. Zero means a half.
	Scatter, Gather float64
}

// Time returns how long a collective on a vector of the given size takes.
func (l Link) Time(kind program.CollectiveKind, bytes int) float64 {
	if bytes <= tiny && l.Tiny > 0 {
		return l.Tiny
	}
	share := [...]float64{program.AllReduce: 1, program.ReduceScatter: l.Scatter, program.AllGather: l.Gather}[kind]
	return cmp.Or(share, 0.5) * (l.Latency + l.PerByte*float64(bytes))
}

// The sizes at which the algorithms are asked for their costs.
const tiny, sample = 64, 64 << 20

func distinct(hosts []int) []int { return slices.Compact(slices.Sorted(slices.Values(hosts))) }

// costOf asks what a collective takes among ranks on the given hosts, which may have any numbers.
func costOf(kind route.Kind, bytes int, hosts []int) route.Cost {
	numbers, dense := distinct(hosts), make([]int, len(hosts))
	for rank, host := range hosts {
		dense[rank], _ = slices.BinarySearch(numbers, host)
	}
	return route.NewTopology(dense).Cost(route.Call{Kind: kind, Bytes: bytes, ElemSize: 4})
}

// Among returns the link with the shares that follow from the host of each rank.
func (l Link) Among(hosts []int) Link {
	if whole := costOf(route.AllReduce, sample, hosts).NetworkBytes; whole > 0 {
		l.Scatter = float64(costOf(route.ReduceScatter, sample, hosts).NetworkBytes) / float64(whole)
		l.Gather = float64(costOf(route.AllGather, sample, hosts).NetworkBytes) / float64(whole)
	}
	return l
}

// Network estimates the link of ranks on the given hosts. Each host has a port of
// the given speed, of which 5% goes to packet headers. Within a host data goes
// through shared memory meanwhile, so the slower of the two sets the pace.
func Network(hosts []int, bitsPerSecond, latency float64) Link {
	const localLatency, localBytesPerSecond = 5e-6, 5e9
	c := costOf(route.AllReduce, sample, hosts)
	hops := func(c route.Cost) float64 {
		return float64(c.NetworkHops)*latency + float64(c.Hops-c.NetworkHops)*localLatency
	}
	link := Link{Latency: hops(c), Tiny: hops(costOf(route.AllReduce, tiny, hosts))}
	if c.NetworkBytes > 0 {
		link.PerByte = float64(c.NetworkBytes) / sample * 8 / (0.95 * bitsPerSecond)
	}
	if len(distinct(hosts)) < len(hosts) {
		local := float64(c.RankBytes) / sample / localBytesPerSecond
		link.PerByte = max(link.PerByte, local)
		link.Busy = local / link.PerByte
	}
	return link.Among(hosts)
}
