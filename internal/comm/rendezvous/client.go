package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// Config says how to reach the rendezvous, and what to tell it.
type Config struct {
	environ.Job
	Timeout   time.Duration
	Interface string
	Logger    zerolog.Logger
	// Introduce starts listening on the given address, or on all if it is empty,
	// and describes this rank. It is called once.
	Introduce func(listenOn string) (Member, error)
}

// Seat is a rank's membership of a group.
type Seat struct {
	// Group is a random name that only the members know.
	Group   string
	Members []Member

	conn  net.Conn
	venue *venue
}

const (
	reminderInterval = 10 * time.Second
	longestRetry     = 50 * time.Millisecond
	// verdictTimeout is how long a rank that gives up waits to be told who is missing.
	verdictTimeout = 500 * time.Millisecond
	rosterPerRank  = 4 << 10
)

// joiner is one call of Join.
type joiner struct {
	Config
	venue    *venue
	deadline time.Time
	reminder time.Time
	self     *Member
}

// Join blocks until all ranks have called it. A process's calls take turns.
func Join(ctx context.Context, config Config) (*Seat, error) {
	now := time.Now()
	j := &joiner{Config: config, venue: venueOf(config.Job), deadline: now.Add(config.Timeout), reminder: now.Add(reminderInterval)}
	select {
	case j.venue.turn <- struct{}{}:
		defer func() { <-j.venue.turn }()
	case <-ctx.Done():
		return nil, j.cancelled(ctx)
	}
	if err := j.venue.enter(ctx, &j.Config); err != nil {
		return nil, err
	}
	seat, err := j.persist(ctx)
	if err != nil {
		if j.hosts() && errors.Is(err, fault.ErrDuplicateRank) {
			time.Sleep(mourning) // ranks that are about to arrive hear of it too
		}
		j.venue.leave()
	}
	return seat, err
}

func (c *Config) hosts() bool { return c.Rank == 0 && c.Meeting != environ.AtLauncher }

func (j *joiner) cancelled(ctx context.Context) error {
	return fault.New(j.Rank, fault.ErrAborted, "rank %d stopped joining: %w", j.Rank, ctx.Err())
}

// persist tries until it gets a seat or a verdict: the server may not be up yet.
func (j *joiner) persist(ctx context.Context) (*Seat, error) {
	var reason error
	for pause := time.Millisecond; ; pause = min(2*pause, longestRetry) {
		seat, err := j.try(ctx)
		var verdict *fault.Error
		switch {
		case err == nil:
			return seat, nil
		case ctx.Err() != nil:
			return nil, j.cancelled(ctx)
		case errors.As(err, &verdict):
			return nil, err
		case errors.Is(err, wire.ErrWrongKey) && j.Meeting != environ.ByTorchStore:
			return nil, fault.New(j.Rank, fault.ErrRefused,
				"rank %d was refused at %s: %w; give all ranks the same DDP_TOKEN, and each job its own MASTER_PORT", j.Rank, master(j.Job), err)
		}
		expired := time.Now().After(j.deadline)
		if reason == nil || !expired {
			reason = err
		}
		if expired {
			return nil, fault.New(0, fault.ErrJoinTimeout,
				"rank 0 did not answer at %s within %v (%w); check that it was started and could listen there, or raise DDP_JOIN_TIMEOUT",
				master(j.Job), j.Timeout, reason)
		}
		if j.reminderIsDue() {
			j.Logger.Warn().Err(err).Msgf("rank %d is waiting for rank 0 at %s", j.Rank, master(j.Job))
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

func (j *joiner) reminderIsDue() bool {
	due := !time.Now().Before(j.reminder)
	if due {
		j.reminder = time.Now().Add(reminderInterval)
	}
	return due
}

func (j *joiner) try(ctx context.Context) (*Seat, error) {
	dialing, cancel := context.WithDeadline(ctx, j.deadline)
	defer cancel()
	address, err := j.venue.locate(dialing, &j.Config)
	if err != nil {
		return nil, err
	}
	conn, err := wire.Dial(dialing, "tcp", address, wire.NewKey(j.Token, j.ID), j.introduce)
	if err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	roster, err := j.await(conn)
	if !keep() || err != nil {
		_ = conn.Close()
		return nil, errors.Join(err, ctx.Err())
	}
	for i := range roster.Members {
		if roster.Members[i].Addr == "" {
			roster.Members[i].Addr = hostOf(conn.RemoteAddr())
		}
	}
	return &Seat{Group: roster.Group, Members: roster.Members, conn: conn, venue: j.venue}, nil
}

// introduce makes the hello once the connection shows by which address this rank is reached.
func (j *joiner) introduce(conn net.Conn) (hello, error) {
	if j.self == nil {
		addr, err := j.ownAddress(conn)
		var self Member
		if err == nil {
			self, err = j.Introduce(addr)
		}
		if err != nil {
			return hello{}, fault.New(j.Rank, fault.ErrListen, "rank %d cannot listen for its peers: %w", j.Rank, err)
		}
		self.Addr = addr
		j.self = &self
	}
	return hello{Rank: j.Rank, World: j.World, Process: j.venue.process, Attempt: j.Attempt, Member: *j.self}, nil
}

func (j *joiner) ownAddress(conn net.Conn) (string, error) {
	if j.Interface != "" {
		return interfaceAddress(j.Interface)
	}
	if conn.LocalAddr().(*net.TCPAddr).IP.IsLoopback() && !j.OneHost() {
		return "", nil // this is the server's host, whose own name often resolves to loopback
	}
	return hostOf(conn.LocalAddr()), nil
}

// await waits for the roster, and says now and then who is missing.
func (j *joiner) await(conn net.Conn) (answer, error) {
	done := make(chan struct{})
	defer close(done)
	reminder := time.Until(j.reminder)
	go func() {
		remind, expiry := time.After(reminder), time.After(time.Until(j.deadline))
		for {
			select {
			case <-remind:
				_ = wire.Write(conn, query{})
				remind = time.After(reminderInterval)
			case <-expiry:
				_ = wire.Write(conn, query{GiveUp: j.Timeout})
			case <-done:
				return
			}
		}
	}()
	_ = conn.SetDeadline(j.deadline.Add(verdictTimeout))
	for {
		a, err := wire.Read[answer](conn, wire.SmallMessage+j.World*rosterPerRank)
		switch {
		case err != nil:
			return a, err
		case a.Failure != nil:
			return a, a.Failure.Decode()
		case a.Missing != "":
			j.Logger.Warn().Msgf("rank %d is waiting for %s of %d to join", j.Rank, a.Missing, j.World)
		case len(a.Members) != j.World:
			return a, fmt.Errorf("the server listed %d ranks, not %d", len(a.Members), j.World)
		default:
			return a, conn.SetDeadline(time.Time{})
		}
	}
}

// Desertion blocks until a member has left, and returns an error that names it.
// It returns nil once ctx has ended. It is for the moments before members watch each other.
func (s *Seat) Desertion(ctx context.Context) *fault.Error {
	defer context.AfterFunc(ctx, func() { _ = s.conn.SetReadDeadline(time.Now()) })()
	a, err := wire.Read[answer](s.conn, wire.SmallMessage)
	switch {
	case ctx.Err() != nil:
		return nil
	case err == nil && a.Failure != nil:
		return a.Failure.Decode()
	}
	return fault.New(0, fault.ErrPeerLost, "rank 0 or its launcher exited while the ranks were joining")
}

// Report tells the server why the group has failed, so that a launcher can blame the right rank.
func (s *Seat) Report(failure *fault.Error) {
	_ = s.conn.SetWriteDeadline(time.Now().Add(verdictTimeout))
	_ = wire.Write(s.conn, query{Failure: fault.Encode(failure)})
}

// Close gives up the rank.
func (s *Seat) Close() {
	_ = s.conn.Close()
	s.venue.leave()
}
