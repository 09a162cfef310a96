package route

// The pipeline serves large arrays. They are cut into chunks, and in each cell
// one rank handles a chunk, so the ranks of a host share the work.
//
// Take an all-reduce on three hosts of two ranks, and a chunk that ranks 1, 3
// and 5 handle. x₀ to x₅ are the ranks' contributions to it.
//
//	host A  rank 1 folds  p = x₀ + x₁          and sends p to rank 3
//	host B  rank 3 folds  q = (p + x₂) + x₃    and sends q to rank 5
//	host C  rank 5 folds  r = (q + x₄) + x₅
//
// That is the sum in rank order, and has cost A and B one chunk each. The result
// must now reach them both. If it always went C→A→B, A would send twice as much
// as the others. So the chunks take turns to leave out one edge of the ring:
//
//	C→B→A     C→A and C→B     C→A→B
//
// Over three chunks C sends four, and A and B one besides their three partial
// sums. Every host sends 2N(H-1)/H, the least that an all-reduce can. Each
// handler also passes the result to the other ranks of its cell.
//
// A reduce-scatter is the first half, after which the last cell sends each part
// to its owner. All-gather and broadcast are the second half.
//
// Nothing can deadlock: every list is in one order of chunks, on all ranks, and
// a message waits only for the same chunk further up its path.

const (
	// Smaller chunks take more system calls, and larger ones leave the later hosts idle for longer.
	leastChunk, largestChunk = 32 << 10, 256 << 10
	// leastBalanced is the smallest chunk that is worth cutting so that all hosts send alike.
	leastBalanced = 2 << 10
)

// chunks returns how many chunks an all-reduce or a broadcast is cut into.
func (t *Topology) chunks(c Call) int {
	if t.flat() {
		return t.world()
	}
	hosts := len(t.byHost)
	size := min(max(c.Bytes/(4*len(t.cells)*t.widest), leastChunk), largestChunk)
	count := (c.Bytes + size - 1) / size
	if c.Bytes/hosts >= leastBalanced {
		count = (count + hosts - 1) / hosts * hosts
	}
	return count
}

func (b *builder) pipeline() {
	c, hosts := b.call, len(b.byHost)
	switch c.Kind {
	case AllReduce:
		for i, count := 0, b.chunks(c); i < count; i++ {
			chunk, key := c.chunk(i, count), i%b.widest
			b.spread(chunk, key, b.lastCell(), i%hosts, b.reduce(chunk, key, chunk))
		}
	case Broadcast:
		for i, count := 0, b.chunks(c); i < count; i++ {
			chunk, key := c.chunk(i, count), i%b.widest
			b.spread(chunk, key, b.cells[b.cellOf[c.Root]], hosts-1, b.deal(chunk, key))
		}
	case ReduceScatter:
		for owner := range b.world() {
			b.reducePart(owner)
		}
	case AllGather:
		// As in a ring, a host sends its own parts first, and then the others' as they arrive.
		for back := range hosts {
			for _, i := range b.byHost[(b.cell.host-back+hosts)%hosts] {
				origin := b.cells[i]
				for key := range origin.size() {
					b.spread(b.part(origin.lo+key), key, origin, hosts-1, nil)
				}
			}
		}
	}
	// Where a rank's result does not depend on every other rank, it must still wait for them.
	if !b.flat() && (c.Kind == Broadcast || c.Bytes/c.ElemSize < b.world()) {
		b.tree(Call{Kind: Barrier})
	}
}

func (b *builder) part(owner int) Span {
	lo, hi := b.call.Parts(owner, owner+1, b.world())
	return Span{Data, lo, hi}
}

// reduce adds this cell's contributions to a chunk, and passes the sum on. In
// the last cell the handler puts the result in dst, and gets the fold back.
func (b *builder) reduce(chunk Span, key int, dst Span) *Ref {
	if chunk.Len() == 0 {
		return nil
	}
	if handler := b.cell.handler(key); handler != b.rank {
		b.scatter(handler, Send{Span: chunk})
		return nil
	}
	at, partial := b.cellOf[b.rank], Span{Transit, 0, chunk.Len() * b.call.Widening()}
	fold := Fold{Dst: dst, Size: chunk.Len(), Continues: at > 0, Partial: b.cell != b.lastCell()}
	if fold.Continues {
		fold.Sources = append(fold.Sources, b.source(b.cells[at-1].handler(key), partial))
	}
	for rank := b.cell.lo; rank < b.cell.hi; rank++ {
		fold.Sources = append(fold.Sources, b.source(rank, chunk))
	}
	if !fold.Partial {
		return b.fold(fold)
	}
	fold.Dst = partial
	b.scatter(b.cells[at+1].handler(key), Send{Span: partial, Follows: b.fold(fold)})
	return nil
}

func (b *builder) reducePart(owner int) {
	chunk, key := b.part(owner), owner-b.cells[b.cellOf[owner]].lo
	own, transit := Span{Own, 0, chunk.Len()}, Span{Transit, 0, chunk.Len()}
	finisher := b.lastCell().handler(key)
	if finisher == owner {
		b.reduce(chunk, key, own)
		return
	}
	result := b.reduce(chunk, key, transit)
	switch b.rank {
	case finisher:
		b.publish(owner, Send{Span: transit, Follows: result})
	case owner:
		b.collect(finisher, own)
	}
}

// deal takes a chunk of a broadcast from the root to the handler in its cell.
func (b *builder) deal(chunk Span, key int) *Ref {
	root, handler := b.call.Root, b.cell.handler(key)
	switch {
	case !b.SameCell(b.rank, root), handler == root, chunk.Len() == 0:
	case b.rank == root:
		b.scatter(handler, Send{Span: chunk})
	case b.rank == handler:
		return b.fold(Fold{Sources: []Source{b.source(root, chunk)}, Dst: chunk, Size: chunk.Len()})
	}
	return nil
}

// spread takes a chunk from its handler in the cell origin, where made produces
// it, to every rank. It goes to the next forward hosts of the ring one way
// round, and to the rest the other way.
func (b *builder) spread(chunk Span, key int, origin cell, forward int, made *Ref) {
	lacksIt := func(rank int) bool { return b.call.Kind != Broadcast || rank != b.call.Root }
	if handler := b.cell.handler(key); handler != b.rank {
		if lacksIt(b.rank) {
			b.collect(handler, chunk)
		}
		return
	}
	from, to := b.path(origin, forward)
	if b.cell != origin {
		made = b.collect(from.handler(key), chunk)
	}
	for _, next := range to {
		b.publish(next.handler(key), Send{Span: chunk, Follows: made})
	}
	for rank := b.cell.lo; rank < b.cell.hi; rank++ {
		if rank != b.rank && lacksIt(rank) {
			b.publish(rank, Send{Span: chunk, Follows: made})
		}
	}
}

// path returns the cell from which this one gets a chunk, and those that it
// passes it to. Chunks go round the ring of gateways, and along each host's cells.
func (b *builder) path(origin cell, forward int) (from cell, to []cell) {
	host, hosts := b.cell.host, len(b.byHost)
	distance := (host - origin.host + hosts) % hosts
	ahead, behind := b.gateway(host+1), b.gateway(host-1)
	switch {
	case b.cell != b.gateway(host):
	case distance == 0:
		if forward > 0 {
			to = append(to, ahead)
		}
		if forward < hosts-1 {
			to = append(to, behind)
		}
	case distance < forward:
		from, to = behind, []cell{ahead}
	case distance == forward:
		from = behind
	case distance == forward+1:
		from = ahead
	default:
		from, to = ahead, []cell{behind}
	}
	entry := b.gateway(host).place
	if distance == 0 {
		entry = origin.place
	}
	place := b.cell.place
	for _, step := range []int{-1, 1} {
		if place+step < 0 || place+step >= len(b.byHost[host]) {
			continue
		}
		next := b.cells[b.byHost[host][place+step]]
		if (entry-place)*step > 0 {
			from = next
		} else {
			to = append(to, next)
		}
	}
	return from, to
}
