package route

// The tree serves small arrays. The first rank of a cell is the parent of the
// rest, and those first ranks form a 4-nomial tree. With six cells of two:
//
//	0 ─┬─ 1
//	   ├─ 2 ── 3
//	   ├─ 4 ── 5
//	   ├─ 6 ── 7
//	   └─ 8 ─┬─ 9
//	         └─ 10 ── 11
//
// A subtree is a run of consecutive ranks. Summing it on the way up would
// bracket the sum by placement, so contributions go up side by side. Rank 0
// folds them all, and the result comes down.

// stride returns how many cells the subtree of cell i may hold.
func (t *Topology) stride(i int) int {
	stride := 1
	for stride < len(t.cells) && i%(stride*radix) == 0 {
		stride *= radix
	}
	return stride
}

// parent is for any rank but 0.
func (t *Topology) parent(rank int) int {
	i := t.cellOf[rank]
	if rank != t.cells[i].lo {
		return t.cells[i].lo
	}
	return t.cells[i-i%(t.stride(i)*radix)].lo
}

// subtreeEnd returns the first rank after rank's subtree.
func (t *Topology) subtreeEnd(rank int) int {
	i := t.cellOf[rank]
	if rank != t.cells[i].lo {
		return rank + 1
	}
	return t.cells[min(i+t.stride(i), len(t.cells))-1].hi
}

func (t *Topology) children(rank int) []int {
	var children []int
	for child := rank + 1; child < t.subtreeEnd(rank); child = t.subtreeEnd(child) {
		children = append(children, child)
	}
	return children
}

// tree sends one message up each edge, and then one or two down.
func (b *builder) tree(c Call) {
	children := b.children(b.rank)
	if c.Kind.Reduces() && len(children) > 0 {
		b.out.Scratch = (b.subtreeEnd(b.rank) - b.rank) * c.Bytes
	}
	var ready []Ref
	for _, child := range children {
		ready = also(ready, b.collect(child, b.upward(c, child)))
	}
	if b.rank > 0 {
		parent := b.parent(b.rank)
		b.publish(parent, Send{Span: b.upward(c, b.rank), After: ready})
		for _, span := range b.downward(c, b.rank) {
			ready = also(ready, b.collect(parent, span))
		}
	} else if c.Kind.Reduces() {
		ready = b.foldAtRoot(c, ready)
	}
	for _, child := range children {
		for _, span := range b.downward(c, child) {
			b.publish(child, Send{Span: span, After: ready})
		}
	}
}

// holdsRoot reports whether a broadcast starts in rank's subtree.
func (b *builder) holdsRoot(c Call, rank int) bool {
	return rank <= c.Root && c.Root < b.subtreeEnd(rank)
}

// upward returns where this rank keeps the message that goes from rank to its parent.
func (b *builder) upward(c Call, rank int) Span {
	span, end := Span{}, b.subtreeEnd(rank)
	switch {
	case c.Kind == AllGather:
		span.Lo, span.Hi = c.Parts(rank, end, b.world())
	case c.Kind.Reduces() && b.out.Scratch > 0:
		span = Span{Scratch, (rank - b.rank) * c.Bytes, (end - b.rank) * c.Bytes}
	case c.Kind.Reduces(), b.holdsRoot(c, rank):
		span.Hi = c.Bytes
	}
	if span.Len() == 0 {
		return token
	}
	return span
}

// downward returns where this rank keeps the messages that rank gets from its
// parent. Those of a reduce-scatter are rank's own part, and the rest of its subtree's.
func (b *builder) downward(c Call, rank int) []Span {
	switch {
	case c.Bytes == 0, c.Kind == Broadcast && b.holdsRoot(c, rank):
		return []Span{token}
	case c.Kind != ReduceScatter:
		return []Span{{Data, 0, c.Bytes}}
	}
	lo, mid := c.Parts(rank, rank+1, b.world())
	_, hi := c.Parts(rank, b.subtreeEnd(rank), b.world())
	switch {
	case lo == hi:
		return []Span{token}
	case rank == b.rank:
		return []Span{{Own, 0, mid - lo}, {Scratch, mid, hi}}
	}
	return []Span{{Scratch, lo, mid}, {Scratch, mid, hi}}
}

func (b *builder) foldAtRoot(c Call, arrived []Ref) (ready []Ref) {
	ready, lo := arrived, 0
	for _, dst := range b.downward(c, 0) {
		if dst == token {
			break
		}
		sources := make([]Source, b.world())
		for rank := range sources {
			at := rank*c.Bytes + lo
			sources[rank] = Source{Self, Span{Scratch, at, at + dst.Len()}}
		}
		ready = also(ready, b.fold(Fold{Sources: sources, Dst: dst, Size: dst.Len(), After: arrived}))
		lo += dst.Len()
	}
	return ready
}
