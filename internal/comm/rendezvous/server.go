// Package rendezvous is how the ranks of a job learn each other's addresses.
// Each connects to one server, which answers them all once the last has come.
package rendezvous

import (
	"cmp"
	"crypto/rand"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// Member is what a rank tells the others about itself.
type Member struct {
	Addr        string // empty for the server's own host
	Port        int
	Socket      string // where ranks of its host ask for shared memory, if it offers any
	Machine     string
	Host        string
	User        int
	Cores       []byte
	Quota       uint64 // ranks of one Machine with the same number share a CPU quota
	Backend     string
	Encrypt     bool
	PeerTimeout time.Duration
}

// SharesMemory reports whether two members can map each other's memory.
func (m *Member) SharesMemory(other *Member) bool {
	return m.Socket != "" && other.Socket != "" && m.Host == other.Host && m.User == other.User
}

// hello claims a rank. The claim holds for as long as its connection does.
type hello struct {
	Rank, World int
	Process     string // one process may claim its rank for several groups
	Attempt     int
	// Unique says that its launcher never gives out a rank twice, so a rival is left from an earlier attempt.
	Unique bool
	Member Member
}

// query asks who is missing, or with GiveUp fails the round for want of them.
// With Failure it reports that the group, once formed, has failed.
type query struct {
	GiveUp  time.Duration
	Failure *fault.Report
}

// answer has one of: the roster, who is missing, or a failure.
type answer struct {
	Group   string
	Members []Member
	Missing string
	Failure *fault.Report
}

const (
	// handover is how long a claim may outlive its process before a second one counts as a duplicate.
	handover = 150 * time.Millisecond
	// lateNotice is how long a failed round is reported to ranks that arrive late.
	lateNotice   = 300 * time.Millisecond
	writeTimeout = 30 * time.Second
)

type claim struct {
	hello
	conn   net.Conn
	group  []*claim // nil until its round is complete
	closed chan struct{}
}

func (c *claim) tell(a answer) { tellAll(a, c) }

func tellAll(a answer, claims ...*claim) {
	encoded, _ := wire.Encode(a) // an answer has nothing that JSON refuses
	for _, c := range claims {
		_ = c.conn.SetWriteDeadline(time.Now().Add(writeTimeout))
		_, _ = c.conn.Write(encoded) // its reader notices a broken connection
	}
}

// Server gathers a job's ranks, round after round: once for each group that they join.
type Server struct {
	server *wire.Server
	world  int
	logger zerolog.Logger

	mu       sync.Mutex
	claims   map[*claim]bool
	byRank   [][]*claim
	waiting  map[int]*claim
	failure  *fault.Report
	failedAt time.Time
	reported *fault.Report
	exited   *fault.Error // no more groups can form
	closed   bool
}

// Serve gathers the job with the given size and key on listener, until Close.
func Serve(listener net.Listener, world int, key wire.Key, logger zerolog.Logger) *Server {
	s := &Server{world: world, logger: logger, claims: map[*claim]bool{}, waiting: map[int]*claim{}, byRank: make([][]*claim, world)}
	s.server = wire.Serve(listener, key, world, logger, s.attend)
	return s
}

// Close drops every connection and stops listening.
func (s *Server) Close() {
	s.mu.Lock()
	s.closed = true
	for c := range s.claims {
		_ = c.conn.Close()
	}
	s.mu.Unlock()
	s.server.Close()
}

// Exited tells the server that rank's process has ended, so that no rank waits for it to join.
func (s *Server) Exited(rank int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.exited == nil {
		s.exited = fault.New(rank, fault.ErrPeerLost, "rank %d exited without joining the group", rank)
		s.fail(s.exited)
	}
}

// FirstFailure returns the first failure that a rank has reported since the last group formed, or nil.
// It is for when the ranks have exited, and first reads what they had left to say.
func (s *Server) FirstFailure() *fault.Error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for deadline := time.Now().Add(time.Second); len(s.claims) > 0 && time.Now().Before(deadline); {
		s.mu.Unlock()
		time.Sleep(time.Millisecond)
		s.mu.Lock()
	}
	if s.reported == nil {
		return nil
	}
	return s.reported.Decode()
}

func (s *Server) attend(conn *wire.Conn, h hello) {
	defer conn.Close()
	c := &claim{hello: h, conn: conn, closed: make(chan struct{})}
	if h.World != s.world || h.Rank < 0 || h.Rank >= s.world {
		refusal := fault.New(h.Rank, fault.ErrRefused,
			"rank %d has WORLD_SIZE %d, but the job at its MASTER_ADDR and MASTER_PORT has %d ranks; is it another job?", h.Rank, h.World, s.world)
		s.logger.Warn().Msg("refused a process: " + refusal.Error())
		c.tell(answer{Failure: fault.Encode(refusal)})
		return
	}
	s.mu.Lock()
	if rival := s.rival(c); rival != nil {
		s.mu.Unlock()
		select {
		case <-rival.closed:
		case <-time.After(handover):
		}
		s.mu.Lock()
	}
	admitted := s.admit(c)
	s.mu.Unlock()
	if !admitted {
		return
	}
	defer s.leave(c)
	for {
		q, err := wire.Read[query](conn, wire.SmallMessage)
		if err != nil {
			return
		}
		s.reply(c, q)
	}
}

// rival returns another process's claim to c's rank.
func (s *Server) rival(c *claim) *claim {
	for _, other := range s.byRank[c.Rank] {
		if other.Process != c.Process {
			return other
		}
	}
	return nil
}

func (s *Server) admit(c *claim) bool {
	if s.closed {
		return false
	}
	if rival := s.rival(c); rival != nil {
		if c.Unique || rival.Attempt < c.Attempt {
			return false // it asks again until the job that it replaces has ended
		}
		duplicate := fault.New(c.Rank, fault.ErrDuplicateRank, "two processes claim rank %d; give each process its own RANK", c.Rank)
		c.tell(answer{Failure: fault.Encode(duplicate)})
		if rival.group == nil { // a running job is not disturbed
			s.fail(duplicate)
		}
		return false
	}
	if s.exited != nil {
		c.tell(answer{Failure: fault.Encode(s.exited)})
		return false
	}
	if s.failure != nil && time.Since(s.failedAt) < lateNotice {
		c.tell(answer{Failure: s.failure})
		return false
	}
	s.claims[c], s.waiting[c.Rank] = true, c
	s.byRank[c.Rank] = append(s.byRank[c.Rank], c)
	s.logger.Debug().Msgf("rank %d has arrived", c.Rank)
	if len(s.waiting) == s.world {
		s.complete()
	}
	return true
}

func (s *Server) complete() {
	roster := answer{Group: rand.Text(), Members: make([]Member, s.world)}
	group := make([]*claim, s.world)
	for rank, c := range s.waiting {
		roster.Members[rank], group[rank], c.group = c.Member, c, group
	}
	s.reported = nil
	s.tellWaiting(roster)
}

func (s *Server) fail(failure *fault.Error) {
	s.failure, s.failedAt = fault.Encode(failure), time.Now()
	s.tellWaiting(answer{Failure: s.failure})
}

// tellWaiting ends the round.
func (s *Server) tellWaiting(a answer) {
	tellAll(a, slices.Collect(maps.Values(s.waiting))...)
	clear(s.waiting)
}

func (s *Server) reply(c *claim, q query) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reported = cmp.Or(s.reported, q.Failure)
	if s.waiting[c.Rank] != c {
		return
	}
	var missing []int
	for rank := range s.world {
		if s.waiting[rank] == nil {
			missing = append(missing, rank)
		}
	}
	if q.GiveUp == 0 {
		c.tell(answer{Missing: fault.ListRanks(missing)})
		return
	}
	s.fail(fault.New(missing[0], fault.ErrJoinTimeout,
		"%s of %d did not join within %v; check that every rank was started, with the same MASTER_ADDR, MASTER_PORT and secret (DDP_TOKEN), or raise DDP_JOIN_TIMEOUT",
		fault.ListRanks(missing), s.world, q.GiveUp))
}

func (s *Server) leave(c *claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.claims, c)
	s.byRank[c.Rank] = slices.DeleteFunc(s.byRank[c.Rank], func(other *claim) bool { return other == c })
	close(c.closed)
	if s.closed {
		return
	}
	lost := fault.New(c.Rank, fault.ErrPeerLost, "rank %d exited or gave up while the ranks were joining", c.Rank)
	if s.waiting[c.Rank] == c {
		s.fail(lost)
	}
	// Only members that are still connecting to each other heed this, and one notice is enough.
	for _, other := range c.group {
		if other != nil && s.claims[other] {
			other.tell(answer{Failure: cmp.Or(s.reported, fault.Encode(lost))})
		}
	}
	clear(c.group)
}
