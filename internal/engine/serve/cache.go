package serve

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/front/layer"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// past gives a graph of a few tokens the keys and values of those before them.
//
// With 5 tokens in the cache, a graph of one token runs so: Rotary reads the
// position 5 from a port; each causal Attention writes its key and value to row 5
// of two caches, by a cut that the executor has moved by 5; and its query sees the
// rows 0 to 5. The graphs of one model ask for their caches in one order, so they
// share the ports.
type past struct {
	caches    *[]*ir.Port
	class     program.Class
	capacity  int
	slot      int
	positions *ir.Port

	written []*ir.Node
	err     error
}

func (p *past) Positions(b *layer.Builder, length int) *ir.Node {
	if length != p.positions.Shape[0] {
		p.err = cmp.Or(p.err, fmt.Errorf("the model numbers %d positions in a graph of %d tokens", length, p.positions.Shape[0]))
		return b.Input(ir.NewPort("positions", prim.Int64, length))
	}
	return b.Input(p.positions)
}

func (p *past) Extend(b *layer.Builder, x *ir.Node) (whole, before *ir.Node) {
	i, shape := len(p.written), ir.Resized(x.Shape, 2, p.capacity)
	if i == len(*p.caches) {
		port := ir.NewPort(fmt.Sprint("cache ", i), x.DType, shape...)
		port.Buffer.Class = p.class
		*p.caches = append(*p.caches, port)
	}
	before = b.Range(b.Convert(b.Input(p.positions), x.DType), 0, 0, 1)
	if cache := (*p.caches)[i]; !slices.Equal(cache.Shape, shape) || x.Shape[2] != p.positions.Shape[0] {
		p.err = cmp.Or(p.err, fmt.Errorf("a causal attention has keys or values of the shape %v in a graph of %d tokens; "+
			"they must have one position for each token, and differ in nothing else between lengths", x.Shape, p.positions.Shape[0]))
		return x, before
	}
	p.written = append(p.written, b.Write((*p.caches)[i], x, ir.Cut{Axis: 2, Step: 1, Slot: p.slot}))
	return p.written[i], before
}

// keepWrites stores one element of each cache, so that the writes are not dropped
// from a program whose logits nobody wants. It returns the ports that take them.
func (p *past) keepWrites(b *ir.Builder) (ports []*ir.Port) {
	for _, whole := range p.written {
		port := ir.NewPort("a cache's first element", whole.DType, 1)
		b.Store(port, b.Range(b.Reshape(whole, whole.Count()), 0, 0, 1))
		ports = append(ports, port)
	}
	return ports
}

// hold makes a sequence's cache the one that the worker's programs use. A device
// with memory of its own keeps it until another sequence comes.
func (w *worker) hold(s *Sequence) error {
	if w.holds == s {
		return nil
	}
	err, inPlace := w.evict(), w.executor.Device.Traits().HostMemory
	for _, cache := range s.caches {
		if inPlace {
			err = cmp.Or(err, w.executor.Bind(cache.buffer, cache.memory))
		} else {
			err = cmp.Or(err, w.executor.Write(cache.buffer, 0, cache.memory))
		}
	}
	if err == nil && !inPlace {
		w.holds = s
	}
	return err
}

func (w *worker) evict() (err error) {
	if w.holds != nil {
		for _, cache := range w.holds.caches {
			err = cmp.Or(err, w.executor.Read(cache.memory, cache.buffer, 0))
		}
	}
	w.holds = nil
	return err
}
