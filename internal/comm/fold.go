package comm

import (
	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/route"
)

const (
	// foldStep bounds one fold: smaller ones take more system calls to send.
	foldStep = 512 << 10
	// mappedStep replaces it where the result is copied to peers at once, and so should stay in cache.
	mappedStep = 64 << 10
	// foldLead stops the scatter from starving the results of bandwidth.
	foldLead = 2 * foldStep
	// transitSize bounds a fold whose result is for another rank.
	transitSize = 256 << 10
)

// folder is the memory that folds work in. A rank takes only what its part in the algorithms needs.
type folder struct {
	reducer reducer
	sources [][]byte
	// transit is what the last fold made for another rank, and has yet to be sent. It lies in transitBuffer.
	transit, transitBuffer []byte
	// widened gathers a partial result of 16-bit elements, which is twice as large as the other sources.
	widened link.Inbox
}

// fold works on the next fold of s, all of whose headers have come.
func (x *exchange) fold(s *slot) {
	at, folds := &x.folding, s.schedule.Folds
	if at.index < len(folds) && x.allComplete(at.seq, folds[at.index].After) {
		x.foldSome(s, &folds[at.index])
	}
	if at.index < len(folds) {
		return
	}
	at.nextRequest()
	x.moved = true
	for _, p := range x.peers {
		p.heard = false
	}
}

func (x *exchange) foldSome(s *slot, fold *route.Fold) {
	// The cursor counts bytes of the result; done and n count those of the array.
	growth := fold.Dst.Len() / fold.Size
	done := x.folding.offset / growth
	n := min(x.room(s, fold, done), x.gatherSources(s, fold, done))
	if n < fold.Size-done {
		n -= n % link.Align
	}
	if n > 0 {
		x.combine(s, fold, x.destination(s, fold, n*growth))
		x.consume(s, fold, n)
		x.folding.advance(n*growth, fold.Dst.Len())
		x.moved = true
	}
	clear(x.sources)
}

// room returns how many more bytes may be folded, whatever the sources offer.
func (x *exchange) room(s *slot, fold *route.Fold, done int) int {
	seq, n := x.folding.seq, min(fold.Size-done, foldStep)
	if fold.Dst.Buffer == route.Transit {
		if len(x.transit) > 0 {
			return 0
		}
		n = min(n, transitSize/(fold.Dst.Len()/fold.Size))
	}
	for _, p := range x.peers {
		switch {
		case fold.Overwrites && p.scattered.seq < seq:
			return 0
		case fold.Overwrites && p.scattered.seq == seq:
			n = min(n, p.scattered.offset-done)
		case done >= foldLead && p.published.seq == seq && done-p.published.offset >= foldLead:
			sends := s.schedule.Peers[p.index].Publish[p.published.index:]
			if len(sends) > 0 && sends[0].Follows != nil && *sends[0].Follows == (route.Ref{Peer: route.Self, Index: x.folding.index}) {
				return 0
			}
		}
	}
	return n
}

// gatherSources points sources at the operands, and returns how many bytes of the array they all cover.
func (x *exchange) gatherSources(s *slot, fold *route.Fold, done int) int {
	left := fold.Size - done
	n := left
	x.sources = x.sources[:0]
	for _, source := range fold.Sources {
		var operand []byte
		switch {
		case source.Peer == route.Self:
			operand = x.memory(s, source.Span)[done:]
		case s.mapped[source.Peer] != nil:
			operand, n = s.mapped[source.Peer][source.Lo+done:source.Hi], min(n, mappedStep)
		case source.Len() > fold.Size:
			operand = x.receiveWidened(x.peers[source.Peer], 2*left)
			n = min(n, len(operand)/2)
		default:
			p := x.peers[source.Peer]
			arrived, err := p.scatter.Peek(left)
			if len(arrived) < min(left, link.Align) {
				x.note(p, x.folding.seq, false, err)
			}
			operand, n = arrived, min(n, len(arrived))
		}
		x.sources = append(x.sources, operand)
	}
	return n
}

// receiveWidened is Peek for a source that is consumed two granules at a time,
// which a stream need not offer in one piece.
func (x *exchange) receiveWidened(p *peer, want int) []byte {
	if x.widened.Len() < min(want, 2*link.Align) {
		room := x.widened.Room()
		n, err := p.scatter.Read(room[:min(len(room), want-x.widened.Len())])
		x.note(p, x.folding.seq, n > 0, err)
		x.widened.Grow(n)
	}
	return x.widened.Peek(want)
}

func (x *exchange) destination(s *slot, fold *route.Fold, size int) []byte {
	if fold.Dst.Buffer != route.Transit {
		return x.memory(s, fold.Dst)[x.folding.offset:][:size]
	}
	if len(x.transitBuffer) < size {
		x.transitBuffer = make([]byte, min(fold.Dst.Len(), transitSize))
	}
	x.transit = x.transitBuffer[:size]
	return x.transit
}

func (x *exchange) combine(s *slot, fold *route.Fold, dst []byte) {
	r := s.request
	if !r.Kind.Reduces() {
		copy(dst, x.sources[0])
		return
	}
	how := reduction{op: r.Op, elem: r.Elem, divisor: 1, continues: fold.Continues, partial: fold.Partial}
	if r.Op == Mean && !fold.Partial {
		how.divisor = x.world
	}
	x.reducer.reduce(dst, x.sources, how)
}

// consume drops n bytes of the array from the sources that came as messages.
func (x *exchange) consume(s *slot, fold *route.Fold, n int) {
	for _, source := range fold.Sources {
		switch {
		case source.Peer == route.Self, s.mapped[source.Peer] != nil:
		case source.Len() > fold.Size:
			x.widened.Discard(2 * n)
		default:
			x.peers[source.Peer].scatter.Discard(n)
		}
	}
}
