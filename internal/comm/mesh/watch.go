package mesh

import (
	"encoding/binary"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

const (
	beatsPerTimeout = 10
	slowestBeat     = time.Second
	// farewellTimeout is how long a broken link waits for its peer's explanation.
	farewellTimeout = 500 * time.Millisecond
	catchUpTimeout  = 300 * time.Millisecond
	announceTimeout = 200 * time.Millisecond
)

// heartbeat is a message of length zero.
var heartbeat [4]byte

// news is a peer's last message: a failure, or else a goodbye.
type news struct {
	Failure   *fault.Report
	Completed uint64
}

type peer struct {
	rank    int
	conn    atomic.Pointer[net.TCPConn]
	silence atomic.Int64 // in beats, not by the clock, so that a job that is suspended whole can resume
	closed  atomic.Bool  // it said goodbye
	left    chan struct{}
}

// listenTo reads a peer's control connection until it ends.
func (m *Mesh) listenTo(p *peer, conn io.Reader) {
	defer close(p.left)
	var length [4]byte
	for {
		if _, err := io.ReadFull(conn, length[:]); err != nil {
			return
		}
		if length != heartbeat {
			break
		}
		p.silence.Store(0)
	}
	last, err := wire.ReadBody[news](conn, binary.LittleEndian.Uint32(length[:]), wire.SmallMessage)
	if err == nil && last.Failure != nil {
		m.catchUp(last.Completed)
		m.Fail(last.Failure.Decode())
	}
	p.closed.Store(err == nil)
}

// Completed records how many of the whole job's collectives this rank has completed.
func (m *Mesh) Completed(n uint64) { m.completed.Store(n) }

// catchUp gives this rank a moment to finish the collectives that a failing
// peer had completed, so that a failure does not reach back in time.
func (m *Mesh) catchUp(completed uint64) {
	deadline := time.Now().Add(catchUpTimeout)
	for m.completed.Load() < completed && m.life.Err() == nil && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
}

// beat sends heartbeats and misses those of others.
func (m *Mesh) beat() {
	interval := slowestBeat
	for _, member := range m.members {
		interval = max(min(interval, member.PeerTimeout/beatsPerTimeout), time.Millisecond)
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for m.life.Err() == nil {
		select {
		case <-ticker.C:
		case <-m.closing:
			return
		}
		for _, p := range m.peers {
			conn := p.conn.Load()
			if _, left := m.Left(p.rank); left || conn == nil {
				continue
			}
			_, _ = conn.Write(heartbeat[:]) // listenTo notices a broken connection
			if time.Duration(p.silence.Add(1))*interval > m.peerTimeout {
				m.Fail(fault.New(p.rank, fault.ErrPeerTimeout,
					"rank %d has sent rank %d no heartbeat for %v: its process is stopped, or the network is cut; to allow longer pauses, raise DDP_PEER_TIMEOUT",
					p.rank, m.rank, m.peerTimeout))
			}
		}
	}
}

// Fail ends the job on every rank, unless it has ended. Peers are told first,
// so that they learn the cause before they see this process exit.
func (m *Mesh) Fail(failure *fault.Error) {
	m.failOnce.Do(func() {
		m.seat.Report(failure)
		m.announce(news{Failure: fault.Encode(failure), Completed: m.completed.Load()})
		m.end(failure)
	})
}

func (m *Mesh) announce(last news) {
	for _, p := range m.peers {
		if conn := p.conn.Load(); conn != nil {
			_ = conn.SetWriteDeadline(time.Now().Add(announceTimeout))
			_ = wire.Write(conn, last)
		}
	}
}

// Left reports whether rank has left, and how, in words that follow its name.
func (m *Mesh) Left(rank int) (how string, left bool) {
	p := m.peers[rank]
	select {
	case <-p.left:
	default:
		return "broke off its connection", false
	}
	if p.closed.Load() {
		return "has closed its group", true
	}
	return "has exited or was killed", true
}

// AwaitFarewell is Left after a link to rank has broken. It waits a moment,
// because the rank may have reported that another is to blame.
func (m *Mesh) AwaitFarewell(rank int) (how string) {
	if rank < 0 || rank >= len(m.peers) {
		return ""
	}
	select {
	case <-m.peers[rank].left:
	case <-m.life.Done():
	case <-m.closing:
	case <-time.After(farewellTimeout):
	}
	how, _ = m.Left(rank)
	return how
}
