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

// window is how many collectives may be unfinished at once. Without a bound
// the driver's queue could fill behind a dead peer, and block a launch inside
// NCCL, where no abort is safe.
const window = 128

// Communicator is NCCL for one group. One goroutine at a time uses it, with
// the GPU entered, and always with the same stream. Any failure fails the
// group too, and the other way round.
type Communicator struct {
	group   *comm.Comm
	gpu     *native.GPU
	timeout time.Duration
	failure atomic.Pointer[error]
	closing chan struct{}
	closed  chan struct{}

	mu                sync.Mutex // held for every call into NCCL
	handle            native.Communicator
	flights           [window]flight
	started, finished int
	// oldestSince is when the oldest unfinished flight became the oldest.
	oldestSince time.Time
}

// flight is a call that involves the other ranks.
type flight struct {
	kind, label string
	// done follows it in the stream, once queued is set.
	done   cu.Event
	queued bool
}

// Join is a collective of the group that connects its ranks' GPUs.
func Join(ctx context.Context, gpu *native.GPU, group *comm.Comm) (*Communicator, error) {
	c := &Communicator{group: group, closing: make(chan struct{}), closed: make(chan struct{})}
	if err := c.open(ctx, gpu); err != nil {
		return nil, c.fail(err)
	}
	go c.watch()
	if err := c.settle(native.ErrInProgress); err != nil {
		c.Close()
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finished++
	return c, nil
}

func (c *Communicator) open(ctx context.Context, gpu *native.GPU) (err error) {
	if c.timeout, err = environ.Duration(os.Getenv, "DDP_NCCL_TIMEOUT", defaultTimeout); err != nil {
		return err
	}
	if _, err := native.NCCL(); err != nil {
		return err
	}
	var id native.UniqueID
	if c.group.Rank() == 0 {
		if id, err = native.NewUniqueID(); err != nil {
			return err
		}
	}
	if err := c.group.Do(ctx, &comm.Request{Kind: comm.Broadcast, Elem: comm.Uint8, Data: id[:], Label: "NCCL id"}); err != nil {
		return err
	}
	if c.gpu, err = gpu.Retain(); err != nil {
		return err
	}
	if c.handle, err = native.Join(id, c.group.Rank(), c.group.WorldSize()); err != nil {
		return errors.Join(err, c.gpu.Close())
	}
	c.begin("start-up", "communicator")
	return nil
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
	submit := func() error { return c.submit(collective, stream) }
	err := c.locked(submit)
	for start := time.Now(); errors.Is(err, errWindowFull); err = c.locked(submit) {
		native.Pause(start)
	}
	if err := c.settle(err); err != nil {
		return err
	}
	return c.fail(c.locked(func() (err error) {
		f := &c.flights[(c.started-1)%window]
		if f.done == (cu.Event{}) {
			if f.done, err = cu.MakeEvent(cu.DisableTiming); err != nil {
				return err
			}
		}
		f.queued = true
		return f.done.Record(stream)
	}))
}

var errWindowFull = errors.New("too many collectives are unfinished")

func (c *Communicator) submit(collective *Collective, stream cu.Stream) error {
	if err := c.retire(); err != nil {
		return err
	}
	if c.started-c.finished == window {
		return errWindowFull
	}
	c.begin(collective.Kind.String(), collective.Label)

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

func (c *Communicator) begin(kind, label string) {
	if c.started == c.finished {
		c.oldestSince = time.Now()
	}
	f := &c.flights[c.started%window]
	f.kind, f.label, f.queued = kind, label, false
	c.started++
}

// retire counts the flights that have landed. The caller holds mu.
func (c *Communicator) retire() error {
	for ; c.finished < c.started && c.flights[c.finished%window].queued; c.finished++ {
		if done, err := (native.Point{Event: c.flights[c.finished%window].done}).Done(); !done {
			return err
		}
		c.oldestSince = time.Now()
	}
	return nil
}

// settle waits until NCCL has dealt with a call that returned err.
func (c *Communicator) settle(err error) error {
	for start := time.Now(); errors.Is(err, native.ErrInProgress); err = c.locked(c.handle.State) {
		native.Pause(start)
	}
	return c.fail(err)
}

// locked makes calls into NCCL, unless the watchdog may have aborted it.
func (c *Communicator) locked(calls func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.Err(); err != nil {
		return err
	}
	return calls()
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
	close(c.closing)
	select {
	case <-c.closed:
	case <-time.After(closeLimit):
	}
}
