package route

import "slices"

// Buffer names memory that a rank has for one call.
type Buffer uint8

// The buffers.
const (
	// Data is the caller's whole array.
	Data Buffer = iota
	// Own is where this rank's part of a reduce-scatter goes.
	Own
	// Scratch has Schedule.Scratch bytes.
	Scratch
	// Token is one byte, whose arrival is all that it says.
	Token
	// Transit takes what a fold makes for another rank, a piece at a time.
	Transit
)

// Span is a range of bytes in a buffer.
type Span struct {
	Buffer Buffer
	Lo, Hi int
}

// Len returns the number of bytes.
func (s Span) Len() int { return s.Hi - s.Lo }

var token = Span{Token, 0, 1}

// Self stands for this rank where a neighbour's index is expected.
const Self = -1

// Ref names an entry of a neighbour's Collect list, or of Folds if Peer is Self.
type Ref struct{ Peer, Index int }

// Send is one message.
type Send struct {
	Span
	// After lists what must be complete before it starts.
	After []Ref
	// Follows, if not nil, produces its bytes, and they leave as they become ready.
	Follows *Ref
}

// Source is an operand of a fold: this rank's memory, or else a neighbour's
// next Scatter message. The span is in the memory of whichever has it.
type Source struct {
	Peer int
	Span
}

// Fold combines its sources, in order, as their bytes arrive. In a broadcast it copies its one source.
type Fold struct {
	Sources []Source
	Dst     Span
	After   []Ref
	// Size is how many bytes of the array it covers.
	Size int
	// Continues says that the first source is a partial result, and Partial that Dst is one.
	Continues, Partial bool
	// Overwrites says that Dst is also being sent, as the one Scatter message to each neighbour.
	Overwrites bool
}

// Traffic is what passes between a rank and one neighbour, on two streams in
// each direction. Each list is worked through in order, and on its own.
type Traffic struct {
	// Greet says that the two check each other's header for this call.
	Greet bool
	// Scatter is what the neighbour's folds consume.
	Scatter []Send
	// Publish is what the neighbour stores, and Collect is where its own Publish messages go.
	Publish []Send
	Collect []Span
}

// Schedule is one rank's work for one call. No span in it is empty.
type Schedule struct {
	Peers []Traffic // in the order of Neighbours
	Folds []Fold
	// Scratch is the size of that buffer, which starts with a copy of Data.
	Scratch int
	// Small says that the data must travel as messages, even where it could be read in place.
	Small bool
}

const (
	// directLimit is what a rank of a flat group may send so as to save a hop.
	directLimit = 64 << 10
	// treeLimit is what each cell may send up the tree. Past it, the bytes take
	// longer than the pipeline's hop for that cell would.
	treeLimit = 32 << 10
)

// small reports whether the call is bound by hops rather than by bytes.
func (t *Topology) small(c Call) bool {
	switch {
	case t.flat():
		return c.Kind != AllGather && c.Kind != ReduceScatter && c.Bytes <= directLimit/max(t.world()-1, 1)
	case c.Kind.Reduces():
		return c.Bytes <= treeLimit*len(t.cells)/t.world()
	}
	return c.Bytes <= directLimit
}

// Schedule returns rank's part in a call.
//
// Whatever the call, a rank greets its neighbours in the tree, so ranks that
// disagree always notice. And no rank finishes before all have started.
func (t *Topology) Schedule(rank int, c Call) *Schedule {
	b := &builder{Topology: t, call: c, rank: rank, cell: t.cells[t.cellOf[rank]], index: map[int]int{}}
	for i, peer := range t.Neighbours(rank) {
		b.index[peer] = i
	}
	b.out = &Schedule{Peers: make([]Traffic, len(b.index)), Small: t.small(c)}
	switch {
	case !b.out.Small:
		b.pipeline()
	case t.flat():
		b.direct()
	default:
		b.tree(c)
	}
	for peer, i := range b.index {
		if t.flat() || rank > 0 && peer == t.parent(rank) || peer > 0 && rank == t.parent(peer) {
			b.out.Peers[i].Greet = true
		}
	}
	return b.out
}

// builder writes a Schedule. Its methods take ranks, and leave out what is empty.
type builder struct {
	*Topology
	call  Call
	rank  int
	cell  cell
	index map[int]int // of each neighbour
	out   *Schedule
}

func (b *builder) traffic(rank int) (peer int, traffic *Traffic) {
	peer, linked := b.index[rank]
	if !linked {
		panic("route: an algorithm uses a link that Neighbours does not list")
	}
	b.out.Peers[peer].Greet = true
	return peer, &b.out.Peers[peer]
}

func (b *builder) scatter(to int, send Send) {
	if send.Len() > 0 {
		_, traffic := b.traffic(to)
		traffic.Scatter = append(traffic.Scatter, send)
	}
}

func (b *builder) publish(to int, send Send) {
	if send.Len() > 0 {
		_, traffic := b.traffic(to)
		traffic.Publish = append(traffic.Publish, send)
	}
}

func (b *builder) collect(from int, span Span) *Ref {
	if span.Len() == 0 {
		return nil
	}
	peer, traffic := b.traffic(from)
	traffic.Collect = append(traffic.Collect, span)
	return &Ref{peer, len(traffic.Collect) - 1}
}

func (b *builder) source(rank int, span Span) Source {
	if rank == b.rank {
		return Source{Self, span}
	}
	peer, _ := b.traffic(rank)
	return Source{peer, span}
}

func (b *builder) fold(fold Fold) *Ref {
	if fold.Size == 0 {
		return nil
	}
	b.out.Folds = append(b.out.Folds, fold)
	return &Ref{Self, len(b.out.Folds) - 1}
}

// also returns refs with ref added, if there is one.
func also(refs []Ref, ref *Ref) []Ref {
	if ref == nil {
		return refs
	}
	return append(slices.Clip(refs), *ref)
}

// direct sends the whole array to every rank, and each folds all of it.
func (b *builder) direct() {
	whole := Span{Data, 0, b.call.Bytes}
	reduces := b.call.Kind.Reduces()
	var sources []Source
	for rank := range b.world() {
		if reduces || rank == b.call.Root {
			sources = append(sources, b.source(rank, whole))
		}
		if rank != b.rank && (reduces || b.rank == b.call.Root) {
			b.scatter(rank, Send{Span: whole})
		}
	}
	if reduces || b.rank != b.call.Root {
		b.fold(Fold{Sources: sources, Dst: whole, Size: whole.Len(), Overwrites: reduces})
	}
}
