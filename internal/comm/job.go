package comm

import (
	"cmp"
	"context"
	"fmt"
	"math/big"
	"math/bits"
	"os"
	"runtime"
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
	"github.com/lockstep/lockstep/internal/comm/shm"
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
	Backend                  Backend
	JoinTimeout, PeerTimeout time.Duration
	// Interface is the network interface or address that peers are told to use, if not the default.
	Interface string
	Logger    zerolog.Logger
	// NewCarrier is needed by the NCCL backend, whose package imports this one.
	NewCarrier func(context.Context, *Comm) (Carrier, error)
	// Host, if set, replaces the identity of this host, so that tests can spread ranks over several.
	Host string
}

// job is what a group shares with its subgroups: who the ranks are, and whether they have failed.
type job struct {
	rank, localRank, localWorld int
	backend                     Backend
	crowded, spareCore          bool // ranks outnumber the cores that this one may use, or the reverse
	roster                      []rendezvous.Member
	seat                        *rendezvous.Seat
	mesh                        *mesh.Mesh // nil in a job of one
	mpi                         *mpi.World
	newCarrier                  func(context.Context, *Comm) (Carrier, error)

	life   context.Context
	end    context.CancelCauseFunc
	closed atomic.Bool
}

var warnOfNoToken sync.Once

// Join meets the job's other ranks and returns the group of them all.
func Join(ctx context.Context, config Config) (*Comm, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	j := &job{rank: config.Rank, localWorld: 1, backend: config.Backend, newCarrier: config.NewCarrier}
	j.life, j.end = context.WithCancelCause(context.Background())
	if config.World > 1 {
		if err := j.meet(ctx, config); err != nil {
			j.end(err)
			j.close()
			return nil, err
		}
	}
	members := make([]int, config.World)
	for rank := range members {
		members[rank] = rank
	}
	c, err := j.newComm(ctx, nil, "world", members)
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
	config.Logger.Debug().Int("rank", c.rank).Int("world", config.World).Str("transport", c.transport).Msg("joined the group")
	return c, nil
}

func (c *Config) validate() error {
	switch {
	case c.JoinTimeout <= 0:
		return fmt.Errorf("the join timeout is %v; it must be positive", c.JoinTimeout)
	case c.PeerTimeout <= 0:
		return fmt.Errorf("the peer timeout is %v; it must be positive", c.PeerTimeout)
	}
	return c.Backend.Validate()
}

// meet finds the other ranks and starts watching them.
func (j *job) meet(ctx context.Context, config Config) error {
	machine, host := identifyHost()
	self := rendezvous.Member{
		Machine: machine, Host: cmp.Or(config.Host, host), User: os.Getuid(), Cores: allowedCores().Bytes(),
		Backend: string(config.Backend), PeerTimeout: config.PeerTimeout,
	}
	sharesMemory := (config.Backend == Auto || config.Backend == SharedMemory) && shm.Supported()
	j.mesh = mesh.New(j.life, j.end, config.Rank, config.PeerTimeout)
	seat, err := rendezvous.Join(ctx, rendezvous.Config{
		Job: config.Job, Timeout: config.JoinTimeout, Interface: config.Interface, Logger: config.Logger,
		Introduce: func(listenOn string) (_ rendezvous.Member, err error) {
			self.Port, self.Socket, err = j.mesh.Listen(listenOn, sharesMemory)
			return self, err
		},
	})
	if err != nil {
		return err
	}
	j.seat, j.roster = seat, seat.Members
	if err := j.checkBackends(); err != nil {
		return err
	}
	j.survey(config)
	if err := j.mesh.Start(ctx, seat, config.Token, config.Logger); err != nil {
		return err
	}
	if config.Backend == MPI {
		if j.mpi, err = mpi.Open(config.Rank, config.World); err != nil {
			j.fail(fault.New(j.rank, fault.ErrAborted, "rank %d cannot use MPI: %w", j.rank, err))
			return context.Cause(j.life)
		}
	}
	return nil
}

// checkBackends gives the same verdict on every rank.
func (j *job) checkBackends() error {
	for rank, member := range j.roster {
		if member.Backend != j.roster[0].Backend {
			return fault.New(rank, fault.ErrMismatch, "rank %d asked for the backend %q, but rank 0 for %q; give all ranks the same",
				rank, member.Backend, j.roster[0].Backend)
		}
	}
	for rank := 1; j.backend == SharedMemory && rank < len(j.roster); rank++ {
		if !j.shareMemory(0, rank) {
			return fault.New(rank, fault.ErrMismatch,
				"rank %d cannot share memory with rank 0, which takes one Linux host, network namespace and user; use the backend auto or tcp", rank)
		}
	}
	return nil
}

func (j *job) shareMemory(a, b int) bool {
	first, second := &j.roster[a], &j.roster[b]
	return first.Socket != "" && second.Socket != "" && first.Host == second.Host && first.User == second.User
}

// hostsOf numbers the hosts of the given job ranks.
func (j *job) hostsOf(members []int) []int {
	hosts := make([]int, len(members))
	if len(members) == 1 {
		return hosts
	}
	numbers := map[string]int{}
	for i, rank := range members {
		name := j.roster[rank].Host
		if _, known := numbers[name]; !known {
			numbers[name] = len(numbers)
		}
		hosts[i] = numbers[name]
	}
	return hosts
}

// survey works out how the ranks are spread over hosts and cores.
func (j *job) survey(config Config) {
	self := j.roster[j.rank]
	cores, neighbours, onHost := new(big.Int).SetBytes(self.Cores), 0, 0
	for rank, member := range j.roster {
		theirs := new(big.Int).SetBytes(member.Cores)
		if member.Machine == self.Machine && new(big.Int).And(cores, theirs).Sign() != 0 {
			neighbours++
		}
		if member.Host == self.Host {
			onHost++
			if rank < j.rank {
				j.localRank++
			}
		}
	}
	count := 0
	for _, word := range cores.Bits() {
		count += bits.OnesCount(uint(word))
	}
	j.crowded, j.spareCore = neighbours > count, neighbours < count
	j.localWorld = cmp.Or(config.LocalWorld, max(onHost, config.LocalRank+1))
	if config.LocalRank >= 0 {
		j.localRank = config.LocalRank
	}
	if onHost < len(j.roster) && config.Token == "" && j.rank == 0 {
		warnOfNoToken.Do(func() {
			config.Logger.Warn().Msg("this job spans several hosts and has no token, so anyone who can reach its ports may join; set DDP_TOKEN to one secret on all hosts")
		})
	}
}

func everyCore() *big.Int {
	one := big.NewInt(1)
	return new(big.Int).Sub(new(big.Int).Lsh(one, uint(runtime.NumCPU())), one)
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
	if j.seat != nil {
		j.seat.Close()
	}
	if j.mpi != nil {
		j.mpi.Close(healthy)
	}
}
