package wire

import (
	"container/list"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/rs/zerolog"
)

// spareConnections is how many unproven connections are held beyond those that ranks may need.
const spareConnections = 128

// Server accepts connections and lets through those that prove the key.
type Server struct {
	listener net.Listener
	capacity int
	logger   zerolog.Logger
	running  sync.WaitGroup
	warnOnce sync.Once

	mu       sync.Mutex
	unproven list.List // of net.Conn, oldest first
	closed   bool
}

// Serve serves listener until Close. A connection that proves the key must then
// send a T, and both are handed to admit, on a goroutine of their own.
// expected is how many connections the job itself may open at once.
func Serve[T any](listener net.Listener, key Key, expected int, logger zerolog.Logger, admit func(*Conn, T)) *Server {
	s := &Server{listener: listener, capacity: expected + spareConnections, logger: logger}
	s.running.Go(func() {
		for {
			socket, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil { // out of descriptors, most likely
				time.Sleep(10 * time.Millisecond)
				continue
			}
			entry := s.hold(socket)
			s.running.Go(func() {
				_ = socket.SetDeadline(time.Now().Add(HandshakeTimeout))
				conn, hello, err := answer[T](socket, key)
				s.mu.Lock()
				s.unproven.Remove(entry)
				s.mu.Unlock()
				if err != nil {
					s.drop(socket, err)
					return
				}
				_ = socket.SetDeadline(time.Time{})
				admit(conn, hello)
			})
		}
	})
	return s
}

// hold makes room by dropping the oldest, so that silent connections cannot lock ranks out.
func (s *Server) hold(socket net.Conn) *list.Element {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		_ = socket.Close()
	}
	if s.unproven.Len() >= s.capacity {
		_ = s.unproven.Remove(s.unproven.Front()).(net.Conn).Close()
	}
	return s.unproven.PushBack(socket)
}

func (s *Server) drop(socket net.Conn, reason error) {
	s.logger.Debug().Err(reason).Stringer("from", socket.RemoteAddr()).Msg("dropped a connection")
	if errors.Is(reason, ErrWrongKey) {
		s.warnOnce.Do(func() {
			s.logger.Warn().Msgf("refused a process at %v, which has another secret or belongs to another job", socket.RemoteAddr())
		})
	}
	_ = socket.Close()
}

// Close stops accepting, and waits for the calls of admit to return.
func (s *Server) Close() {
	_ = s.listener.Close()
	s.mu.Lock()
	s.closed = true
	for entry := s.unproven.Front(); entry != nil; entry = entry.Next() {
		_ = entry.Value.(net.Conn).Close()
	}
	s.mu.Unlock()
	s.running.Wait()
}
