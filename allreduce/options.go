package allreduce

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/run/device/cuda/nccl"
)

// Backend chooses what carries a group's data.
type Backend string

const (
	// Auto ("auto") uses shared memory between the ranks of a Linux host, and TCP otherwise.
	Auto = Backend(comm.Auto)
	// SharedMemory ("shm") uses shared memory, and refuses a job whose ranks cannot all share it.
	SharedMemory = Backend(comm.SharedMemory)
	// TCP ("tcp") uses TCP, even within a host.
	TCP = Backend(comm.TCP)
	// MPI ("mpi") uses the system's MPI library; in a job of several hosts, only between them.
	// It needs a build with -tags mpi, started by mpirun.
	MPI = Backend(comm.MPI)
	// NCCL ("nccl") copies slices to the rank's GPU and back, and has NCCL combine them,
	// in an order of its own. It needs a build with -tags gpu, and a GPU for each
	// rank. A machine on a GPU uses NCCL for its gradients whatever the backend.
	NCCL = Backend(comm.NCCL)
)

// Option is a setting of [Join]. Each overrides the environment variable that it names.
type Option struct{ apply func(*comm.Config) }

// WithBackend chooses the backend (DDP_BACKEND), the same on all ranks. The default is [Auto].
func WithBackend(backend Backend) Option {
	return Option{func(c *comm.Config) { c.Backend = comm.Backend(backend) }}
}

// WithLogger sets the logger. The default writes to standard error, from the
// level in DDP_LOG_LEVEL, or warnings only.
func WithLogger(logger zerolog.Logger) Option {
	return Option{func(c *comm.Config) { c.Logger = logger }}
}

// WithJoinTimeout sets how long to wait for the other ranks to arrive
// (DDP_JOIN_TIMEOUT). The default is five minutes.
func WithJoinTimeout(timeout time.Duration) Option {
	return Option{func(c *comm.Config) { c.JoinTimeout = timeout }}
}

// WithPeerTimeout sets how long a rank may send no heartbeat before the group
// fails (DDP_PEER_TIMEOUT). A rank that is merely busy keeps sending them. The
// default is ten seconds.
func WithPeerTimeout(timeout time.Duration) Option {
	return Option{func(c *comm.Config) { c.PeerTimeout = timeout }}
}

// WithCollectiveTimeout sets how long to wait in a collective for a rank that is
// alive, before the group fails (DDP_COLLECTIVE_TIMEOUT). The default is 30
// minutes. A rank that waits logs for whom after 30 seconds, and then every minute.
func WithCollectiveTimeout(timeout time.Duration) Option {
	return Option{func(c *comm.Config) { c.CollectiveTimeout = timeout }}
}

// WithEncryption says whether traffic between hosts is encrypted (DDP_ENCRYPT),
// the same on all ranks. It is by default; turn it off only on a network that you trust.
func WithEncryption(encrypt bool) Option {
	return Option{func(c *comm.Config) { c.Plain = !encrypt }}
}

// WithInterface names the network interface, or the address, at which other
// ranks reach this one (DDP_INTERFACE). The default is the address from which
// this rank reached MASTER_ADDR.
func WithInterface(name string) Option {
	return Option{func(c *comm.Config) { c.Interface = name }}
}

// fromEnvironment returns the settings that apply where no option does.
func fromEnvironment() (config comm.Config, err error) {
	var errs [7]error
	var encrypt bool
	config.Job, errs[0] = environ.Read(os.Getenv)
	config.JoinTimeout, errs[1] = environ.Duration(os.Getenv, "DDP_JOIN_TIMEOUT", 5*time.Minute)
	config.PeerTimeout, errs[2] = environ.Duration(os.Getenv, "DDP_PEER_TIMEOUT", 10*time.Second)
	config.CollectiveTimeout, errs[3] = environ.Duration(os.Getenv, "DDP_COLLECTIVE_TIMEOUT", 30*time.Minute)
	config.Logger, errs[4] = environ.Logger(os.Getenv)
	encrypt, errs[5] = environ.Switch(os.Getenv, "DDP_ENCRYPT", true)
	config.Plain, config.Interface, config.Host = !encrypt, os.Getenv("DDP_INTERFACE"), environ.PretendedHost(os.Getenv, config.Rank)
	config.Backend = cmp.Or(comm.Backend(os.Getenv("DDP_BACKEND")), comm.Auto)
	if err := config.Backend.Validate(); err != nil {
		errs[6] = fmt.Errorf("DDP_BACKEND: %w", err)
	}
	return config, cmp.Or(errs[:]...)
}

func configure(opts []Option) (comm.Config, error) {
	config, err := fromEnvironment()
	if err != nil {
		return config, err
	}
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(&config)
		}
	}
	if config.Backend == comm.NCCL && !nccl.Built {
		return config, nccl.ErrNotBuilt
	}
	config.NewCarrier = nccl.NewCarrier
	return config, nil
}
