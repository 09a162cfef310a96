package comm

import (
	"context"
	"net"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/route"
	"github.com/lockstep/lockstep/internal/comm/shm"
	"github.com/lockstep/lockstep/internal/comm/tcp"
	"github.com/lockstep/lockstep/internal/comm/wire"
	"github.com/lockstep/lockstep/internal/kernels/cores"
)

// newComm links this rank to its neighbours among the members. Even with an error it returns a Comm, to be closed.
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
	topology := route.NewTopology(c.Hosts())
	peers := newPeers(topology, c.rank, members)
	if err := c.link(ctx, topology, peers, poller); err != nil {
		for _, p := range peers {
			if p.link != nil {
				_ = p.link.Close()
			}
		}
		poller.Close()
		return c, err
	}
	c.engine = &engine{
		life: c.life, mesh: j.mesh, poller: poller, crowded: j.crowded, group: id, whole: parent == nil,
		exchange: newExchange(topology, c.rank, members, peers), stall: stall{group: c.group},
		stopped: make(chan struct{}), kicks: make(chan struct{}, 1),
	}
	j.mu.Lock()
	j.groups[id] = c.group
	j.mu.Unlock()
	cores.Reserve(procsPerEngine)
	go c.engine.run()
	if j.backend == NCCL {
		return c, c.startCarrier(ctx)
	}
	return c, nil
}

func (c *Comm) link(ctx context.Context, topology *route.Topology, peers []*peer, poller *link.Poller) error {
	j := c.job
	var neighbours []int
	inCell := 0
	for _, p := range peers {
		neighbours = append(neighbours, p.jobRank)
		if topology.SameCell(c.rank, p.rank) {
			inCell++
		}
	}
	if err := j.mesh.Watch(ctx, neighbours); err != nil {
		return err
	}
	// Within one host the MPI library has shared memory of its own, and a user who asks for it should get it.
	allByMPI := j.mpi != nil && slices.Max(c.Hosts()) == 0
	return eachPeer(ctx, peers, func(ctx context.Context, p *peer) (err error) {
		sameCell, size := topology.SameCell(c.rank, p.rank), betweenCells
		if sameCell {
			size = bufferSize(inCell)
		}
		switch {
		case j.mesh.SharesMemory(p.jobRank) && !allByMPI:
			p.mapsMemory = sameCell
			err = c.setUp(ctx, p, "rings", func(conn *wire.Conn) (err error) {
				defer conn.Close()
				p.link, err = shm.NewLink(conn.Conn.(*net.UnixConn), j.rank < p.jobRank, size/2) // it has a ring for each stream
				return err
			})
		case j.mpi != nil:
			err = c.setUp(ctx, p, "mpi", func(conn *wire.Conn) (err error) {
				p.link, err = j.mpi.Link(conn, p.jobRank, size)
				return err
			})
		default:
			p.link, err = c.linkSockets(ctx, p, size, poller)
		}
		if err == nil {
			p.scatter, p.gather = p.link.Streams()
		}
		return err
	})
}

// betweenCells is the buffer of a link to another cell. Of a rank's such links only a few carry much.
const betweenCells = 256 << 10

// bufferSize divides a budget among the peers of a cell, in powers of two.
func bufferSize(peers int) int {
	const budget, least = 512 << 10, 64 << 10
	size := budget
	for size > least && size*peers > budget {
		size /= 2
	}
	return size
}

// setUp hands use a new connection to p, and breaks it if the group or ctx ends before use returns.
func (c *Comm) setUp(ctx context.Context, p *peer, purpose string, use func(*wire.Conn) error) error {
	conn, err := c.job.mesh.Connect(ctx, p.jobRank, c.id+"/"+purpose)
	if err != nil {
		return err
	}
	interrupt := func() { _ = conn.Close() }
	defer context.AfterFunc(ctx, interrupt)()
	defer context.AfterFunc(c.life, interrupt)()
	return use(conn)
}

func (c *Comm) linkSockets(ctx context.Context, p *peer, size int, poller *link.Poller) (link.Link, error) {
	mesh := c.job.mesh
	scatter, err := mesh.Connect(ctx, p.jobRank, c.id+"/scatter")
	if err != nil {
		return nil, err
	}
	gather, err := mesh.Connect(ctx, p.jobRank, c.id+"/gather")
	if err != nil {
		_ = scatter.Close()
		return nil, err
	}
	// A rank that is stopped or cut off also leaves a record unfinished, so heartbeats get to name it first.
	return tcp.NewLink(scatter, gather, size, mesh.Patience()*3/2, poller.Wake)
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
	// An island is the ranks that share memory with each other, or a rank that offers none.
	type island struct {
		host string
		user int
	}
	islands, loners := map[island]bool{}, 0
	for _, rank := range members {
		if member := &j.roster[rank]; member.Socket != "" {
			islands[island{member.Host, member.User}] = true
		} else {
			loners++
		}
	}
	switch len(islands) + loners {
	case 1:
		return "shm"
	case len(members):
		return "tcp"
	}
	return "shm+tcp"
}
