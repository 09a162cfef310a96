//go:build mpi && cgo

package mpi

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

const (
	// pollInterval paces progress during compute: MPI moves data only inside
	// its calls, and offers no descriptor to sleep on.
	pollInterval = time.Millisecond
	// linger is how long to wait for messages from a peer that has hung up.
	linger = 700 * time.Millisecond
)

// pair is a link to one peer. MPI does not tell when a peer has gone, so an idle connection does.
type pair struct {
	lifeline        net.Conn
	hungUp          atomic.Bool
	watched         chan struct{}
	starvedSince    time.Time
	scatter, gather *stream
}

type stream struct {
	link    *pair
	tag     int
	out, in *messageRing
	posted  int // bytes of the current Send that are in flight
	inbox   link.Inbox
}

// Link takes over conn, a connection to the job's rank peer, and links the two
// through MPI with about size bytes in flight on each stream.
func (*World) Link(conn net.Conn, peer, size int) (link.Link, error) {
	p := &pair{lifeline: conn, watched: make(chan struct{})}
	var err error
	p.scatter, err = p.newStream(peer, size)
	if err == nil {
		p.gather, err = p.newStream(peer, size)
	}
	go func() {
		defer close(p.watched)
		_, _ = io.Copy(io.Discard, conn)
		p.hungUp.Store(true)
	}()
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// newStream has each side tell the other on which tag it receives.
func (p *pair) newStream(peer, size int) (*stream, error) {
	mine, err := takeTag()
	if err != nil {
		return nil, err
	}
	theirs := 0
	err = wire.Write(p.lifeline, mine)
	if err == nil {
		theirs, err = wire.Read[int](p.lifeline, wire.SmallMessage)
	}
	if err != nil {
		returnTag(mine)
		return nil, err
	}
	depth := max(2*size/messageSize, 2)
	return &stream{
		link: p, tag: mine, inbox: link.NewInbox(messageSize + link.Align),
		out: newMessageRing(true, peer, theirs, depth), in: newMessageRing(false, peer, mine, depth),
	}, nil
}

func (p *pair) Streams() (scatter, gather link.Stream) { return p.scatter, p.gather }

func (p *pair) Watch(poller *link.Poller) { poller.Within(pollInterval) }

func (p *pair) Close() error {
	for _, s := range []*stream{p.scatter, p.gather} {
		if s != nil {
			s.out.close()
			s.in.close()
			returnTag(s.tag)
		}
	}
	err := p.lifeline.Close()
	<-p.watched
	return err
}

// outcome turns a call that has moved nothing for too long after a hang-up into an error.
func (p *pair) outcome(moved bool, err error) error {
	switch {
	case err != nil || !p.hungUp.Load():
	case moved:
		p.starvedSince = time.Time{}
	case p.starvedSince.IsZero():
		p.starvedSince = time.Now()
	case time.Since(p.starvedSince) > linger:
		return io.EOF
	}
	return err
}

func (s *stream) Send(head, body []byte) (sent int, err error) {
	for err == nil && s.posted < len(head)+len(body) && s.out.vacant() != nil {
		n := link.Gather(s.out.vacant(), head, body, s.posted)
		s.posted += n
		err = s.out.post(n)
	}
	for err == nil {
		var message []byte
		message, err = s.out.take()
		if message == nil {
			break
		}
		sent += len(message)
	}
	s.posted -= sent
	return sent, s.link.outcome(sent > 0, err)
}

func (s *stream) Peek(want int) ([]byte, error) {
	var err error
	for err == nil && s.inbox.Len() < min(want, link.Align) {
		if s.in.vacant() != nil {
			err = s.in.post(messageSize)
			continue
		}
		var message []byte
		message, err = s.in.take()
		if message == nil {
			return s.inbox.Peek(want), s.link.outcome(false, err)
		}
		s.inbox.Grow(copy(s.inbox.Room(), message))
		err = s.link.outcome(true, nil)
	}
	return s.inbox.Peek(want), err
}

func (s *stream) Discard(n int) { s.inbox.Discard(n) }

func (s *stream) Read(p []byte) (int, error) { return link.ReadByPeek(s, p) }
