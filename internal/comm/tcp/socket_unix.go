//go:build linux || darwin

package tcp

import (
	"io"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

const (
	// sendStep bounds one write, so that the other stages get their turn.
	sendStep = 512 << 10
	// batch is how many bytes may gather in the kernel before they wake a sleeping rank.
	batch = 256 << 10
)

// NewLink takes over both connections, and closes them if it fails. It buffers
// up to size bytes from each. An encrypted record that stays unfinished for
// timeout counts as altered. wake is for systems that cannot poll a socket.
func NewLink(scatter, gather *wire.Conn, size int, timeout time.Duration, _ func()) (link.Link, error) {
	defer scatter.Close()
	defer gather.Close()
	first, err := newSocket(scatter, size, timeout)
	if err != nil {
		return nil, err
	}
	second, err := newSocket(gather, size, timeout)
	if err != nil {
		_ = first.close()
		return nil, err
	}
	return &pair{first, second}, nil
}

// socket is a stream on a non-blocking descriptor.
type socket struct {
	fd       int
	cipher   *cipher // nil if the bytes travel as they are
	inbox    link.Inbox
	awaited  int // bytes that a read found missing since the last watch
	lowWater int
	full     bool // a write found no room since the last watch
}

func newSocket(conn *wire.Conn, size int, timeout time.Duration) (*socket, error) {
	fd, err := link.Detach(conn.Conn.(syscall.Conn))
	if err != nil {
		return nil, err
	}
	s := &socket{fd: fd, inbox: link.NewInbox(size), lowWater: 1}
	if conn.Encrypted() {
		s.cipher = newCipher(s, conn, size, timeout)
	}
	return s, nil
}

func (s *socket) Send(head, body []byte) (int, error) {
	if s.cipher != nil {
		return s.cipher.send(head, body)
	}
	return s.write(head, body)
}

func (s *socket) write(head, body []byte) (n int, err error) {
	body = body[:min(len(body), sendStep)]
	if len(head) == 0 {
		n, err = unix.Write(s.fd, body)
	} else {
		n, err = unix.Writev(s.fd, [][]byte{head, body})
	}
	s.full = link.WouldBlock(err)
	if s.full {
		return 0, nil
	}
	return max(n, 0), err
}

// receive reads into p, of which the peer is known to send the first expected bytes.
func (s *socket) receive(p []byte, expected int) (int, error) {
	if s.cipher != nil {
		return s.cipher.receive(p, expected)
	}
	return s.read(p, expected)
}

func (s *socket) read(p []byte, expected int) (int, error) {
	n, err := unix.Read(s.fd, p)
	switch {
	case link.WouldBlock(err):
		n = 0
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	}
	s.awaited = max(expected-n, 0)
	return n, nil
}

func (s *socket) Peek(want int) ([]byte, error) {
	if s.inbox.Len() < min(want, link.Align) {
		n, err := s.receive(s.inbox.Room(), want-s.inbox.Len())
		if err != nil {
			return nil, err
		}
		s.inbox.Grow(n)
	}
	if s.inbox.Len() >= min(want, link.Align) {
		s.awaited = 0
	}
	return s.inbox.Peek(want), nil
}

func (s *socket) Discard(n int) { s.inbox.Discard(n) }

func (s *socket) Read(p []byte) (int, error) {
	if s.inbox.Len() > 0 {
		n := copy(p, s.inbox.Peek(len(p)))
		s.inbox.Discard(n)
		return n, nil
	}
	return s.receive(p, len(p))
}

func (s *socket) watch(poller *link.Poller) {
	var events int16
	if s.full {
		events |= unix.POLLOUT
	}
	if s.awaited > 0 {
		events |= unix.POLLIN
		if s.cipher != nil {
			s.cipher.countWait()
		}
		if mark := min(s.awaited, batch); mark != s.lowWater && unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, mark) == nil {
			s.lowWater = mark
		}
	}
	if events != 0 {
		poller.Add(s.fd, events)
	}
	s.full, s.awaited = false, 0
}

func (s *socket) close() error { return unix.Close(s.fd) }
