package wire

import (
	"container/list"
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/rs/zerolog"
)

const (
	// HandshakeTimeout is how long a connection may take to prove itself.
	HandshakeTimeout = 10 * time.Second
	// spareSeats is how many unproven connections are held beyond those that ranks may need.
	spareSeats = 128
)

// Gate accepts connections and lets through those that prove the key.
type Gate struct {
	listener net.Listener
	key      Key
	seats    int
	logger   zerolog.Logger
	running  sync.WaitGroup

	mu       sync.Mutex
	unproven list.List // of net.Conn, oldest first
	closed   bool
}

// OpenGate serves listener until Close. A connection that proves the key must
// then send a T, and both are handed to admit, on a goroutine of their own.
// expected is how many connections the job itself may open at once.
func OpenGate[T any](listener net.Listener, key Key, expected int, logger zerolog.Logger, admit func(net.Conn, T)) *Gate {
	g := &Gate{listener: listener, key: key, seats: expected + spareSeats, logger: logger}
	g.running.Go(func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil { // out of descriptors, most likely
				time.Sleep(10 * time.Millisecond)
				continue
			}
			seat := g.seat(conn)
			g.running.Go(func() {
				if hello, ok := examine[T](g, conn, seat); ok {
					admit(conn, hello)
				}
			})
		}
	})
	return g
}

// seat makes room by dropping the oldest, so that silent connections cannot lock ranks out.
func (g *Gate) seat(conn net.Conn) *list.Element {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		_ = conn.Close()
	}
	if g.unproven.Len() >= g.seats {
		_ = g.unproven.Remove(g.unproven.Front()).(net.Conn).Close()
	}
	return g.unproven.PushBack(conn)
}

func examine[T any](g *Gate, conn net.Conn, seat *list.Element) (hello T, ok bool) {
	_ = conn.SetDeadline(time.Now().Add(HandshakeTimeout))
	err := Challenge(conn, g.key)
	if err == nil {
		hello, err = Read[T](conn, SmallMessage)
	}
	g.mu.Lock()
	g.unproven.Remove(seat)
	g.mu.Unlock()
	if err != nil {
		g.logger.Debug().Err(err).Stringer("from", conn.RemoteAddr()).Msg("dropped a connection")
		_ = conn.Close()
		return hello, false
	}
	_ = conn.SetDeadline(time.Time{})
	return hello, true
}

// Close stops accepting, and waits for the calls of admit to return.
func (g *Gate) Close() {
	_ = g.listener.Close()
	g.mu.Lock()
	g.closed = true
	for seat := g.unproven.Front(); seat != nil; seat = seat.Next() {
		_ = seat.Value.(net.Conn).Close()
	}
	g.mu.Unlock()
	g.running.Wait()
}

// Dial connects to a Gate, proves the key and sends what introduce returns.
func Dial[T any](ctx context.Context, network, address string, key Key, introduce func(net.Conn) (T, error)) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, HandshakeTimeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	var hello T
	if err = Respond(conn, key); err == nil {
		hello, err = introduce(conn)
	}
	if err == nil {
		err = Write(conn, hello)
	}
	if !keep() {
		err = errors.New("the other end accepted the connection but did not answer")
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}
