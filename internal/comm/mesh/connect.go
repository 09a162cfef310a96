package mesh

import (
	"context"
	"errors"
	"net"
	"strconv"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// redialPause follows a connection that got no answer.
const redialPause = 50 * time.Millisecond

// call says who opens a connection, and what for.
type call struct {
	Rank    int
	Purpose string
}

// hello is what the rank that dials says first.
type hello struct {
	Call  call
	Group string // on a Unix socket, nothing else tells one job from another
	Plain bool   // encryption ends with the handshake
}

func (m *Mesh) arrival(c call) chan *wire.Conn {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.arrivals[c] == nil {
		m.arrivals[c] = make(chan *wire.Conn, 1)
	}
	return m.arrivals[c]
}

func (m *Mesh) arrive(conn *wire.Conn, h hello) {
	if h.Group != m.membership.Group {
		_ = conn.Close()
		return
	}
	if h.Plain {
		conn.StopEncrypting()
	}
	select {
	case m.arrival(h.Call) <- conn:
	default:
		_ = conn.Close()
	}
}

// Connect returns a new connection to rank, which must ask for one with the
// same purpose. It is a Unix socket if the two share memory, and otherwise TCP,
// which is encrypted between hosts. Of two ranks, the higher dials.
func (m *Mesh) Connect(caller context.Context, rank int, purpose string) (conn *wire.Conn, err error) {
	ctx, cancel := context.WithTimeout(caller, m.JoinTimeout)
	defer cancel()
	defer context.AfterFunc(m.life, cancel)()
	if rank < m.Rank {
		conn, err = m.dial(ctx, rank, purpose)
	} else {
		conn, err = m.accept(ctx, rank, purpose)
	}
	switch {
	case err == nil:
		return conn, nil
	case caller.Err() != nil:
		return nil, caller.Err()
	case ctx.Err() != nil:
		return nil, fault.New(rank, fault.ErrJoinTimeout,
			"rank %d and rank %d could not connect within %v; if the hosts are busy, raise DDP_JOIN_TIMEOUT, and if they cannot reach each other's ports, choose a network with DDP_INTERFACE",
			rank, m.Rank, m.JoinTimeout)
	case errors.Is(err, wire.ErrAltered):
		return nil, Altered(rank, m.Rank, err)
	}
	m.AwaitFarewell(rank)
	return nil, fault.New(rank, fault.ErrPeerLost,
		"rank %d cannot be reached by rank %d (%w); if it is running, choose a network with DDP_INTERFACE", rank, m.Rank, err)
}

// Altered is the failure for bytes that TLS has refused, as rank to learned when it read from rank from.
func Altered(from, to int, err error) *fault.Error {
	if wire.RefusedByPeer(err) {
		from, to = to, from
	}
	return fault.New(from, fault.ErrCorrupted, "from rank %d to rank %d, %w; the network is faulty, or somebody is tampering with it", from, to, err)
}

func (m *Mesh) dial(ctx context.Context, rank int, purpose string) (*wire.Conn, error) {
	member := &m.members[rank]
	network, address := "tcp", net.JoinHostPort(member.Addr, strconv.Itoa(member.Port))
	if m.SharesMemory(rank) {
		network, address = "unix", member.Socket
	} else if m.Via != nil {
		address = m.Via(address)
	}
	h := hello{Call: call{m.Rank, purpose}, Group: m.membership.Group}
	introduce := func(socket net.Conn) (hello, error) {
		// Two hosts may have one name, so the addresses must agree too.
		h.Plain = !m.Encrypt || member.Host == m.members[m.Rank].Host && staysOnHost(socket)
		return h, nil
	}
	for reminded := time.Now(); ; time.Sleep(redialPause) {
		conn, err := wire.Dial(ctx, network, address, m.key, introduce)
		if err == nil && h.Plain {
			conn.StopEncrypting()
		}
		if !errors.Is(err, wire.ErrNoAnswer) || ctx.Err() != nil {
			return conn, err
		}
		if time.Since(reminded) >= wire.HandshakeTimeout {
			reminded = time.Now()
			m.Logger.Warn().Msgf("rank %d is still trying to reach rank %d at %s", m.Rank, rank, address)
		}
	}
}

func staysOnHost(socket net.Conn) bool {
	remote, overTCP := socket.RemoteAddr().(*net.TCPAddr)
	return !overTCP || remote.IP.IsLoopback() || remote.IP.Equal(socket.LocalAddr().(*net.TCPAddr).IP)
}

func (m *Mesh) accept(ctx context.Context, rank int, purpose string) (*wire.Conn, error) {
	c := call{rank, purpose}
	select {
	case conn := <-m.arrival(c):
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.arrivals, c)
		return conn, nil
	case <-m.leaving(rank):
		return nil, errors.New("it has left")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
