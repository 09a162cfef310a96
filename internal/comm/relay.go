package comm

import (
	"context"
	"sync"
	"time"
)

// Carrier moves a group's data in place of its links.
type Carrier interface {
	// Carry runs a collective that has data, and on which all ranks agree.
	// It returns soon after the group has ended.
	Carry(*Request) error
	Close()
}

// relay is the queue of a group that has a Carrier. For each request the ranks
// first exchange headers over the links, since a carrier would meet a mismatch
// with a hang or wrong numbers.
type relay struct {
	comm         *Comm
	carrier      Carrier
	announcement Request
	kicks        chan struct{}
	stopped      chan struct{}

	mu    sync.Mutex
	queue []*Request
}

// startRelay is a collective, which still runs over the links.
func (c *Comm) startRelay(ctx context.Context) error {
	carrier, err := c.job.newCarrier(ctx, c)
	if err != nil {
		return err
	}
	c.relay = &relay{
		comm: c, carrier: carrier, announcement: Request{Kind: Barrier, finished: make(chan struct{}, 1)},
		kicks: make(chan struct{}, 1), stopped: make(chan struct{}),
	}
	go c.relay.run()
	return nil
}

// enqueue appends r, unless the group has ended.
func (y *relay) enqueue(r *Request) bool {
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.comm.Err() != nil {
		return false
	}
	y.queue = append(y.queue, r)
	nudge(y.kicks)
	return true
}

func (y *relay) run() {
	defer close(y.stopped)
	var batch []*Request
	for ended := false; !ended; {
		select {
		case <-y.kicks:
		case <-y.comm.Done():
			ended = true
		}
		y.mu.Lock()
		batch, y.queue = y.queue, batch[:0]
		y.mu.Unlock()
		for _, r := range batch {
			r.Began = time.Now()
			err := y.carry(r)
			r.finish(time.Now(), err)
		}
		clear(batch)
	}
}

func (y *relay) carry(r *Request) error {
	c, announcement := y.comm, &y.announcement
	announcement.announces, announcement.Label = r, r.Label
	announcement.pending.Store(true)
	if !c.engine.enqueue(announcement) {
		return c.Err()
	}
	c.engine.wait(context.Background(), announcement)
	if announcement.err != nil || len(r.Data) == 0 {
		return announcement.err
	}
	if err := y.carrier.Carry(r); err != nil {
		c.Abort(err)
		return c.Err()
	}
	return nil
}

// close frees the carrier. The group must have ended.
func (y *relay) close() {
	<-y.stopped
	y.carrier.Close()
}
