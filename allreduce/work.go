package allreduce

import (
	"context"
	"errors"
	"sync"

	"github.com/lockstep/lockstep/internal/comm"
)

// Work is a collective that has been started. It makes progress in the
// background. Its slices must be left alone until Wait returns, except by
// collectives started later on the same group, which see its result.
type Work struct {
	ctx     context.Context
	comm    *comm.Comm
	request comm.Request
	err     error // why it could not be started
}

// Wait blocks until the collective has finished, or the context that it was
// started with has ended. It may be called more than once, and in any order.
func (w *Work) Wait() error {
	if w.comm == nil {
		return w.err
	}
	return w.comm.Wait(w.ctx, &w.request)
}

// call is the arguments of a collective.
type call struct {
	kind comm.Kind
	op   Op
	elem comm.Elem
	root int
	data []byte // the whole array
	part []byte // this rank's part, in AllGather and ReduceScatter
	err  error
}

// requests keeps blocking calls from allocating.
var requests = sync.Pool{New: func() any { return new(comm.Request) }}

func (g *Group) usable() error {
	if g == nil || g.inner() == nil {
		return errors.New("the group is not set; get one from allreduce.Default or allreduce.Join")
	}
	return nil
}

func (c call) fill(g *Group, r *comm.Request) error {
	if c.err != nil {
		return c.err
	}
	r.Kind, r.Op, r.Elem, r.Root, r.Data, r.Own = c.kind, comm.Op(c.op), c.elem, c.root, c.data, c.part
	return g.usable()
}

func (c call) run(ctx context.Context, g *Group) error {
	r := requests.Get().(*comm.Request)
	err := c.fill(g, r)
	if err == nil {
		err = g.inner().Do(ctx, r)
	}
	r.Data, r.Own = nil, nil
	requests.Put(r)
	return err
}

func (c call) start(ctx context.Context, g *Group) *Work {
	w := &Work{ctx: ctx}
	if w.err = c.fill(g, &w.request); w.err == nil {
		w.comm = g.inner()
		w.comm.Check(ctx)
		w.comm.Start(&w.request)
	}
	return w
}
