// Package link is the contract between the collective algorithms and the
// transports: a pair of non-blocking byte streams to each peer, and a way to
// sleep until one of them can move.
package link

// Align is the granule of a stream. Callers send and consume a message in
// multiples of Align, except for its last piece or where a stream itself moved
// less, so a transport may pad messages to keep them aligned.
const Align = 64

// Stream is an ordered, reliable, two-way byte stream. No method blocks, and
// one goroutine at a time calls them. An error means that the peer is gone and
// that what was asked for will never happen.
type Stream interface {
	// Send delivers a prefix of head followed by body, and returns its length.
	// The next call must offer at least the remainder. Bytes that were counted
	// reach the peer even if this process then exits.
	Send(head, body []byte) (int, error)
	// Peek returns bytes that have arrived, at most want, without consuming them.
	// The peer is known to be sending want bytes.
	Peek(want int) ([]byte, error)
	// Discard consumes n of the bytes that Peek returned.
	Discard(n int)
	// Read moves bytes that have arrived into p, all of which the peer is known to be sending.
	Read(p []byte) (int, error)
}

// Link joins this rank to one peer.
type Link interface {
	// Streams returns two streams that never hold each other up.
	Streams() (scatter, gather Stream)
	// Watch asks p to wake when a call that could not move since the last Watch can.
	Watch(p *Poller)
	// Close frees the link.
	Close() error
}

// Gather copies into dst from head followed by body, leaving out the first skip bytes.
func Gather(dst, head, body []byte, skip int) int {
	if skip >= len(head) {
		return copy(dst, body[skip-len(head):])
	}
	n := copy(dst, head[skip:])
	return n + copy(dst[n:], body)
}

// ReadByPeek implements Read for a stream that buffers all that it receives.
func ReadByPeek(s Stream, p []byte) (int, error) {
	arrived, err := s.Peek(len(p))
	if len(arrived) > 0 {
		s.Discard(copy(p, arrived))
	}
	return len(arrived), err
}
