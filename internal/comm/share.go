package comm

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/lockstep/lockstep/internal/comm/shm"
	"github.com/lockstep/lockstep/internal/comm/wire"
	"github.com/lockstep/lockstep/internal/kernels/pages"
)

// share is a buffer of this rank's that peers on this host have mapped, with its counterparts.
type share struct {
	id     uint32
	buffer *shm.Buffer
	views  [][]byte // by peer
}

type shareTable []*share

// find returns the share that holds data, or 0.
func (t shareTable) find(data []byte) (id uint32, offset uint64) {
	for _, s := range t {
		own := s.buffer.Bytes()
		if overlap(data, own) && address(data) >= address(own) {
			if start := int(address(data) - address(own)); len(data) <= len(own)-start {
				return s.id, uint64(start)
			}
		}
	}
	return 0, 0
}

// view returns the memory of a peer's that h describes, or nil if there is none such.
func (t shareTable) view(peer int, h *header) []byte {
	for _, s := range t {
		if size := uint64(len(s.views[peer])); s.id == h.share && h.offset <= size && h.bytes <= size-h.offset {
			return s.views[peer][h.offset : h.offset+h.bytes]
		}
	}
	return nil
}

// Share is a collective that returns size bytes of zeroed, page-aligned memory.
// Ranks on one host reduce data that lies in it with no staging copy. Sizes may
// differ between ranks.
//
// release waits for requests that use buf, and turns buf into ordinary memory with
// the same contents, as Close does. All ranks call it between the same two
// collectives, or at least stop using their buffers in collectives by then.
func (c *Comm) Share(ctx context.Context, size int) (buf []byte, release func(), err error) {
	if size < 0 {
		return nil, nil, fmt.Errorf("cannot share %d bytes", size)
	}
	_, id, err := c.beginSetup(ctx, "Share", 0)
	if err != nil {
		return nil, nil, err
	}
	var s *share
	if c.engine != nil && slices.ContainsFunc(c.engine.exchange.peers, func(p *peer) bool { return p.mapsMemory }) {
		s, err = c.openShare(ctx, id, size)
	}
	if err := c.endSetup(ctx, "Share", err); err != nil {
		if s != nil {
			c.release(s)
		}
		return nil, nil, err
	}
	if s == nil {
		return pages.Alloc(size), func() {}, nil
	}
	return s.buffer.Bytes()[:size:size], sync.OnceFunc(func() { c.release(s) }), nil
}

func (c *Comm) openShare(ctx context.Context, id uint32, size int) (*share, error) {
	buffer, file, err := shm.NewBuffer(size)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	s := &share{id: id, buffer: buffer, views: make([][]byte, len(c.engine.exchange.peers))}
	err = eachPeer(ctx, c.engine.exchange.peers, func(ctx context.Context, p *peer) error {
		if !p.mapsMemory {
			return nil
		}
		return c.setUp(ctx, p, fmt.Sprint("share/", id), func(conn *wire.Conn) (err error) {
			defer conn.Close()
			s.views[p.index], err = shm.SwapBuffers(conn.Conn.(*net.UnixConn), file)
			return err
		})
	})
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	c.engine.exchange.shares = append(c.engine.exchange.shares, s)
	return s, err
}

// release frees s once no unfinished request uses it.
func (c *Comm) release(s *share) {
	e := c.engine
	e.mu.Lock()
	for e.uses(s) {
		e.mu.Unlock()
		time.Sleep(time.Millisecond)
		e.mu.Lock()
	}
	defer e.mu.Unlock()
	if at := slices.Index(e.exchange.shares, s); at >= 0 {
		e.exchange.shares = slices.Delete(e.exchange.shares, at, at+1)
		for _, view := range s.views {
			shm.Unmap(view)
		}
		s.buffer.Release()
	}
}

func (c *Comm) releaseAll() {
	c.engine.mu.Lock()
	shares := slices.Clone(c.engine.exchange.shares)
	c.engine.mu.Unlock()
	for _, s := range shares {
		c.release(s)
	}
}

// uses reports whether an unfinished request involves s, on this rank or a peer. The caller holds mu.
func (e *engine) uses(s *share) bool {
	for seq := e.exchange.retired; seq < e.exchange.admitted; seq++ {
		slot := e.exchange.slot(seq)
		for peer, mapped := range slot.mapped {
			if overlap(mapped, s.views[peer]) {
				return true
			}
		}
		if overlap(slot.request.Data, s.buffer.Bytes()) || overlap(slot.request.Own, s.buffer.Bytes()) {
			return true
		}
	}
	e.queueMu.Lock()
	defer e.queueMu.Unlock()
	for r := e.first; r != nil; r = r.next {
		if overlap(r.Data, s.buffer.Bytes()) {
			return true
		}
	}
	return false
}
