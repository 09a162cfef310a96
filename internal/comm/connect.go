package comm

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/shm"
	"github.com/lockstep/lockstep/internal/comm/tcp"
	"github.com/lockstep/lockstep/internal/kernels/cores"
)

// newComm links this rank to the other members. Even with an error it returns a Comm, to be closed.
func (j *job) newComm(ctx context.Context, parent *Comm, id string, members []int) (*Comm, error) {
	c := &Comm{group: &group{job: j, parent: parent, id: id, rank: slices.Index(members, j.rank), members: members, transport: j.transport(members)}}
	if parent == nil {
		c.life, c.end = context.WithCancelCause(j.life)
	} else {
		c.life, c.end = context.WithCancelCause(parent.life)
		c.machine = parent.machine
		parent.mu.Lock()
		parent.children = append(parent.children, c)
		parent.mu.Unlock()
	}
	if len(members) == 1 {
		return c, nil
	}
	poller, err := link.NewPoller()
	if err != nil {
		return c, err
	}
	// Each rank begins with its successor, so that all do not send to rank 0 at once.
	peers := make([]*peer, len(members)-1)
	for i := range peers {
		rank := (c.rank + 1 + i) % len(members)
		peers[i] = &peer{rank: rank, jobRank: members[rank], sharesMemory: j.shareMemory(j.rank, members[rank])}
	}
	if err := j.link(ctx, c, peers, poller); err != nil {
		for _, p := range peers {
			if p.link != nil {
				_ = p.link.Close()
			}
		}
		poller.Close()
		return c, err
	}
	for _, p := range peers {
		p.scatter, p.gather = p.link.Streams()
	}
	c.engine = &engine{
		life: c.life, mesh: j.mesh, poller: poller, crowded: j.crowded, whole: parent == nil, exchange: newExchange(c.rank, j.rank, peers),
		stopped: make(chan struct{}), kicks: make(chan struct{}, 1),
	}
	cores.Reserve(procsPerEngine)
	go c.engine.run()
	if j.backend == NCCL {
		return c, c.startRelay(ctx)
	}
	return c, nil
}

func (j *job) link(ctx context.Context, c *Comm, peers []*peer, poller *link.Poller) error {
	size := bufferSize(len(peers))
	return eachPeer(ctx, peers, func(ctx context.Context, p *peer) (err error) {
		switch {
		case j.mpi != nil:
			p.link, err = j.linkMPI(ctx, c.id, p, size)
		case p.sharesMemory:
			p.link, err = j.linkMemory(ctx, c.id, p, size)
		default:
			p.link, err = j.linkSockets(ctx, c.id, p, size, poller)
		}
		return err
	})
}

func (j *job) linkMPI(ctx context.Context, id string, p *peer, size int) (link.Link, error) {
	conn, err := j.mesh.Connect(ctx, p.jobRank, id+"/mpi")
	if err != nil {
		return nil, err
	}
	return j.mpi.Link(conn, p.jobRank, size)
}

// bufferSize divides a budget among the peers, in powers of two.
func bufferSize(peers int) int {
	const budget, least = 512 << 10, 64 << 10
	size := budget
	for size > least && size*peers > budget {
		size /= 2
	}
	return size
}

func (j *job) linkMemory(ctx context.Context, id string, p *peer, size int) (link.Link, error) {
	conn, err := j.mesh.ConnectLocal(ctx, p.jobRank, id+"/rings")
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return shm.NewLink(conn, j.rank < p.jobRank, size/2) // it has a ring for each stream
}

func (j *job) linkSockets(ctx context.Context, id string, p *peer, size int, poller *link.Poller) (link.Link, error) {
	scatter, err := j.mesh.Connect(ctx, p.jobRank, id+"/scatter")
	if err != nil {
		return nil, err
	}
	gather, err := j.mesh.Connect(ctx, p.jobRank, id+"/gather")
	if err != nil {
		_ = scatter.Close()
		return nil, err
	}
	return tcp.NewLink(scatter, gather, size, poller.Wake)
}

func eachPeer(ctx context.Context, peers []*peer, do func(context.Context, *peer) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, p := range peers {
		group.Go(func() error { return do(ctx, p) })
	}
	return group.Wait()
}

func (j *job) transport(members []int) string {
	if len(members) == 1 {
		return "none"
	}
	if j.backend == MPI || j.backend == NCCL {
		return string(j.backend)
	}
	var memory, sockets bool
	for i, a := range members {
		for _, b := range members[:i] {
			shared := j.shareMemory(a, b)
			memory, sockets = memory || shared, sockets || !shared
		}
	}
	switch {
	case memory && sockets:
		return "shm+tcp"
	case memory:
		return "shm"
	}
	return "tcp"
}
