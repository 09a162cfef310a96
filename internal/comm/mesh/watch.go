package mesh

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/big"
	"math/bits"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/rendezvous"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

const (
	beatsPerTimeout = 10
	slowestBeat     = time.Second
	// ranksPerCore is how many ranks may share a core within one peer timeout.
	ranksPerCore = 16
	// outboxSize is how many messages may wait for a neighbour that does not read. Later ones are dropped.
	outboxSize = 256
)

// heartbeat is a message of length zero.
var heartbeat [4]byte

// peer is a neighbour, and the control connection to it.
type peer struct {
	rank    int
	conn    *wire.Conn
	outbox  chan []byte
	silence atomic.Int64 // in beats, not by the clock, so that a job that is suspended whole can resume
	closed  atomic.Bool  // it said goodbye
	left    chan struct{}
}

// Watch makes neighbours of the given ranks, each of which must do the same for this one.
func (m *Mesh) Watch(ctx context.Context, ranks []int) error {
	m.watching.Lock()
	defer m.watching.Unlock()
	var connecting errgroup.Group
	for _, rank := range ranks {
		if m.peers[rank].Load() != nil {
			continue
		}
		connecting.Go(func() error {
			conn, err := m.Connect(ctx, rank, "control")
			if err == nil {
				m.add(&peer{rank: rank, conn: conn, outbox: make(chan []byte, outboxSize), left: make(chan struct{})})
				return nil
			}
			var failure *fault.Error
			if !errors.As(err, &failure) {
				failure = fault.New(m.Rank, fault.ErrAborted, "rank %d stopped joining: %w", m.Rank, err)
			}
			m.Fail(failure)
			return context.Cause(m.life)
		})
	}
	return connecting.Wait()
}

func (m *Mesh) add(p *peer) {
	m.mu.Lock()
	defer m.mu.Unlock()
	select {
	case <-m.closing:
		_ = p.conn.Close()
		return
	default:
	}
	m.neighbours = append(m.neighbours, p)
	m.peers[p.rank].Store(p)
	m.running.Go(func() { m.listenTo(p) })
	m.running.Go(func() {
		for {
			select {
			case message := <-p.outbox:
				_, _ = p.conn.Write(message) // listenTo notices a broken connection
			case <-p.left:
				return
			}
		}
	})
}

func (p *peer) post(message []byte) {
	select {
	case p.outbox <- message:
	default:
	}
}

// listenTo reads a neighbour's control connection until it ends.
func (m *Mesh) listenTo(p *peer) {
	last, err := m.readUntilLast(p)
	switch {
	case errors.Is(err, wire.ErrAltered):
		m.Fail(Altered(p.rank, m.Rank, err))
	case last.Failure != nil:
		m.passOn(last)
	}
	p.closed.Store(err == nil)
	close(p.left)
	if m.life.Err() == nil {
		m.noteDeparture(&Departure{Rank: p.rank, Closed: err == nil, Started: m.Started(p.rank)})
	}
}

func (m *Mesh) readUntilLast(p *peer) (news, error) {
	var length [4]byte
	for {
		if _, err := io.ReadFull(p.conn, length[:]); err != nil {
			return news{}, err
		}
		p.silence.Store(0)
		if length == heartbeat {
			continue
		}
		message, err := wire.ReadBody[news](p.conn, binary.LittleEndian.Uint32(length[:]), wire.SmallMessage)
		switch {
		case err != nil, message.Goodbye, message.Failure != nil:
			return message, err
		case message.Departure != nil:
			m.noteDeparture(message.Departure)
		case message.Ballot != nil:
			m.count(*message.Ballot)
		}
	}
}

// slowdown returns the factor by which heartbeats are stretched. Where scores of
// ranks share a core, a healthy one waits seconds for its turn, and heartbeats
// at the usual rate would take much of it.
func slowdown(members []rendezvous.Member) time.Duration {
	ranks, cores := map[string]int{}, map[string]*big.Int{}
	for _, member := range members {
		ranks[member.Machine]++
		allowed := new(big.Int).SetBytes(member.Cores)
		cores[member.Machine] = allowed.Or(allowed, cmp.Or(cores[member.Machine], allowed))
	}
	factor := 1
	for machine, allowed := range cores {
		count := 0
		for _, word := range allowed.Bits() {
			count += bits.OnesCount(uint(word))
		}
		factor = max(factor, ranks[machine]/(max(count, 1)*ranksPerCore))
	}
	return time.Duration(factor)
}

// Patience returns how long a neighbour may be silent: the peer timeout, or longer on an overloaded machine.
func (m *Mesh) Patience() time.Duration { return m.PeerTimeout * m.slowdown }

// beat sends heartbeats and misses those of others.
func (m *Mesh) beat() {
	interval := slowestBeat
	for _, member := range m.members {
		interval = max(min(interval, member.PeerTimeout/beatsPerTimeout), time.Millisecond)
	}
	interval *= m.slowdown
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for m.life.Err() == nil {
		select {
		case <-ticker.C:
		case <-m.closing:
			return
		}
		for _, p := range m.watched() {
			if !p.hasLeft() {
				p.post(heartbeat[:])
				m.checkSilence(p, interval)
			}
		}
	}
}

func (m *Mesh) checkSilence(p *peer, interval time.Duration) {
	formed := m.formed.Load()
	silence := time.Duration(p.silence.Add(1)) * interval
	switch {
	case formed && silence > m.Patience():
		m.Fail(fault.New(p.rank, fault.ErrPeerTimeout,
			"rank %d has sent rank %d no heartbeat for %v: its process is stopped, or the network is cut; to allow longer pauses, raise DDP_PEER_TIMEOUT",
			p.rank, m.Rank, m.Patience()))
	case !formed && silence > m.JoinTimeout:
		m.Fail(fault.New(p.rank, fault.ErrJoinTimeout,
			"rank %d has been silent for %v while the job was forming; if its host is busy, raise DDP_JOIN_TIMEOUT", p.rank, m.JoinTimeout))
	}
}
