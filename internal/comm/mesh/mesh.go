// Package mesh connects a rank to its neighbours. It makes authenticated
// connections for the transports, and keeps one more to each neighbour for
// heartbeats and news. News that concerns the whole job is passed on from
// neighbour to neighbour.
package mesh

import (
	"context"
	"crypto/rand"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/rendezvous"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// Config describes this rank to its mesh.
type Config struct {
	Rank                     int
	JoinTimeout, PeerTimeout time.Duration
	// Encrypt keeps TLS on between hosts after the handshake.
	Encrypt bool
	Logger  zerolog.Logger
	// Started returns how many collectives this rank has started in each group that it shares with rank.
	Started func(rank int) map[string]uint64
	// Departed is called when this rank learns that another has left.
	Departed func()
	// Answer answers a poll, or reports that this rank has no part in the question.
	Answer func(Question) (_ Answer, concerned bool)
	// Via, if set, gives the address to dial in place of a rank's.
	Via func(address string) string
}

// Mesh is one rank's connections.
type Mesh struct {
	Config
	life context.Context
	end  context.CancelCauseFunc

	membership *rendezvous.Membership
	listeners  []net.Listener
	servers    []*wire.Server
	key        wire.Key
	members    []rendezvous.Member
	slowdown   time.Duration          // a factor
	peers      []atomic.Pointer[peer] // by rank; nil for all but neighbours

	watching   sync.Mutex // held by Watch
	mu         sync.Mutex
	neighbours []*peer
	arrivals   map[call]chan *wire.Conn
	polls      map[Question]*poll

	formed    atomic.Bool
	completed atomic.Uint64
	departure atomic.Pointer[Departure]
	lastNews  sync.Once
	outcome   error // why the job has ended; lastNews sets it
	closing   chan struct{}
	running   sync.WaitGroup
}

// New returns a mesh that calls end, which must end life, when the job fails.
func New(life context.Context, end context.CancelCauseFunc, config Config) *Mesh {
	return &Mesh{
		Config: config, life: life, end: end,
		arrivals: map[call]chan *wire.Conn{}, polls: map[Question]*poll{}, closing: make(chan struct{}),
	}
}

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
		unix, err := net.Listen("unix", "@lockstep-"+rand.Text())
		if err == nil {
			m.listeners, socket = append(m.listeners, unix), unix.Addr().String()
		}
	}
	return listener.Addr().(*net.TCPAddr).Port, socket, nil
}

// Start begins to accept the other members' connections, and connects to the given neighbours.
func (m *Mesh) Start(ctx context.Context, membership *rendezvous.Membership, secret string, neighbours []int) (err error) {
	m.membership, m.members = membership, membership.Members
	m.slowdown = slowdown(m.members)
	m.peers = make([]atomic.Pointer[peer], len(m.members))
	m.key, err = wire.NewKey(secret, membership.Group)
	if err != nil {
		return err
	}
	for _, listener := range m.listeners {
		m.servers = append(m.servers, wire.Serve(listener, m.key, 3*len(m.members), m.Logger, m.arrive))
	}
	m.running.Go(m.beat)

	joining, joined := context.WithCancel(ctx)
	defer joined()
	m.running.Go(func() {
		if failure := membership.AwaitFailure(joining); failure != nil {
			m.AwaitFarewell(failure.Rank)
			m.Fail(failure)
		}
	})
	return m.Watch(ctx, neighbours)
}

// Formed says that every rank has connected. Until then, silence counts against the join timeout.
func (m *Mesh) Formed() {
	for _, p := range m.watched() {
		p.silence.Store(0)
	}
	m.formed.Store(true)
}

func (m *Mesh) watched() []*peer {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.neighbours // it is only ever appended to
}

// SharesMemory reports whether this rank and another can map each other's memory.
func (m *Mesh) SharesMemory(rank int) bool { return m.members[m.Rank].SharesMemory(&m.members[rank]) }

// Close says goodbye to the neighbours and frees every connection that it has not handed out.
func (m *Mesh) Close() {
	m.lastNews.Do(func() {
		m.outcome = fault.ErrClosed
		m.announce(news{Goodbye: true})
	})
	close(m.closing)
	for _, server := range m.servers {
		server.Close()
	}
	for _, listener := range m.listeners {
		_ = listener.Close()
	}
	for _, p := range m.watched() {
		_ = p.conn.Close()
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
