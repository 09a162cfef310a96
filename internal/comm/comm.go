// Package comm runs collectives between the ranks of a job. Package allreduce
// is its public face; docs/collectives.md describes the algorithms.
package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/kernels/cores"
	"github.com/lockstep/lockstep/internal/prim"
)

// Comm is a group of ranks with one ordered queue of collectives. Its methods
// may be called from any goroutine, but all ranks must start the same
// collectives in the same order.
type Comm struct {
	*group
	machine uint32 // whose collectives these are, or 0 for the program's own
}

// group is what the views of ForMachine have in common.
type group struct {
	job       *job
	parent    *Comm
	id        string // the same on all its ranks, and unique in the job
	rank      int
	members   []int // job ranks, by rank
	transport string
	engine    *engine       // nil in a group of one
	carried   *carrierQueue // nil unless a Carrier moves the data

	life context.Context
	end  context.CancelCauseFunc

	mu        sync.Mutex
	setups    uint32 // calls of Share and Split so far
	machines  uint32 // calls of ForMachine so far
	children  []*Comm
	counters  []*atomic.Uint64 // of each Progress
	closeOnce sync.Once
}

// Handle lets package allreduce define a type that hides a Comm from users but not from this module.
type Handle struct{ comm *Comm }

// NewHandle wraps c.
func NewHandle(c *Comm) *Handle { return &Handle{c} }

// Comm returns what h wraps.
func (h *Handle) Comm() *Comm { return h.comm }

// ForMachine returns the same group under a new machine number, which every
// collective started through it carries. A collective of one machine that meets
// another's is a mismatch. All ranks must make their machines in the same order.
func (c *Comm) ForMachine() *Comm {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.machines++
	return &Comm{c.group, c.machines}
}

// Machine returns the number that ForMachine gave, from 1, or else 0. Subgroups inherit it.
func (c *Comm) Machine() int { return int(c.machine) }

// Hosts returns the host of each rank. Hosts are numbered from 0, in the order of their first ranks.
func (c *Comm) Hosts() []int { return c.job.hostsOf(c.members) }

// Rank returns this process's number in the group.
func (c *Comm) Rank() int { return c.rank }

// WorldSize returns the number of ranks in the group.
func (c *Comm) WorldSize() int { return len(c.members) }

// LocalRank returns this process's number among the whole job's ranks on this host.
func (c *Comm) LocalRank() int { return c.job.localRank }

// LocalWorldSize returns the number of the whole job's ranks on this host.
func (c *Comm) LocalWorldSize() int { return c.job.localWorld }

// Sharers counts the whole job's ranks that draw on this one's cores and CPU quota.
func (c *Comm) Sharers() cores.Sharers { return c.job.sharers }

// Transport returns "none", "shm", "tcp", "shm+tcp", "mpi" or "nccl", the same on all ranks.
func (c *Comm) Transport() string { return c.transport }

// Start queues r and returns at once. Wait reports any error.
func (c *Comm) Start(r *Request) {
	if c.submit(r) {
		c.engine.kick()
	}
}

// Do is Start and Wait, without waking another thread in between.
func (c *Comm) Do(ctx context.Context, r *Request) error {
	c.Check(ctx)
	c.submit(r)
	return c.Wait(ctx, r)
}

// Check aborts the group if ctx has ended. A rank that merely skipped a
// collective would pair its next one with the wrong call on the other ranks.
func (c *Comm) Check(ctx context.Context) {
	if ctx.Err() == nil {
		return
	}
	cause := context.Cause(ctx)
	if !errors.Is(cause, ctx.Err()) {
		cause = fmt.Errorf("%w: %w", ctx.Err(), cause)
	}
	c.Abort(cause)
}

// submit reports whether r was queued rather than finished on the spot.
func (c *Comm) submit(r *Request) bool {
	if r.pending.Swap(true) {
		c.Abort(fmt.Errorf("%v %q was started again before it had finished", r.Kind, r.Label))
		return false
	}
	if r.finished == nil {
		r.finished = make(chan struct{}, 1)
	}
	r.machine = c.machine
	err := r.validate(c.rank, len(c.members))
	if err == nil {
		if c.enqueue(r) {
			return true
		}
		err = c.Err()
		if err == nil {
			r.placeOwn(0, 1)
			copy(r.Own, r.Data)
		}
	}
	r.Began = time.Now()
	r.finish(r.Began, err)
	return false
}

// enqueue reports false in a group of one, or one that has ended.
func (c *Comm) enqueue(r *Request) bool {
	if c.carried != nil {
		return c.carried.enqueue(r)
	}
	return c.engine != nil && c.engine.enqueue(r)
}

// Wait blocks until r has finished. If ctx ends first, the group is aborted.
// Either way this process no longer touches r's memory.
func (c *Comm) Wait(ctx context.Context, r *Request) error {
	if !r.Done() && !c.engine.wait(ctx, r) {
		c.Check(ctx)
		c.engine.advance(false)
		c.engine.wait(context.Background(), r) // for a carrier to let go of it
	}
	return r.err
}

// Abort fails the job's groups on every rank, with an error that names this
// rank and cause. A cause that is a *fault.Error is passed on as it is.
func (c *Comm) Abort(cause error) {
	if c.life.Err() != nil {
		return
	}
	failure, ok := cause.(*fault.Error) //nolint:errorlint // a wrapped one has more to say than its own text
	if !ok {
		rank := c.members[c.rank]
		failure = fault.New(rank, fault.ErrAborted, "rank %d aborted the group: %w", rank, cause)
	}
	c.job.fail(failure)
}

// Err returns the error that ended the group, or nil. It never changes again.
func (c *Comm) Err() error {
	if c.life.Err() == nil {
		return nil
	}
	return context.Cause(c.life)
}

// Done is closed when the group fails or is closed.
func (c *Comm) Done() <-chan struct{} { return c.life.Done() }

// Departed returns an error that names a rank that has exited or closed its
// group, or nil. That alone fails no group, since the rank may have finished
// its work. Whoever waits for it by other means should pass the error to Abort.
func (c *Comm) Departed() error {
	if c.engine == nil {
		return nil
	}
	for _, rank := range c.members {
		if how, left := c.job.mesh.Left(rank); left {
			return fault.New(rank, fault.ErrPeerLost, "rank %d %s", rank, how)
		}
	}
	return nil
}

// Close fails unfinished requests, closes subgroups, releases shared buffers
// and frees everything else. Only with MPI and NCCL does it wait for other ranks.
func (c *Comm) Close() error {
	c.closeOnce.Do(func() {
		rank := c.members[c.rank]
		c.end(fault.New(rank, fault.ErrClosed, "rank %d has closed this group", rank))
		c.mu.Lock()
		children := slices.Clone(c.children)
		c.mu.Unlock()
		for _, child := range children {
			_ = child.Close()
		}
		if c.carried != nil {
			c.carried.close()
		}
		if c.engine != nil {
			c.job.mu.Lock()
			delete(c.job.groups, c.id)
			c.job.mu.Unlock()
			c.engine.close()
			c.releaseAll()
			cores.Reserve(-procsPerEngine)
		}
		if c.parent == nil {
			c.job.close()
			return
		}
		c.parent.mu.Lock()
		defer c.parent.mu.Unlock()
		c.parent.children = slices.DeleteFunc(c.parent.children, func(child *Comm) bool { return child.group == c.group })
	})
	return nil
}

// Closed reports whether Close has been called on the job's first group.
func (c *Comm) Closed() bool { return c.job.closed.Load() }

// Split is a collective that returns the subgroup of the ranks that gave the
// same color, in rank order. Its queue progresses independently. A failure in
// either group fails both, and errors name ranks as the whole job numbers them.
func (c *Comm) Split(ctx context.Context, color int) (*Comm, error) {
	colors, setup, err := c.beginSetup(ctx, "Split", int64(color))
	if err != nil {
		return nil, err
	}
	var members []int
	for rank, theirs := range colors {
		if theirs == int64(color) {
			members = append(members, c.members[rank])
		}
	}
	child, err := c.job.newComm(ctx, c, fmt.Sprintf("%s/%d.%d", c.id, setup, members[0]), members)
	if err := c.endSetup(ctx, "Split", err); err != nil {
		if child != nil {
			_ = child.Close()
		}
		return nil, err
	}
	return child, nil
}

// beginSetup opens a collective that makes connections. It returns every
// rank's value, and a number for the occasion.
func (c *Comm) beginSetup(ctx context.Context, label string, value int64) ([]int64, uint32, error) {
	c.mu.Lock()
	c.setups++
	setup := c.setups
	c.mu.Unlock()
	values := make([]int64, len(c.members))
	values[c.rank] = value
	return values, setup, c.Do(ctx, &Request{Kind: AllGather, Elem: Int64, Data: prim.Bytes(values), Label: label})
}

// endSetup shares the outcome, and keeps ranks from leaving while others still connect to them.
func (c *Comm) endSetup(ctx context.Context, label string, err error) error {
	if err != nil {
		c.Abort(err)
	}
	return c.Do(ctx, &Request{Kind: Barrier, Label: label})
}
