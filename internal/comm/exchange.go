package comm

import (
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
)

// Every collective is the same three stages, some of them empty:
//
//	scatter  each rank sends each peer a header and its contribution to the peer's part
//	fold     the owner of a part combines the contributions, in rank order
//	gather   the owner sends the result to each peer
//
// Scatter and gather have a stream each, on which requests follow one another
// with no further framing. So every stage runs ahead on its own, through a
// request and into the next, and the wire never waits for a turn-around.
//
// A peer on this host whose data lies in a shared buffer sends only its header.
// The owner reads and writes that peer's memory, and then sends a receipt.

const (
	// window is how many requests may be under way at once.
	window = 32
	// foldStep bounds one fold: smaller ones take more system calls to send.
	foldStep = 512 << 10
	// mappedStep replaces it where the result is copied to peers at once, and so should stay in cache.
	mappedStep = 64 << 10
	// foldLead stops the scatter from starving the gather of bandwidth.
	foldLead = 2 * foldStep
	// directLimit is the traffic from one rank up to which all ranks own the
	// whole array, which saves the gather's trip.
	directLimit = 64 << 10
)

// slot is a request under way.
type slot struct {
	request *Request
	header  header
	encoded [headerSize]byte
	direct  bool
	lo, hi  int      // the bytes of the array that this rank owns
	folded  int      // how many of them are final
	mapped  [][]byte // by rank: that peer's array, if it is shared with this rank
}

// cursor is a position in a stream: a request and the bytes of it that have passed.
type cursor struct {
	seq    uint64
	offset int
}

// advance counts n more bytes of a message of the given size.
func (c *cursor) advance(n, size int) {
	if c.offset += n; c.offset == size {
		*c = cursor{seq: c.seq + 1}
	}
}

type peer struct {
	rank, jobRank   int
	link            link.Link
	scatter, gather link.Stream
	sharesMemory    bool

	scattered, published, collected cursor
	heard                           bool // its header for the request being folded has come
	header                          header
	starved                         bool // in the last step, the oldest request waited for it
}

// exchange is the state of a group's collectives. It never blocks while all is well.
type exchange struct {
	rank, jobRank, world int
	peers                []*peer
	shares               shareTable
	reducer              *reducer
	sources              [][]byte
	receipt              [1]byte

	slots                      [window]slot
	retired, folding, admitted uint64 // sequence numbers, in rising order
	heard                      int    // peers whose header for the request being folded has come

	moved  bool
	broken *peer // a peer whose link failed
	odd    *peer // a peer whose header was not as expected
}

func newExchange(rank, jobRank int, peers []*peer) *exchange {
	world := len(peers) + 1
	x := &exchange{rank: rank, jobRank: jobRank, world: world, peers: peers}
	x.reducer, x.sources = newReducer(world), make([][]byte, world)
	for i := range x.slots {
		x.slots[i].mapped = make([][]byte, world)
	}
	return x
}

func (x *exchange) slot(seq uint64) *slot { return &x.slots[seq%window] }

// admit takes r, unless the window is full or r must wait for memory in use.
func (x *exchange) admit(r *Request) bool {
	if x.admitted-x.retired == window {
		return false
	}
	for seq := x.retired; seq < x.admitted; seq++ {
		if r.overlaps(x.slot(seq).request) {
			return false
		}
	}
	if x.admitted == x.retired {
		r.Began = time.Now()
	}
	r.placeOwn(x.rank, x.world)
	s := x.slot(x.admitted)
	s.request, s.folded = r, 0
	s.header = header{signature: signatureOf(r, x.admitted)}
	copy(s.header.label[:], r.Label)
	s.direct = r.Kind != AllGather && r.Kind != ReduceScatter && len(r.Data) <= directLimit/len(x.peers)
	if !s.direct {
		s.header.share, s.header.offset = x.shares.find(r.Data)
	}
	s.lo, s.hi = x.owned(s, x.rank)
	s.header.encode(&s.encoded)
	x.admitted++
	return true
}

func (x *exchange) owned(s *slot, rank int) (lo, hi int) {
	if s.direct {
		return 0, len(s.request.Data)
	}
	return s.request.part(rank, x.world)
}

func (s *slot) contributes(rank int) bool {
	return s.request.Kind.reduces() || s.request.Kind == Broadcast && rank == s.request.Root
}

func (s *slot) gathers(rank int) bool {
	return !s.direct && s.request.Kind != ReduceScatter && (s.request.Kind != Broadcast || rank != s.request.Root)
}

// lent reports whether p works on this rank's memory.
func (s *slot) lent(p *peer) bool { return s.header.share != 0 && p.sharesMemory }

// step moves every stage a little, and reports whether anything moved.
func (x *exchange) step() bool {
	x.moved = false
	for _, p := range x.peers {
		p.starved = false
		x.scatter(p)
	}
	if x.folding < x.admitted {
		s := x.slot(x.folding)
		x.hear(s)
		if x.odd != nil {
			return false
		}
		if x.heard == len(x.peers) {
			x.fold(s)
		}
	}
	for _, p := range x.peers {
		x.publish(p)
		x.collect(p)
	}
	return x.moved
}

// note records the outcome of a call to one of p's streams for request seq.
// Trouble with a later request waits its turn, since the oldest may not need p any more.
func (x *exchange) note(p *peer, seq uint64, moved bool, err error) {
	x.moved = x.moved || moved
	if seq != x.retired {
		return
	}
	p.starved = p.starved || !moved
	if err != nil && x.broken == nil {
		x.broken = p
	}
}

func (x *exchange) scatter(p *peer) {
	if p.scattered.seq == x.admitted {
		return
	}
	s := x.slot(p.scattered.seq)
	var body []byte
	if s.contributes(x.rank) && !s.lent(p) {
		lo, hi := x.owned(s, p.rank)
		body = s.request.Data[lo:hi]
	}
	sent := p.scattered.offset
	n, err := p.scatter.Send(s.encoded[min(sent, headerSize):], body[max(sent-headerSize, 0):])
	x.note(p, p.scattered.seq, n > 0, err)
	p.scattered.advance(n, headerSize+len(body))
}

// hear reads and checks the headers of the request being folded.
func (x *exchange) hear(s *slot) {
	for _, p := range x.peers {
		if p.heard {
			continue
		}
		arrived, err := p.scatter.Peek(headerSize)
		x.note(p, x.folding, len(arrived) == headerSize, err)
		if len(arrived) < headerSize {
			continue
		}
		p.header.decode((*[headerSize]byte)(arrived))
		p.scatter.Discard(headerSize)
		p.heard = true
		x.heard++
		ok := p.header.signature == s.header.signature
		if ok && p.header.share != 0 && p.sharesMemory {
			s.mapped[p.rank] = x.shares.view(p.rank, &p.header)
			ok = s.mapped[p.rank] != nil
		}
		if !ok {
			x.odd = p
		}
	}
}

func (x *exchange) fold(s *slot) {
	if s.folded < s.hi-s.lo {
		n := x.foldable(s)
		if n == 0 {
			return
		}
		x.combine(s, n)
	}
	x.moved = true
	if s.folded == s.hi-s.lo {
		x.folding++
		x.heard = 0
		for _, p := range x.peers {
			p.heard = false
		}
	}
}

// foldable points sources at the contributions, and returns how many bytes of them can be folded now.
func (x *exchange) foldable(s *slot) int {
	left := s.hi - s.lo - s.folded
	at, n := s.lo+s.folded, min(left, foldStep)
	x.sources[x.rank] = s.request.Data[at:]
	for _, p := range x.peers {
		if s.direct && s.contributes(x.rank) && p.scattered.seq <= x.folding {
			// The fold overwrites bytes that p must first be sent.
			n = min(n, max(p.scattered.offset-headerSize-at, 0))
			if p.scattered.seq < x.folding {
				n = 0
			}
		}
		if mapped := s.mapped[p.rank]; mapped != nil {
			x.sources[p.rank], n = mapped[at:], min(n, mappedStep)
			continue
		}
		if s.gathers(p.rank) && p.published.seq == x.folding && s.folded-p.published.offset >= foldLead {
			n = 0
		}
		if s.contributes(p.rank) {
			arrived, err := p.scatter.Peek(left)
			if len(arrived) < min(left, link.Align) {
				x.note(p, x.folding, false, err)
			}
			x.sources[p.rank], n = arrived, min(n, len(arrived))
		}
	}
	if n < left {
		n -= n % link.Align
	}
	return n
}

// combine makes the next n bytes of this rank's part final.
func (x *exchange) combine(s *slot, n int) {
	r, at := s.request, s.lo+s.folded
	dst := r.Data[at : at+n]
	if r.Kind == ReduceScatter && r.Own != nil {
		dst = r.Own[s.folded : s.folded+n]
	}
	if r.Kind.reduces() {
		x.reducer.reduce(dst, x.sources, r.Op, r.Elem)
	} else if r.Kind == Broadcast && r.Root != x.rank {
		copy(dst, x.sources[r.Root])
	}
	for _, p := range x.peers {
		switch mapped := s.mapped[p.rank]; {
		case mapped != nil && s.gathers(p.rank):
			copy(mapped[at:], dst)
		case mapped == nil && s.contributes(p.rank):
			p.scatter.Discard(n)
		}
	}
	clear(x.sources)
	s.folded += n
}

// publish sends p what has been folded, or a receipt for its memory.
func (x *exchange) publish(p *peer) {
	seq := p.published.seq
	if seq == x.admitted || seq > x.folding {
		return
	}
	s := x.slot(seq)
	var ready []byte
	size := 0
	switch {
	case s.mapped[p.rank] != nil:
		if seq == x.folding {
			return
		}
		ready, size = x.receipt[:], len(x.receipt)
	case s.gathers(p.rank):
		ready, size = s.request.Data[s.lo:s.lo+s.folded], s.hi-s.lo
	}
	if len(ready) > p.published.offset {
		n, err := p.gather.Send(nil, ready[p.published.offset:])
		x.note(p, seq, n > 0, err)
		p.published.advance(n, size)
	} else if size == 0 && seq < x.folding {
		p.published.seq++
		x.moved = true
	}
}

// collect receives p's part of the result, or its receipt.
func (x *exchange) collect(p *peer) {
	seq := p.collected.seq
	if seq > x.folding || seq == x.folding && !p.heard {
		return
	}
	s := x.slot(seq)
	var dst []byte
	switch {
	case s.lent(p):
		dst = x.receipt[:]
	case s.gathers(x.rank):
		lo, hi := x.owned(s, p.rank)
		dst = s.request.Data[lo:hi]
	}
	if len(dst) == 0 {
		p.collected.seq++
		x.moved = true
		return
	}
	n, err := p.gather.Read(dst[p.collected.offset:])
	x.note(p, seq, n > 0, err)
	p.collected.advance(n, len(dst))
}

// oldestIsComplete reports whether every stage has passed the oldest request.
func (x *exchange) oldestIsComplete() bool {
	if x.retired == x.folding {
		return false
	}
	for _, p := range x.peers {
		if min(p.scattered.seq, p.published.seq, p.collected.seq) == x.retired {
			return false
		}
	}
	return true
}

// retire removes the oldest request from the window.
func (x *exchange) retire(now time.Time) *Request {
	s := x.slot(x.retired)
	r := s.request
	s.request = nil
	clear(s.mapped)
	if x.retired++; x.retired < x.admitted {
		x.slot(x.retired).request.Began = now
	}
	return r
}
