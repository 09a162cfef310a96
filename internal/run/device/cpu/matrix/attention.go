package matrix

import (
	"github.com/lockstep/lockstep/internal/kernels/vec"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// attention is the forward kernel.
type attention[T vec.Float] struct {
	heads[T]
	packedValues, weights section
}

func newAttentionForward[T vec.Float](h heads[T]) *attention[T] {
	k := &attention[T]{heads: h}
	k.packedValues = k.scratch.add(h.engine.PanelBytes(k.keys, k.valueDepth))
	k.weights = k.scratch.add(k.group * k.pitch)
	// A part packs the keys and values anew, which a few groups of queries repay.
	k.parts = max(1, min(prim.CeilDiv(h.pool.Threads(), h.count), h.queries/(4*h.group)))
	return k
}

func (k *attention[T]) Launch(step *program.Step) {
	k.begin(step)
	k.run(k.count*k.parts, int(k.scratch), k)
	k.memory = nil
}

func (k *attention[T]) Do(task, worker int) {
	head, part := task/k.parts, task%k.parts
	w := k.start(head, worker)
	values := k.engine.InPlace(k.input(2, head), k.valueDepth)
	if k.queries > k.group || k.valueDepth%k.engine.Lanes() != 0 {
		values = k.pack(k.packedValues.of(w.scratch), k.input(2, head), w.seen, k.valueDepth)
	}
	p := k.rowsIn(k.weights, w.scratch)
	// Parts take turns, since under a causal mask later queries cost more.
	for first := part * k.group; first < k.queries; first += k.parts * k.group {
		group := span{first, min(first+k.group, k.queries)}
		reach := k.reach(&w, group)
		k.weigh(&w, p, group, reach)
		k.drawDropout(&w, group, reach)
		k.drop(&w, p, group.len(), reach)
		k.multiply(&w, k.output(0, head).From(first, 0), p, group.len(), reach, values)
	}
}
