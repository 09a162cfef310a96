// Package allreduce runs collectives, such as all-reduce and broadcast, between
// the processes of a job.
//
// Each process is one rank. Ranks find each other through the environment that
// ddprun, torchrun, mpirun or srun sets, or through RANK, WORLD_SIZE,
// MASTER_ADDR and MASTER_PORT. With none of these, the group is this process alone.
//
// All ranks must call the same collectives in the same order. Elements are
// combined in rank order, so every rank and every backend but [NCCL] gets the same bits.
//
// A dead rank, a mismatched call or a context that ends during a collective
// fails the group on every rank, for good, with an [*Error].
package allreduce

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/internal/comm"
)

// Group is the ranks of a job. Get one from [Default] or [Join].
// Its methods are safe for concurrent use.
type Group comm.Handle

func (g *Group) inner() *comm.Comm { return (*comm.Handle)(g).Comm() }

var shared struct {
	sync.Mutex
	group *Group
}

// Default returns the process's own group. The first call joins it as [Join]
// does with no options, and so does the first call after it was closed. A group
// of one is also replaced once it has failed, since no other rank can mind.
func Default() (*Group, error) {
	shared.Lock()
	defer shared.Unlock()
	if g := shared.group; g == nil || g.inner().Closed() || g.WorldSize() == 1 && g.inner().Err() != nil {
		group, err := Join(context.Background())
		if err != nil {
			return nil, err
		}
		shared.group = group
	}
	return shared.group, nil
}

// Join waits for all the job's ranks to call it, and returns a new group of
// them. Groups are independent of each other; all ranks must join theirs in the
// same order. The context bounds the joining only.
func Join(ctx context.Context, opts ...Option) (*Group, error) {
	config, err := configure(opts)
	if err != nil {
		return nil, err
	}
	c, err := comm.Join(ctx, config)
	if err != nil {
		return nil, err
	}
	return (*Group)(comm.NewHandle(c)), nil
}

// Rank returns this process's number, from 0 to WorldSize-1.
func (g *Group) Rank() int { return g.inner().Rank() }

// WorldSize returns the number of ranks.
func (g *Group) WorldSize() int { return g.inner().WorldSize() }

// LocalRank returns this process's number among the ranks on its host.
func (g *Group) LocalRank() int { return g.inner().LocalRank() }

// LocalWorldSize returns the number of ranks on this host.
func (g *Group) LocalWorldSize() int { return g.inner().LocalWorldSize() }

// Transport says what carries the data: "none" in a group of one, or else "shm", "tcp", "shm+tcp", "mpi" or "nccl".
func (g *Group) Transport() string { return g.inner().Transport() }

// Barrier returns once every rank has called it.
func (g *Group) Barrier(ctx context.Context) error { return call{kind: comm.Barrier}.run(ctx, g) }

// StartBarrier starts a [Group.Barrier] and returns at once.
func (g *Group) StartBarrier(ctx context.Context) *Work {
	return call{kind: comm.Barrier}.start(ctx, g)
}

// Close leaves the group and frees what it holds. Unfinished collectives fail
// with [ErrClosed]; other ranks still complete those that this rank completed.
// A process may exit without calling Close, except with the [MPI] backend.
func (g *Group) Close() error {
	if g == nil || g.inner() == nil {
		return nil
	}
	return g.inner().Close()
}
