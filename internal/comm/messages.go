package comm

import (
	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/route"
)

// ready returns the bytes of send, from at on, that can leave now.
func (x *exchange) ready(s *slot, send *route.Send, at *cursor) []byte {
	end := send.Len()
	if send.Follows != nil {
		if made := x.progress(at.seq, *send.Follows); made < end {
			end = made - made%link.Align
		}
	}
	switch {
	case end <= at.offset || !x.allComplete(at.seq, send.After):
		return nil
	case send.Buffer == route.Transit:
		return x.transit
	}
	return x.memory(s, send.Span)[at.offset:end]
}

// sent counts n bytes of what ready returned.
func (x *exchange) sent(send *route.Send, at *cursor, n int) {
	if send.Buffer == route.Transit {
		x.transit = x.transit[n:]
	}
	at.advance(n, send.Len())
}

// scatter sends p the header, and then the operands of its folds.
func (x *exchange) scatter(p *peer) {
	at := &p.scattered
	if at.seq == x.admitted {
		return
	}
	s := x.slot(at.seq)
	traffic := &s.schedule.Peers[p.index]
	sends := traffic.Scatter
	if s.lent(p) {
		sends = nil
	}
	var head, body []byte
	if traffic.Greet {
		head = s.encoded[p.greeted:]
	}
	if at.index < len(sends) {
		body = x.ready(s, &sends[at.index], at)
	}
	if len(head)+len(body) > 0 {
		n, err := p.scatter.Send(head, body)
		x.note(p, at.seq, n > 0, err)
		p.greeted += min(n, len(head))
		if n < len(head) {
			return
		}
		if n > len(head) {
			x.sent(&sends[at.index], at, n-len(head))
		}
	}
	if at.index == len(sends) {
		at.nextRequest()
		p.greeted, x.moved = 0, true
	}
}

// hear reads and checks the headers of the request being folded, and reports whether all have come.
func (x *exchange) hear(s *slot) bool {
	all := true
	for _, p := range x.peers {
		if p.heard || !s.schedule.Peers[p.index].Greet {
			continue
		}
		arrived, err := p.scatter.Peek(headerSize)
		x.note(p, x.folding.seq, len(arrived) == headerSize, err)
		if len(arrived) < headerSize {
			all = false
			continue
		}
		p.header.decode((*[headerSize]byte)(arrived))
		p.scatter.Discard(headerSize)
		p.heard = true
		ok := p.header.signature == s.header.signature
		if ok && p.header.share != 0 && p.mapsMemory {
			s.mapped[p.index] = x.shares.view(p.index, &p.header)
			ok = s.mapped[p.index] != nil
		}
		if !ok {
			x.odd = p
		}
	}
	return all && x.odd == nil
}

// agreed reports whether p's header for request seq has come, and matched.
func (x *exchange) agreed(p *peer, seq uint64) bool {
	return seq < x.folding.seq || seq == x.folding.seq && p.heard
}

// publish sends p what it is to store, or stores it for p and then sends a receipt.
func (x *exchange) publish(p *peer) {
	at := &p.published
	if at.seq == x.admitted {
		return
	}
	s := x.slot(at.seq)
	traffic := &s.schedule.Peers[p.index]
	if p.mapsMemory && traffic.Greet && !s.schedule.Small && !x.agreed(p, at.seq) {
		return // its header says whether its array is shared
	}
	mapped := s.mapped[p.index]
	if at.index < len(traffic.Publish) {
		x.publishNext(p, s, &traffic.Publish[at.index], mapped)
	}
	if at.index < len(traffic.Publish) {
		return
	}
	if mapped != nil {
		if at.seq == x.folding.seq {
			return // folds may still read its array
		}
		n, err := p.gather.Send(nil, x.token[:])
		x.note(p, at.seq, n > 0, err)
		if n == 0 {
			return
		}
	}
	at.nextRequest()
	x.moved = true
}

func (x *exchange) publishNext(p *peer, s *slot, send *route.Send, mapped []byte) {
	at := &p.published
	ready := x.ready(s, send, at)
	switch {
	case len(ready) == 0:
	case mapped != nil && send.Buffer == route.Data:
		x.sent(send, at, copy(mapped[send.Lo+at.offset:], ready[:min(len(ready), mappedStep)]))
		x.moved = true
	default:
		n, err := p.gather.Send(nil, ready)
		x.note(p, at.seq, n > 0, err)
		x.sent(send, at, n)
	}
}

// collect stores what p publishes, or waits for its receipt.
func (x *exchange) collect(p *peer) {
	at := &p.collected
	if at.seq == x.admitted {
		return
	}
	s := x.slot(at.seq)
	spans, lent := s.schedule.Peers[p.index].Collect, s.lent(p)
	entries := len(spans)
	if lent {
		entries++
		for at.index < len(spans) && spans[at.index].Buffer == route.Data {
			at.index++
		}
	}
	if at.index < entries && x.agreed(p, at.seq) {
		dst := x.token[:]
		if at.index < len(spans) {
			dst = x.memory(s, spans[at.index])
		}
		n, err := p.gather.Read(dst[at.offset:])
		x.note(p, at.seq, n > 0, err)
		at.advance(n, len(dst))
	}
	if at.index == entries {
		at.nextRequest()
		x.moved = true
	}
}
