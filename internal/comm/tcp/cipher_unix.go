//go:build linux || darwin

package tcp

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

const (
	// cipherStep bounds what is encrypted or read at once, so that it stays in the cache.
	cipherStep = 256 << 10
	// largestRecord is what TLS allows. A header that claims more is left for TLS to refuse.
	largestRecord = wire.RecordHeader + 1<<14 + 256
)

// cipher runs TLS on a socket that never blocks. TLS cannot resume a write, so
// it writes to memory, and it is given only records that have arrived whole.
type cipher struct {
	socket *socket
	conn   *wire.Conn
	step   int

	out     []byte // records, of which flushed bytes have left
	flushed int
	sealed  int // the caller's bytes in out

	in       link.Inbox
	opening  int  // bytes of the first record of in that TLS has yet to take
	leftover bool // TLS may hold bytes that it has decrypted
	err      error

	// An altered length can make a record wait for bytes that were never sent.
	unfinished link.Stopwatch
	timeout    time.Duration
}

func newCipher(s *socket, conn *wire.Conn, size int, timeout time.Duration) *cipher {
	step := min(size, cipherStep)
	c := &cipher{socket: s, conn: conn, step: step, in: link.NewInbox(step + largestRecord), timeout: timeout}
	conn.Redirect(c)
	return c
}

// Write takes a record from TLS.
func (c *cipher) Write(record []byte) (int, error) {
	c.out = append(c.out, record...)
	return len(record), nil
}

// Read gives TLS the next bytes of a whole record, or else a temporary error.
func (c *cipher) Read(p []byte) (int, error) {
	if !c.hasRecord() {
		return 0, os.ErrDeadlineExceeded
	}
	n := copy(p, c.in.Peek(c.opening))
	c.in.Discard(n)
	c.opening -= n
	return n, nil
}

func (c *cipher) hasRecord() bool {
	if c.opening == 0 && c.in.Len() >= wire.RecordHeader {
		size := wire.RecordSize(c.in.Peek(wire.RecordHeader))
		if size <= c.in.Len() || size > largestRecord {
			c.opening = min(size, c.in.Len())
		}
	}
	return c.opening > 0
}

// send counts bytes only once all their records have left, as a Stream must.
func (c *cipher) send(head, body []byte) (int, error) {
	if c.sealed == 0 {
		body = body[:min(len(body), c.step)]
		for _, piece := range [...][]byte{head, body} {
			if _, err := c.conn.Write(piece); err != nil {
				return 0, err
			}
		}
		c.sealed = len(head) + len(body)
	}
	n, err := c.socket.write(nil, c.out[c.flushed:])
	c.flushed += n
	if err != nil || c.flushed < len(c.out) {
		c.socket.full = true
		return 0, err
	}
	sent := c.sealed
	c.out, c.flushed, c.sealed = c.out[:0], 0, 0
	return sent, nil
}

// receive reads the socket once at most, and decrypts as much as p takes.
func (c *cipher) receive(p []byte, expected int) (int, error) {
	n := c.decrypt(p)
	if n < min(len(p), expected) && c.err == nil {
		var arrived int
		arrived, c.err = c.socket.read(c.in.Room(), 0)
		if arrived > 0 {
			c.in.Grow(arrived)
			c.unfinished.Reset()
			n += c.decrypt(p[n:])
		}
	}
	c.socket.awaited = 0
	if n < expected {
		c.socket.awaited = max(expected-n-c.in.Len(), 1)
	}
	if c.err == nil && c.unfinished.Elapsed() > c.timeout {
		c.err = fmt.Errorf("%w (a record has lacked its end for %v)", wire.ErrAltered, c.timeout)
	}
	if n > 0 {
		return n, nil
	}
	return 0, c.err
}

func (c *cipher) decrypt(p []byte) (n int) {
	for n < len(p) && c.err == nil && (c.leftover || c.hasRecord()) {
		got, err := c.conn.Read(p[n:])
		n += got
		c.leftover = n == len(p)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			c.err = err
		}
	}
	return n
}

// countWait is called before the rank sleeps for want of bytes from this socket.
func (c *cipher) countWait() {
	if c.in.Len() > 0 && !c.hasRecord() {
		c.unfinished.Tick()
	}
}
