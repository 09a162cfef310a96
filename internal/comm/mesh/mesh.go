// Package mesh connects each rank of a job to every other. It makes
// authenticated connections for the transports, and keeps one more to each
// peer for heartbeats and for news of a failure.
package mesh

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/rendezvous"
	"github.com/lockstep/lockstep/internal/comm/shm"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// Mesh is one rank's connections.
type Mesh struct {
	life        context.Context
	end         context.CancelCauseFunc
	rank        int
	peerTimeout time.Duration

	seat      *rendezvous.Seat
	listeners []net.Listener
	gates     []*wire.Gate
	key       wire.Key
	members   []rendezvous.Member
	peers     []*peer // by rank

	mu       sync.Mutex
	arrivals map[call]chan net.Conn

	completed atomic.Uint64
	failOnce  sync.Once
	closing   chan struct{}
	running   sync.WaitGroup
}

// call says who opens a connection, and what for.
type call struct {
	Rank    int
	Purpose string
}

// New returns a mesh that calls end, which must end life, when the job fails.
func New(life context.Context, end context.CancelCauseFunc, rank int, peerTimeout time.Duration) *Mesh {
	return &Mesh{life: life, end: end, rank: rank, peerTimeout: peerTimeout, arrivals: map[call]chan net.Conn{}, closing: make(chan struct{})}
}

// PeerTimeout returns how long a peer may be silent.
func (m *Mesh) PeerTimeout() time.Duration { return m.peerTimeout }

// Listen opens a port on host. With local it also tries to open a socket for
// the ranks of this host, and returns its name if it could.
func (m *Mesh) Listen(host string, local bool) (port int, socket string, err error) {
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return 0, "", err
	}
	m.listeners = append(m.listeners, listener)
	if local {
		// An abstract socket leaves no file behind.
		if unix, err := net.Listen("unix", "@lockstep-"+rand.Text()); err == nil {
			m.listeners, socket = append(m.listeners, unix), unix.Addr().String()
		}
	}
	return listener.Addr().(*net.TCPAddr).Port, socket, nil
}

// Start connects to every other member and begins to watch them.
func (m *Mesh) Start(ctx context.Context, seat *rendezvous.Seat, token string, logger zerolog.Logger) error {
	m.seat, m.key, m.members = seat, wire.NewKey(token, seat.Group), seat.Members
	m.peers = make([]*peer, len(m.members))
	for rank := range m.peers {
		m.peers[rank] = &peer{rank: rank, left: make(chan struct{})}
	}
	for _, listener := range m.listeners {
		m.gates = append(m.gates, wire.OpenGate(listener, m.key, 2*len(m.members), logger, m.arrive))
	}
	m.running.Go(m.beat)

	joining, joined := context.WithCancel(ctx)
	defer joined()
	m.running.Go(func() {
		if deserter := seat.Desertion(joining); deserter != nil {
			m.AwaitFarewell(deserter.Rank)
			m.Fail(deserter)
		}
	})
	var connecting errgroup.Group
	for _, p := range m.peers {
		if p.rank == m.rank {
			continue
		}
		connecting.Go(func() error {
			conn, err := m.Connect(ctx, p.rank, "control")
			if err != nil {
				var failure *fault.Error
				if !errors.As(err, &failure) {
					failure = fault.New(m.rank, fault.ErrAborted, "rank %d stopped joining: %w", m.rank, err)
				}
				m.Fail(failure)
				return context.Cause(m.life)
			}
			p.conn.Store(conn)
			m.running.Go(func() { m.listenTo(p, conn) })
			return nil
		})
	}
	return connecting.Wait()
}

func (m *Mesh) arrival(c call) chan net.Conn {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.arrivals[c] == nil {
		m.arrivals[c] = make(chan net.Conn, 1)
	}
	return m.arrivals[c]
}

func (m *Mesh) arrive(conn net.Conn, c call) {
	if local, ok := conn.(*net.UnixConn); ok && !shm.SameUser(local) {
		_ = conn.Close()
		return
	}
	select {
	case m.arrival(c) <- conn:
	default:
		_ = conn.Close()
	}
}

// Connect returns a new TCP connection to rank, which must ask for one with the same purpose.
func (m *Mesh) Connect(ctx context.Context, rank int, purpose string) (*net.TCPConn, error) {
	member := m.members[rank]
	return connect[*net.TCPConn](ctx, m, rank, purpose, "tcp", net.JoinHostPort(member.Addr, strconv.Itoa(member.Port)))
}

// ConnectLocal is Connect for a socket that can carry descriptors. Its calls time out like a silent peer.
func (m *Mesh) ConnectLocal(ctx context.Context, rank int, purpose string) (*net.UnixConn, error) {
	conn, err := connect[*net.UnixConn](ctx, m, rank, purpose, "unix", m.members[rank].Socket)
	if err == nil {
		_ = conn.SetDeadline(time.Now().Add(m.connectTimeout()))
	}
	return conn, err
}

func (m *Mesh) connectTimeout() time.Duration { return max(m.peerTimeout, wire.HandshakeTimeout) }

func connect[C net.Conn](caller context.Context, m *Mesh, rank int, purpose, network, address string) (typed C, err error) {
	ctx, cancel := context.WithTimeout(caller, m.connectTimeout())
	defer cancel()
	defer context.AfterFunc(m.life, cancel)()
	var conn net.Conn
	if rank < m.rank {
		conn, err = wire.Dial(ctx, network, address, m.key, func(net.Conn) (call, error) { return call{m.rank, purpose}, nil })
	} else {
		conn, err = m.accept(ctx, call{rank, purpose})
	}
	if err == nil {
		typed, ok := conn.(C)
		if ok {
			return typed, nil
		}
		_ = conn.Close()
		err = errors.New("it connected by the wrong kind of socket")
	}
	switch {
	case caller.Err() != nil:
		return typed, caller.Err()
	case ctx.Err() != nil:
		return typed, fault.New(rank, fault.ErrPeerTimeout,
			"rank %d and rank %d could not connect within %v; check the firewall, or choose a network with DDP_INTERFACE", rank, m.rank, m.connectTimeout())
	}
	m.AwaitFarewell(rank)
	return typed, fault.New(rank, fault.ErrPeerLost,
		"rank %d cannot be reached by rank %d (%w); if it is running, choose a network with DDP_INTERFACE", rank, m.rank, err)
}

func (m *Mesh) accept(ctx context.Context, c call) (net.Conn, error) {
	select {
	case conn := <-m.arrival(c):
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.arrivals, c)
		return conn, nil
	case <-m.peers[c.Rank].left:
		return nil, errors.New("it has left")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Close says goodbye to the peers and frees every connection that it has not handed out.
func (m *Mesh) Close() {
	m.failOnce.Do(func() { m.announce(news{}) })
	close(m.closing)
	for _, gate := range m.gates {
		gate.Close()
	}
	for _, listener := range m.listeners {
		_ = listener.Close()
	}
	for _, p := range m.peers {
		if conn := p.conn.Load(); conn != nil {
			_ = conn.Close()
		}
	}
	m.running.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, arrival := range m.arrivals {
		select {
		case conn := <-arrival:
			_ = conn.Close()
		default:
		}
	}
}
