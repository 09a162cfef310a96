//go:build gpu && linux && cgo

package nccl

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"gorgonia.org/cu"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/run/device/cuda/native"
)

// Communicator is NCCL for one group. One goroutine at a time uses it, with
// the GPU entered, and always with the same stream. Any failure fails the
// group too, and the other way round.
type Communicator struct {
	group  *comm.Comm
	gpu    *native.GPU
	ledger ledger
	// progress tells the other ranks how many calls this one has begun.
	progress *comm.Progress
	// timeout is DDP_NCCL_TIMEOUT, or 0 if only the group's own limit applies.
	timeout time.Duration
	failure atomic.Pointer[error]
	closing chan struct{}
	closed  chan struct{}

	inside sync.Mutex // held for every call into NCCL, and for nothing else
	handle native.Communicator
}

// Join is a collective of the group that connects its ranks' GPUs.
func Join(ctx context.Context, gpu *native.GPU, group *comm.Comm) (*Communicator, error) {
	c := &Communicator{group: group, progress: group.NewProgress(), closing: make(chan struct{}), closed: make(chan struct{})}
	if err := c.open(ctx, gpu); err != nil {
		return nil, c.fail(err)
	}
	c.progress.Set(c.ledger.begin("start-up", "communicator"))
	go c.watch()
	if err := c.settle(native.ErrInProgress); err != nil {
		c.Close()
		return nil, err
	}
	c.ledger.finishOldest()
	return c, nil
}

func (c *Communicator) open(ctx context.Context, gpu *native.GPU) (err error) {
	c.timeout, err = environ.Duration(os.Getenv, "DDP_NCCL_TIMEOUT", 0)
	if err != nil {
		return err
	}
	id, err := c.shareID(ctx)
	if err != nil {
		return err
	}
	c.gpu, err = gpu.Retain()
	if err != nil {
		return err
	}
	c.handle, err = native.Join(id, c.group.Rank(), c.group.WorldSize())
	if err != nil {
		return errors.Join(err, c.gpu.Close())
	}
	return nil
}

func (c *Communicator) shareID(ctx context.Context) (id native.UniqueID, err error) {
	_, err = native.NCCL()
	if err == nil && c.group.Rank() == 0 {
		id, err = native.NewUniqueID()
	}
	if err != nil {
		return id, err
	}
	err = c.group.Do(ctx, &comm.Request{Kind: comm.Broadcast, Elem: comm.Uint8, Data: id[:], Label: "NCCL id"})
	return id, err
}

// Collective works in place on device memory. For AllGather and ReduceScatter
// the ranks' parts are equal.
type Collective struct {
	Kind  comm.Kind
	Op    comm.Op
	Root  int
	Data  native.Vector
	Label string
}

// MeanIsBiased reports whether NCCL's mean would be off in one direction. It
// rounds 1/n to the elements' type: a third in bfloat16 is 0.2% too large.
func MeanIsBiased(dtype prim.DType, ranks int) bool {
	return (dtype == prim.Float16 || dtype == prim.BFloat16) && ranks&(ranks-1) != 0
}

var reductions = [...]native.Reduction{comm.Sum: native.Sum, comm.Mean: native.Mean, comm.Max: native.Max, comm.Min: native.Min}

// Start queues a collective. When it returns, the collective is in the
// stream, so that an event recorded next follows it.
func (c *Communicator) Start(collective *Collective, stream cu.Stream) error {
	if err := c.group.Err(); err != nil {
		return c.fail(err)
	}
	if err := c.awaitRoom(stream); err != nil {
		return c.fail(err)
	}
	defer releaseTurn()
	c.progress.Set(c.ledger.begin(collective.Kind.String(), collective.Label))
	if err := c.settle(c.locked(func() error { return c.submit(collective, stream) })); err != nil {
		return err
	}
	return c.fail(c.ledger.markEnd(stream))
}

// awaitRoom waits for room in the window, and takes the turn. What it waits for
// is unfinished in some ledger, so a watchdog bounds the wait.
func (c *Communicator) awaitRoom(stream cu.Stream) error {
	for start := time.Now(); c.ledger.unfinished() == window || !c.takeTurn(stream); native.Pause(start) {
		if err := cmp.Or(c.Err(), c.ledger.retire()); err != nil {
			return err
		}
	}
	return nil
}

func (c *Communicator) submit(collective *Collective, stream cu.Stream) error {
	whole, op := collective.Data, reductions[collective.Op]
	part := whole
	part.Len /= c.group.WorldSize()
	part.Addr += uintptr(c.group.Rank() * part.Len * part.DType.Size())
	switch collective.Kind {
	case comm.AllReduce:
		return c.handle.AllReduce(whole, op, stream)
	case comm.AllGather:
		return c.handle.AllGather(whole.Addr, part, stream)
	case comm.ReduceScatter:
		return c.handle.ReduceScatter(whole.Addr, part, op, stream)
	}
	return c.handle.Broadcast(whole, collective.Root, stream)
}

// settle waits until NCCL has dealt with a call that returned err.
func (c *Communicator) settle(err error) error {
	for start := time.Now(); errors.Is(err, native.ErrInProgress); err = c.locked(c.handle.State) {
		native.Pause(start)
	}
	return c.fail(err)
}

// locked makes calls into NCCL, unless the watchdog may have ended the communicator.
func (c *Communicator) locked(calls func() error) error {
	c.inside.Lock()
	defer c.inside.Unlock()
	if err := c.Err(); err != nil {
		return err
	}
	select {
	case <-c.closing:
		return nil
	default:
		return calls()
	}
}

// fail turns an error, if there is one, into the failure of the whole group,
// and returns the first failure.
func (c *Communicator) fail(err error) error {
	if err == nil {
		return nil
	}
	c.group.Abort(c.blame(err))
	failure := cmp.Or(c.group.Err(), err)
	c.failure.CompareAndSwap(nil, &failure)
	return c.Err()
}

// Err returns the failure so far. An aborted collective lets its stream go on
// with wrong numbers, so ask after waiting for the stream.
func (c *Communicator) Err() error {
	if failure := c.failure.Load(); failure != nil {
		return *failure
	}
	if err := c.group.Err(); !errors.Is(err, fault.ErrClosed) {
		return err
	}
	return nil
}

// Close frees the communicator, aborting any collective that is unfinished.
// NCCL may wait for the host's other ranks to do the same; after closeLimit it
// is left to do so in the background.
func (c *Communicator) Close() {
	_ = c.fail(c.ledger.retire())
	close(c.closing)
	select {
	case <-c.closed:
	case <-time.After(closeLimit):
	}
}
