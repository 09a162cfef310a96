package comm

import (
	"math"
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/route"
)

// The exchange runs the schedules of package route over links. A schedule is a
// list of folds and, for each neighbour, three lists of messages:
//
//	scatter  a header that describes the call, and then operands for the neighbour's folds
//	publish  bytes that the neighbour stores
//	collect  where to store what the neighbour publishes
//
// Scatter and publish have a stream each, with no framing, since both ends know
// the lists. Each list has a cursor, which runs ahead on its own, through one
// request and into the next. Take two ranks, and two all-reduces A and B in
// which rank 0 owns the first half. At some moment its cursors may stand so:
//
//	scatter  B's second half, 10%   all of A's has gone, and B need not wait for A
//	fold     A's first half, 70%    that much of rank 1's operand has come
//	publish  A's first half, 60%    it follows the fold
//	collect  A's second half, 50%   it follows rank 1's fold
//
// So the wire never waits for a turn-around. A request is complete when every
// cursor has passed it.
//
// A neighbour in this rank's cell whose data lies in a shared buffer sends only
// its header. This rank reads and writes that memory, and then sends a receipt.

// window is how many requests may be under way at once.
const window = 32

// slot is a request under way.
type slot struct {
	request  *Request
	schedule *route.Schedule
	header   header
	encoded  [headerSize]byte
	own      []byte // where this rank's part of a reduce-scatter goes
	scratch  []byte
	mapped   [][]byte // by peer: its array, if it is shared with this rank
}

// cursor is a position in a list: a request, an entry of its list, and the bytes of it that have passed.
type cursor struct {
	seq           uint64
	index, offset int
}

// advance counts n more bytes of an entry of the given size.
func (c *cursor) advance(n, size int) {
	c.offset += n
	if c.offset == size {
		c.index, c.offset = c.index+1, 0
	}
}

func (c *cursor) nextRequest() { *c = cursor{seq: c.seq + 1} }

// peer is a neighbour.
type peer struct {
	index           int // among the neighbours
	rank, jobRank   int
	link            link.Link
	scatter, gather link.Stream
	mapsMemory      bool // the two may work on each other's shared buffers

	scattered, published, collected cursor
	greeted                         int  // bytes of the header that have been scattered
	heard                           bool // its header for the request being folded has come
	header                          header
	starved                         bool // in the last step, the oldest request waited for it
}

// exchange is the state of a group's collectives. It never blocks.
type exchange struct {
	rank, jobRank, world int
	peers                []*peer
	schedules            scheduleCache
	shares               shareTable
	scratches            [][]byte // not in use
	token                [1]byte
	folder

	slots             [window]slot
	retired, admitted uint64 // sequence numbers
	folding           cursor

	moved  bool
	broken *peer // a peer whose link failed, with err
	err    error
	odd    *peer // a peer whose header was not as expected
}

// newPeers returns rank's neighbours, still without links. members gives their job ranks.
func newPeers(topology *route.Topology, rank int, members []int) []*peer {
	var peers []*peer
	for i, neighbour := range topology.Neighbours(rank) {
		peers = append(peers, &peer{index: i, rank: neighbour, jobRank: members[neighbour]})
	}
	return peers
}

func newExchange(topology *route.Topology, rank int, members []int, peers []*peer) *exchange {
	x := &exchange{rank: rank, jobRank: members[rank], world: len(members), peers: peers, schedules: scheduleCache{topology: topology, rank: rank}}
	x.widened = link.NewInbox(transitSize)
	for i := range x.slots {
		x.slots[i].mapped = make([][]byte, len(peers))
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
	s.request, s.schedule, s.own = r, x.schedules.get(r.call()), r.Own
	if r.Kind == ReduceScatter && r.Own == nil {
		s.own = r.part(x.rank, x.world)
	}
	if s.schedule.Scratch > 0 {
		s.scratch = x.takeScratch(s.schedule.Scratch)
		copy(s.scratch, r.Data)
	}
	s.header = header{signature: signatureOf(r, x.admitted)}
	copy(s.header.label[:], r.Label)
	if !s.schedule.Small {
		s.header.share, s.header.offset = x.shares.find(r.Data)
	}
	s.header.encode(&s.encoded)
	x.admitted++
	return true
}

func (x *exchange) takeScratch(size int) (scratch []byte) {
	if last := len(x.scratches) - 1; last >= 0 {
		scratch, x.scratches = x.scratches[last], x.scratches[:last]
	}
	if len(scratch) < size {
		scratch = make([]byte, size)
	}
	return scratch
}

// memory returns a span of any buffer but Transit.
func (x *exchange) memory(s *slot, span route.Span) []byte {
	switch span.Buffer {
	case route.Data:
		return s.request.Data[span.Lo:span.Hi]
	case route.Own:
		return s.own[span.Lo:span.Hi]
	case route.Scratch:
		return s.scratch[span.Lo:span.Hi]
	}
	return x.token[:]
}

// lent reports whether p works on this rank's array in place.
func (s *slot) lent(p *peer) bool {
	return s.header.share != 0 && p.mapsMemory && s.schedule.Peers[p.index].Greet
}

const complete = math.MaxInt

// progress returns how many bytes an entry of request seq has produced, or complete.
func (x *exchange) progress(seq uint64, ref route.Ref) int {
	at := &x.folding
	if ref.Peer != route.Self {
		at = &x.peers[ref.Peer].collected
	}
	switch {
	case at.seq > seq, at.seq == seq && at.index > ref.Index:
		return complete
	case at.seq == seq && at.index == ref.Index:
		return at.offset
	}
	return 0
}

func (x *exchange) allComplete(seq uint64, refs []route.Ref) bool {
	for _, ref := range refs {
		if x.progress(seq, ref) != complete {
			return false
		}
	}
	return true
}

// step moves every cursor a little, and reports whether any moved.
func (x *exchange) step() bool {
	x.moved = false
	for _, p := range x.peers {
		p.starved = false
		x.scatter(p)
	}
	if x.folding.seq < x.admitted {
		s := x.slot(x.folding.seq)
		if x.hear(s) {
			x.fold(s)
		}
	}
	if x.odd != nil {
		return x.moved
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
		x.broken, x.err = p, err
	}
}

// oldestIsComplete reports whether every cursor has passed the oldest request.
func (x *exchange) oldestIsComplete() bool {
	if x.retired == x.folding.seq {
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
	if s.scratch != nil {
		x.scratches = append(x.scratches, s.scratch)
	}
	s.request, s.own, s.scratch = nil, nil, nil
	clear(s.mapped)
	x.retired++
	if x.retired < x.admitted {
		x.slot(x.retired).request.Began = now
	}
	return r
}
