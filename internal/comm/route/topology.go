package route

import "slices"

const (
	// flatLimit is the size up to which a group may be one cell.
	flatLimit = 16
	// cellLimit bounds a cell in larger groups, and with it a rank's links and rings.
	cellLimit = 8
	// radix is the fan-in of the tree over cells.
	radix = 4
)

// A cell is a run of consecutive ranks on one host, all linked to each other.
// A flat group is a single cell: it is small, and its ranks are either all on
// one host or each on its own.
type cell struct {
	lo, hi      int // its ranks
	host, place int // it is cells[host][place]
}

func (c cell) size() int { return c.hi - c.lo }

// handler returns the rank that works on the chunks with the given key. There
// are as many keys as the largest cell has ranks. More would share the work
// more evenly between unequal cells, but over so many connections at once that
// chunks would arrive out of order, and hold each other up.
func (c cell) handler(key int) int { return c.lo + key%c.size() }

// Topology is how a group's ranks are spread over hosts.
type Topology struct {
	cells     []cell
	cellOf    []int   // by rank
	byHost    [][]int // the cells of each host, in order; a flat group counts as one host
	hosts     int
	crossings int // how often the next rank is on another host
	mostRuns  int // the most runs of consecutive ranks on any host
	widest    int // the largest cell
}

// Hosts returns the host of each rank, where each host has the next so many ranks.
func Hosts(ranksPerHost ...int) []int {
	var hosts []int
	for host, ranks := range ranksPerHost {
		hosts = append(hosts, slices.Repeat([]int{host}, ranks)...)
	}
	return hosts
}

// NewTopology takes the host of each rank. Hosts are numbered from 0, with none left out.
func NewTopology(hosts []int) *Topology {
	world := len(hosts)
	t := &Topology{hosts: slices.Max(hosts) + 1, cellOf: make([]int, world), mostRuns: 1}
	if world <= flatLimit && (t.hosts == 1 || t.hosts == world) {
		t.byHost, t.crossings = make([][]int, 1), t.hosts-1
		t.addCell(0, world, 0)
		return t
	}
	t.byHost, t.crossings = make([][]int, t.hosts), -1
	runs := make([]int, t.hosts)
	for lo, hi := 0, 0; lo < world; lo = hi {
		host := hosts[lo]
		for hi < world && hosts[hi] == host {
			hi++
		}
		t.crossings++
		runs[host]++
		count := (hi - lo + cellLimit - 1) / cellLimit
		for i := range count {
			from, to := Part(hi-lo, i, count)
			t.addCell(lo+from, lo+to, host)
		}
	}
	t.mostRuns = slices.Max(runs)
	return t
}

func (t *Topology) addCell(lo, hi, host int) {
	for rank := lo; rank < hi; rank++ {
		t.cellOf[rank] = len(t.cells)
	}
	t.widest = max(t.widest, hi-lo)
	t.cells = append(t.cells, cell{lo, hi, host, len(t.byHost[host])})
	t.byHost[host] = append(t.byHost[host], len(t.cells)-1)
}

func (t *Topology) world() int { return len(t.cellOf) }

func (t *Topology) flat() bool { return len(t.cells) == 1 }

func (t *Topology) lastCell() cell { return t.cells[len(t.cells)-1] }

// gateway returns the cell through which results enter and leave a host: its
// last. The hosts form a ring, so host may be out of range by one.
func (t *Topology) gateway(host int) cell {
	cells := t.byHost[(host+len(t.byHost))%len(t.byHost)]
	return t.cells[cells[len(cells)-1]]
}

// Interleaved reports whether some host's ranks are not consecutive. Partial
// sums then cross the network more than once for each host.
func (t *Topology) Interleaved() bool { return t.mostRuns > 1 }

// SameCell reports whether two ranks may work on each other's memory, if they can map it.
func (t *Topology) SameCell(a, b int) bool { return t.cellOf[a] == t.cellOf[b] }

// Neighbours returns the ranks that rank needs a link to. The relation is
// symmetric. Each rank begins with its successor, so that all do not turn to rank 0 at once.
//
// Their number is bounded, with two exceptions: a rank high in the tree has a
// few more for each level, and those of the last cell share one link to every
// other rank, by which a reduce-scatter returns its parts.
func (t *Topology) Neighbours(rank int) []int {
	at := t.cellOf[rank]
	own, ranks := t.cells[at], t.children(rank)
	if rank > 0 {
		ranks = append(ranks, t.parent(rank))
	}
	for peer := own.lo; peer < own.hi; peer++ {
		ranks = append(ranks, peer)
	}
	adjacent := slices.Clone(t.cells[max(at-1, 0):min(at+2, len(t.cells))])
	onHost := t.byHost[own.host]
	for _, i := range onHost[max(own.place-1, 0):min(own.place+2, len(onHost))] {
		adjacent = append(adjacent, t.cells[i])
	}
	if own == t.gateway(own.host) {
		adjacent = append(adjacent, t.gateway(own.host-1), t.gateway(own.host+1))
	}
	for _, other := range adjacent {
		for key := rank - own.lo; key < t.widest; key += own.size() {
			ranks = append(ranks, other.handler(key))
		}
	}
	ranks = append(ranks, t.lastCell().handler(rank-own.lo))
	if own == t.lastCell() {
		for _, other := range t.cells {
			for owner := other.lo + rank - own.lo; owner < other.hi; owner += own.size() {
				ranks = append(ranks, owner)
			}
		}
	}
	after := func(peer int) int { return (peer - rank + t.world()) % t.world() }
	slices.SortFunc(ranks, func(a, b int) int { return after(a) - after(b) })
	return slices.Compact(ranks)[1:] // rank itself came first
}
