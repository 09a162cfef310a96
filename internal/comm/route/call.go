// Package route holds the algorithms of the collectives. Given a call and the
// host of each rank, it lists what one rank sends, receives and combines. It
// knows no transport and does no I/O.
//
// Every algorithm combines elements in rank order, so the placement of ranks
// changes no bit. With N bytes, W ranks and H hosts:
//
//	algorithm  for                                   hops        bytes that a host sends
//	direct     small arrays in a flat group          1           N(W-1)
//	tree       small arrays in any other             2·log₄ H    N for each rank below it
//	pipeline   all-reduce                            2H at most  2N(H-1)/H
//	           reduce-scatter                        H           N
//	           all-gather                            H           N(H-1)/H
//	           broadcast                             H           N
//
// In a flat group the pipeline is a single cell, and takes two hops at most.
package route

import "fmt"

// Kind names a collective.
type Kind uint8

// The collectives.
const (
	AllReduce Kind = iota
	Broadcast
	AllGather
	ReduceScatter
	Barrier
)

var kindNames = []string{"all-reduce", "broadcast", "all-gather", "reduce-scatter", "barrier"}

func (k Kind) String() string {
	if k > Barrier {
		return fmt.Sprintf("unknown(%d)", uint8(k))
	}
	return kindNames[k]
}

// Reduces reports whether the collective combines the ranks' elements.
func (k Kind) Reduces() bool { return k == AllReduce || k == ReduceScatter }

// Call is all that the choice of an algorithm depends on, besides the topology.
type Call struct {
	Kind     Kind
	Bytes    int // of the whole array
	ElemSize int
	Root     int // of a Broadcast
}

// Part returns the elements, out of n, that belong to rank. Parts differ by one element at most.
func Part(n, rank, world int) (lo, hi int) {
	return int(int64(n) * int64(rank) / int64(world)), int(int64(n) * int64(rank+1) / int64(world))
}

// Parts returns the bytes that belong to the ranks from first up to end.
func (c Call) Parts(first, end, world int) (lo, hi int) {
	lo, _ = Part(c.Bytes/c.ElemSize, first, world)
	_, hi = Part(c.Bytes/c.ElemSize, end-1, world)
	return lo * c.ElemSize, hi * c.ElemSize
}

// align is where chunks are cut if callers do not see them, since aligned ones are copied faster.
const align = 64

// chunk returns the bytes of chunk i out of count.
func (c Call) chunk(i, count int) Span {
	lo, hi := c.Parts(i, i+1, count)
	if i < count-1 {
		hi -= hi % align
	}
	return Span{Data, lo - lo%align, hi}
}

// Widening is how much larger a partial result is than the elements it covers.
// Those of 16 bits are combined in float32, and rounded once at the end.
func (c Call) Widening() int {
	if c.ElemSize == 2 {
		return 2
	}
	return 1
}
