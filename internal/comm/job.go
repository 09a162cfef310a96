package comm

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/mesh"
	"github.com/lockstep/lockstep/internal/comm/mpi"
	"github.com/lockstep/lockstep/internal/comm/rendezvous"
	"github.com/lockstep/lockstep/internal/kernels/cores"
)

// Backend chooses what carries the data.
type Backend string

// The backends. Package allreduce documents them.
const (
	Auto         Backend = "auto"
	SharedMemory Backend = "shm"
	TCP          Backend = "tcp"
	MPI          Backend = "mpi"
	NCCL         Backend = "nccl"
)

// Validate reports whether this build has the backend.
func (b Backend) Validate() error {
	if !slices.Contains([]Backend{Auto, SharedMemory, TCP, MPI, NCCL}, b) {
		return fmt.Errorf("there is no backend %q; use auto, shm, tcp, mpi or nccl", b)
	}
	if b == MPI && !mpi.Built {
		return mpi.ErrNotBuilt
	}
	return nil
}

// Config says how to join a job.
type Config struct {
	environ.Job
	Backend                                     Backend
	JoinTimeout, PeerTimeout, CollectiveTimeout time.Duration
	// StallWarning, if set, replaces DefaultStallWarning, so that tests need not wait.
	StallWarning time.Duration
	// Plain turns encryption between hosts off.
	Plain bool
	// Interface is the network interface or address that peers are told to use, if not the default.
	Interface string
	Logger    zerolog.Logger
	// NewCarrier is needed by the NCCL backend, whose package imports this one.
	NewCarrier func(context.Context, *Comm) (Carrier, error)
	// Host, if set, replaces the identity of this host, so that tests can spread ranks over several.
	Host string
	// Via, if set, gives the address to dial in place of a rank's, so that tests can put a relay between them.
	Via func(address string) string
}

// job is what a group shares with its subgroups: who the ranks are, and whether they have failed.
type job struct {
	rank, localRank, localWorld     int
	backend                         Backend
	crowded, spareCore              bool // ranks outnumber the cores that this one may use, or the reverse
	sharers                         cores.Sharers
	collectiveTimeout, stallWarning time.Duration
	logger                          zerolog.Logger
	roster                          []rendezvous.Member
	membership                      *rendezvous.Membership
	mesh                            *mesh.Mesh // nil in a job of one
	mpi                             *mpi.World
	newCarrier                      func(context.Context, *Comm) (Carrier, error)

	life   context.Context
	end    context.CancelCauseFunc
	closed atomic.Bool

	mu     sync.Mutex
	groups map[string]*group // those of several ranks, by id
}

// Join meets the job's other ranks and returns the group of them all.
func Join(ctx context.Context, config Config) (*Comm, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	j := &job{
		rank: config.Rank, localWorld: 1, backend: config.Backend, newCarrier: config.NewCarrier, logger: config.Logger, groups: map[string]*group{},
		collectiveTimeout: config.CollectiveTimeout, stallWarning: cmp.Or(config.StallWarning, DefaultStallWarning),
	}
	j.life, j.end = context.WithCancelCause(context.Background())
	if config.World > 1 {
		if err := j.meet(ctx, config); err != nil {
			j.end(err)
			j.close()
			return nil, err
		}
	}
	c, err := j.newComm(ctx, nil, "world", allRanks(config.World))
	if err == nil {
		err = c.endSetup(ctx, "Join", nil)
	} else {
		c.Abort(err)
		err = c.Err()
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	if j.mesh != nil {
		j.mesh.Formed()
	}
	config.Logger.Debug().Int("rank", c.rank).Int("world", config.World).Str("transport", c.transport).Msg("joined the group")
	return c, nil
}

func allRanks(world int) []int {
	ranks := make([]int, world)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

func (c *Config) validate() error {
	switch {
	case c.JoinTimeout <= 0:
		return fmt.Errorf("the join timeout is %v; it must be positive", c.JoinTimeout)
	case c.PeerTimeout <= 0:
		return fmt.Errorf("the peer timeout is %v; it must be positive", c.PeerTimeout)
	case c.CollectiveTimeout <= 0:
		return fmt.Errorf("the collective timeout is %v; it must be positive", c.CollectiveTimeout)
	}
	return c.Backend.Validate()
}

func (j *job) wakeEngines() {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, g := range j.groups {
		g.engine.kick()
	}
}

func (j *job) fail(failure *fault.Error) {
	if j.mesh == nil {
		j.end(failure)
		return
	}
	j.mesh.Fail(failure)
}

func (j *job) close() {
	j.closed.Store(true)
	healthy := j.life.Err() == nil
	if j.mesh != nil {
		j.mesh.Close()
	}
	j.end(fault.ErrClosed)
	if j.membership != nil {
		j.membership.Close()
	}
	if j.mpi != nil {
		j.mpi.Close(healthy)
	}
}
