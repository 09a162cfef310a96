package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/lockstep/lockstep/internal/comm/shm"
)

// A connection opens like this:
//
//	server  the greeting, so that a client never writes to a service that is not ours
//	both    a TLS 1.3 handshake; on a Unix socket, a check that the other end is the same user
//	client  a message that says who it is
//	server  one byte, to say that it has taken the connection
const greeting = "LOCKSTP2" // the digit is the version of the whole protocol

// HandshakeTimeout is how long a server has to greet, and a client to prove itself.
const HandshakeTimeout = 10 * time.Second

// ErrNoAnswer means that a connection got no greeting in time, or was dropped
// before the server took it. A server that is merely overloaded does that too.
var ErrNoAnswer = errors.New("the other end did not answer")

func authenticate(socket net.Conn, key Key, side func(net.Conn, *tls.Config) *tls.Conn) (*Conn, error) {
	conn := &Conn{Conn: socket}
	if local, ok := socket.(*net.UnixConn); ok {
		if !shm.SameUser(local) {
			return nil, errors.New("the other end runs as another user")
		}
		return conn, nil
	}
	conn.records = &records{Conn: socket}
	conn.tls = side(conn.records, key.config)
	return conn, conn.tls.Handshake()
}

// answer is the server's side of the opening.
func answer[T any](socket net.Conn, key Key) (conn *Conn, hello T, err error) {
	if _, err := io.WriteString(socket, greeting); err != nil {
		return nil, hello, err
	}
	conn, err = authenticate(socket, key, tls.Server)
	if err != nil {
		return nil, hello, err
	}
	hello, err = Read[T](conn, SmallMessage)
	if err != nil {
		return nil, hello, err
	}
	_, err = conn.Write([]byte{0})
	return conn, hello, err
}

// Dial connects to a Server, proves the key and sends what introduce returns.
func Dial[T any](ctx context.Context, network, address string, key Key, introduce func(net.Conn) (T, error)) (*Conn, error) {
	dialer := net.Dialer{Timeout: HandshakeTimeout}
	socket, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		var failure net.Error
		if errors.As(err, &failure) && failure.Timeout() {
			err = fmt.Errorf("%w (%w)", ErrNoAnswer, err)
		}
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { _ = socket.Close() })
	conn, err := call(socket, key, introduce)
	if !keep() {
		err = ErrNoAnswer
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return conn, nil
}

// call is the client's side of the opening. After the greeting it sets no
// deadline, since it must not give up on a connection that the server has taken.
func call[T any](socket net.Conn, key Key, introduce func(net.Conn) (T, error)) (*Conn, error) {
	opening := make([]byte, len(greeting))
	_ = socket.SetReadDeadline(time.Now().Add(HandshakeTimeout))
	if _, err := io.ReadFull(socket, opening); err != nil {
		return nil, explain(err)
	}
	if string(opening) != greeting {
		return nil, ErrStranger
	}
	_ = socket.SetReadDeadline(time.Time{})
	conn, err := authenticate(socket, key, tls.Client)
	if err != nil {
		return nil, explain(err)
	}
	hello, err := introduce(socket)
	if err != nil {
		return nil, err
	}
	if err := Write(conn, hello); err != nil {
		return nil, explain(err)
	}
	if _, err := io.ReadFull(conn, opening[:1]); err != nil {
		return nil, explain(err)
	}
	return conn, nil
}

// RefusedByPeer reports whether err is the other end's TLS alert, about what this end sent.
func RefusedByPeer(err error) bool {
	var failure *net.OpError
	return errors.As(err, &failure) && failure.Op == "remote error"
}

// explain sorts a client's errors into this package's.
func explain(err error) error {
	var failure *net.OpError
	switch {
	case errors.Is(err, ErrAltered):
		return err
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return ErrNoAnswer
	case !errors.As(err, &failure):
		return err
	case RefusedByPeer(err):
		return ErrWrongKey
	case failure.Op == "local error":
		return fmt.Errorf("%w (%w)", ErrAltered, err)
	}
	return fmt.Errorf("%w (%w)", ErrNoAnswer, err)
}
