package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// Config says how to reach the rendezvous, and what to tell it.
type Config struct {
	environ.Job
	// TokenFile is where Token came from, unless from DDP_TOKEN.
	TokenFile string
	Timeout   time.Duration
	Interface string
	Logger    zerolog.Logger
	// Introduce starts listening on the given address, or on all if it is empty,
	// and describes this rank. It is called once.
	Introduce func(listenOn string) (Member, error)

	key wire.Key
}

// Membership is a rank's place in a group.
type Membership struct {
	// Group is a random name that only the members know.
	Group   string
	Members []Member

	conn        net.Conn
	participant *participant
}

const (
	reminderInterval = 10 * time.Second
	longestRetry     = 50 * time.Millisecond
	// verdictTimeout is how long a rank that gives up waits to be told who is missing.
	verdictTimeout = 500 * time.Millisecond
	rosterPerRank  = 4 << 10
	// staleTimeout is how long a refusal may come from a server whose address is left over in torchrun's store.
	staleTimeout = 5 * time.Second
)

// joiner is one call of Join.
type joiner struct {
	Config
	participant *participant
	deadline    time.Time
	reminder    time.Time
	self        *Member
}

// Join blocks until all ranks have called it. A process's calls take turns.
func Join(ctx context.Context, config Config) (*Membership, error) {
	key, err := wire.NewKey(config.Token, config.ID)
	if err != nil {
		return nil, err
	}
	config.key = key
	now := time.Now()
	j := &joiner{Config: config, participant: participantOf(config.Job), deadline: now.Add(config.Timeout), reminder: now.Add(reminderInterval)}
	select {
	case j.participant.turn <- struct{}{}:
		defer func() { <-j.participant.turn }()
	case <-ctx.Done():
		return nil, j.cancelled(ctx)
	}
	if err := j.participant.enter(ctx, &j.Config); err != nil {
		return nil, err
	}
	membership, err := j.persist(ctx)
	if err != nil {
		if j.hosts() && errors.Is(err, fault.ErrDuplicateRank) {
			time.Sleep(lateNotice) // ranks that are about to arrive hear of it too
		}
		j.participant.leave()
	}
	return membership, err
}

func (c *Config) hosts() bool { return c.Rank == 0 && c.Meeting != environ.AtLauncher }

func (j *joiner) cancelled(ctx context.Context) error {
	return fault.New(j.Rank, fault.ErrAborted, "rank %d stopped joining: %w", j.Rank, ctx.Err())
}

// persist tries until it gets a membership or a verdict: the server may not be up yet.
func (j *joiner) persist(ctx context.Context) (*Membership, error) {
	var reason error
	var firstRefusal time.Time
	for pause := time.Millisecond; ; pause = min(2*pause, longestRetry) {
		membership, err := j.try(ctx)
		if errors.Is(err, wire.ErrWrongKey) {
			err = j.refused(err)
		}
		mayBeStale := j.Meeting == environ.ByTorchStore && errors.Is(err, fault.ErrRefused)
		if mayBeStale && firstRefusal.IsZero() {
			firstRefusal = time.Now()
		}
		var verdict *fault.Error
		switch {
		case err == nil:
			return membership, nil
		case ctx.Err() != nil:
			return nil, j.cancelled(ctx)
		case mayBeStale && time.Since(firstRefusal) < staleTimeout:
		case errors.As(err, &verdict):
			return nil, err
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

// refused explains a wrong secret, with the command that mends it.
func (j *joiner) refused(err error) error {
	cure := "give all ranks the same DDP_TOKEN"
	switch {
	case j.TokenFile == "":
	case j.OneHost():
		cure = "run all ranks as one user with one home, or " + cure
	default:
		cure = fmt.Sprintf("on this host run `scp -p %s %s`, or %s", shellWord(net.JoinHostPort(j.Addr, j.TokenFile)), shellWord(j.TokenFile), cure)
	}
	return fault.New(j.Rank, fault.ErrRefused, "rank %d was refused at %s: %w; give each job its own MASTER_PORT, and %s", j.Rank, master(j.Job), err, cure)
}

var plainWord = regexp.MustCompile(`^[\w./:-]+$`)

// shellWord quotes text for a command that the user may paste.
func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}

func (j *joiner) reminderIsDue() bool {
	due := !time.Now().Before(j.reminder)
	if due {
		j.reminder = time.Now().Add(reminderInterval)
	}
	return due
}

func (j *joiner) try(ctx context.Context) (*Membership, error) {
	dialing, cancel := context.WithDeadline(ctx, j.deadline)
	defer cancel()
	address, err := j.participant.locate(dialing, &j.Config)
	if err != nil {
		return nil, err
	}
	conn, err := wire.Dial(dialing, "tcp", address, j.key, j.introduce)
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
	return &Membership{Group: roster.Group, Members: roster.Members, conn: conn, participant: j.participant}, nil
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
	return hello{Rank: j.Rank, World: j.World, Process: j.participant.process, Attempt: j.Attempt, Unique: j.Meeting == environ.ByTorchStore, Member: *j.self}, nil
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

// AwaitFailure blocks until a member has left or failed, and returns an error that names it.
// It returns nil once ctx has ended. It is for the moments before members watch each other.
func (m *Membership) AwaitFailure(ctx context.Context) *fault.Error {
	defer context.AfterFunc(ctx, func() { _ = m.conn.SetReadDeadline(time.Now()) })()
	a, err := wire.Read[answer](m.conn, wire.SmallMessage)
	switch {
	case ctx.Err() != nil:
		return nil
	case err == nil && a.Failure != nil:
		return a.Failure.Decode()
	}
	return fault.New(0, fault.ErrPeerLost, "rank 0 or its launcher exited while the ranks were joining")
}

// Report tells the server why the group has failed, so that a launcher can blame the right rank.
func (m *Membership) Report(failure *fault.Error) {
	_ = m.conn.SetWriteDeadline(time.Now().Add(verdictTimeout))
	_ = wire.Write(m.conn, query{Failure: fault.Encode(failure)})
}

// Close gives up the rank.
func (m *Membership) Close() {
	_ = m.conn.Close()
	m.participant.leave()
}
