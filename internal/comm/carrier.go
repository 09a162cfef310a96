package comm

import (
	"context"
	"errors"
	"sync"
	"time"
)

// ErrDeclined is what Carry returns, on all ranks together, to have the links carry a request after all.
var ErrDeclined = errors.New("the carrier has declined the collective")

// Carrier moves a group's data in place of its links.
type Carrier interface {
	// Carry runs a collective that has data, and on which all ranks agree.
	// It returns soon after the group has ended.
	Carry(*Request) error
	Close()
}

// carrierQueue is the queue of a group that has a Carrier. For each request the ranks
// first exchange headers over the links, since a carrier would meet a mismatch
// with a hang or wrong numbers.
type carrierQueue struct {
	comm               *Comm
	carrier            Carrier
	announcement, vote Request
	kicks              chan struct{}
	stopped            chan struct{}

	mu    sync.Mutex
	queue []*Request
}

// startCarrier is a collective, which still runs over the links.
func (c *Comm) startCarrier(ctx context.Context) error {
	carrier, err := c.job.newCarrier(ctx, c)
	if err != nil {
		return err
	}
	c.carried = &carrierQueue{
		comm: c, carrier: carrier, announcement: Request{Kind: Barrier, finished: make(chan struct{}, 1)},
		vote:  Request{Kind: AllReduce, Op: Min, Elem: Uint8, Data: make([]byte, 1), Label: "a vote", finished: make(chan struct{}, 1)},
		kicks: make(chan struct{}, 1), stopped: make(chan struct{}),
	}
	go c.carried.run()
	return nil
}

// enqueue appends r, unless the group has ended.
func (q *carrierQueue) enqueue(r *Request) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.comm.Err() != nil {
		return false
	}
	q.queue = append(q.queue, r)
	nudge(q.kicks)
	return true
}

func (q *carrierQueue) run() {
	defer close(q.stopped)
	var batch []*Request
	for ended := false; !ended; {
		select {
		case <-q.kicks:
		case <-q.comm.Done():
			ended = true
		}
		q.mu.Lock()
		batch, q.queue = q.queue, batch[:0]
		q.mu.Unlock()
		for _, r := range batch {
			r.Began = time.Now()
			err := q.carry(r)
			r.finish(time.Now(), err)
		}
		clear(batch)
	}
}

func (q *carrierQueue) carry(r *Request) error {
	c, announcement := q.comm, &q.announcement
	announcement.announces, announcement.Label = r, r.Label
	if err := q.overLinks(announcement); err != nil || len(r.Data) == 0 {
		return err
	}
	err := q.carrier.Carry(r)
	if errors.Is(err, ErrDeclined) {
		return q.overLinks(&Request{Kind: r.Kind, Op: r.Op, Elem: r.Elem, Root: r.Root, Data: r.Data, Own: r.Own, Label: r.Label, machine: r.machine, finished: make(chan struct{}, 1)})
	}
	if err != nil {
		c.Abort(err)
		return c.Err()
	}
	return nil
}

func (q *carrierQueue) overLinks(r *Request) error {
	r.pending.Store(true)
	if !q.comm.engine.enqueue(r) {
		return q.comm.Err()
	}
	q.comm.engine.wait(context.Background(), r)
	return r.err
}

// Unanimous is a collective over the links that reports whether all ranks say yes. Only Carry may call it.
func (c *Comm) Unanimous(yes bool) (bool, error) {
	vote := &c.carried.vote
	vote.Data[0] = 0
	if yes {
		vote.Data[0] = 1
	}
	err := c.carried.overLinks(vote)
	return vote.Data[0] == 1 && err == nil, err
}

// close frees the carrier. The group must have ended.
func (q *carrierQueue) close() {
	<-q.stopped
	q.carrier.Close()
}
