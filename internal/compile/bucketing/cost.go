package bucketing

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

const (
	// negligible is the share of a step that is not worth another collective.
	negligible = 0.002
	// slowest is how many times longer than measured compute may take before a plan
	// loses overlap. Instructions are timed alone and at their best, while a step
	// shares its core with the network and waits for the slowest rank.
	slowest = 2.25
)

// Cost cuts only where that keeps the link busier, by the measured times.
type Cost struct {
	// MaxBytes, if not zero, closes a subgraph that has reached it.
	MaxBytes int
	// Whole forbids sending a subgraph's gradients in pieces.
	Whole bool
}

// Cut implements Policy.
func (c Cost) Cut(b Backward) (Cuts, error) {
	merged := b.merge(c.MaxBytes)
	var cuts Cuts
	end := len(b.Layers)
	for _, m := range merged {
		cuts.Subgraphs = append(cuts.Subgraphs, b.span(end-m.layers, end))
		end -= m.layers
	}
	slices.Reverse(cuts.Subgraphs)
	if !c.Whole {
		cuts.Piece = b.piece(merged)
	}
	return cuts, nil
}

// load is the gradients of some consecutive layers. Each scope's take a collective of their own.
type load struct {
	layers int
	bytes  [program.ScopeCount]int
	ready  float64
}

func (l load) plus(other load) load {
	l.layers, l.ready = l.layers+other.layers, max(l.ready, other.ready)
	for scope, bytes := range other.bytes {
		l.bytes[scope] += bytes
	}
	return l
}

func (l load) total() (bytes int) {
	for _, part := range l.bytes {
		bytes += part
	}
	return bytes
}

// loads returns each layer's load, in the order of the backward pass.
func (b Backward) loads() []load {
	loads := make([]load, 0, len(b.Layers))
	for _, layer := range slices.Backward(b.Layers) {
		l := load{layers: 1}
		for _, i := range layer {
			g := b.Gradients[i]
			l.bytes[g.Scope] += g.Bytes
			l.ready = max(l.ready, g.Ready)
		}
		loads = append(loads, l)
	}
	return loads
}

// onWire returns how long a load takes to send.
func (b Backward) onWire(l load) (seconds float64) {
	for scope, bytes := range l.bytes {
		if bytes > 0 {
			seconds += b.Links[scope].Time(program.AllReduce, bytes)
		}
	}
	return seconds
}

// scenario follows the link through a backward pass at one pace of compute.
type scenario struct {
	pace float64
	// free is when the link has sent the closed subgraphs. eager is when it would
	// have sent the open one too, had no layer waited for a later one.
	free, eager float64
}

// merge joins layers into subgraphs, from the output backwards.
//
// Sending every layer at once keeps the link busiest, but each collective costs
// a latency and some CPU time. So a layer joins the open subgraph unless the
// link would then finish later than it does with that eager sending, by more
// than is tolerated. Say that layers A to D are ready at 5, 10, 15 and 20 ms,
// and that each takes 12 ms on the wire:
//
//	layer  eager  merged into the open subgraph      choice
//	A      17                                        opens {A}
//	B      29     {A B}: from 10 to 34, too late     closes {A} at 17, opens {B}
//	C      41     {B C}: from 17 to 41               joins
//	D      53     {B C D}: from 20 to 56, too late   closes {B C} at 41, opens {D}
//
// C joins for nothing, since B was queueing behind A anyway. The lag is always
// measured against eager sending, not against the last choice, or many small
// lags would add up to any delay. A layer must pass this test with compute at
// its measured pace and at two slower ones: at half the pace, C is ready only
// after the link has gone idle.
func (b Backward) merge(maxBytes int) (merged []load) {
	scenarios := []scenario{{pace: 1}, {pace: math.Sqrt(slowest)}, {pace: slowest}}
	loads := b.loads()
	tolerated := b.toleratedLag(loads)
	var open load
	for _, layer := range loads {
		both := open.plus(layer)
		joins := open.layers > 0 && (maxBytes == 0 || open.total() < maxBytes)
		for i := range scenarios {
			s := &scenarios[i]
			s.eager = max(s.eager, s.pace*layer.ready) + b.onWire(layer)
			joins = joins && max(s.free, s.pace*both.ready)+b.onWire(both) <= s.eager+tolerated
		}
		// A layer with nothing to send, such as a table that travels by rows, is not worth a cut.
		joins = joins || open.layers > 0 && open.total() == 0
		for i := range scenarios {
			s := &scenarios[i]
			if joins { // the latency that is saved must not count as room for more lag
				s.eager -= b.onWire(open) + b.onWire(layer) - b.onWire(both)
			} else {
				s.free = max(s.free, s.pace*open.ready) + b.onWire(open)
			}
		}
		if joins {
			open, merged[len(merged)-1] = both, both
		} else {
			open, merged = layer, append(merged, layer)
		}
	}
	return merged
}

// toleratedLag weighs lag against latency. Subgraphs that lag by d cut a time T
// on the wire into T/d collectives, and d + latency·T/d is least at √(latency·T).
func (b Backward) toleratedLag(loads []load) float64 {
	var latency, wire float64
	for _, l := range loads {
		for scope, bytes := range l.bytes {
			if bytes > 0 {
				latency, wire = max(latency, b.Links[scope].Latency), wire+b.Links[scope].PerByte*float64(bytes)
			}
		}
	}
	return max(latency, negligible*b.End, math.Sqrt(latency*min(wire, b.End)))
}

// piece returns the size to cut subgraphs' gradients into, or 0 to leave them
// whole. Pieces let one be updated while the next is on the wire, at a latency apiece.
func (b Backward) piece(subgraphs []load) int {
	const smallest = 128 << 10
	best, bestTime := 0, b.finish(subgraphs, 0)
	for piece := 64 << 20; piece >= smallest; piece /= 2 {
		time := b.finish(subgraphs, piece)
		if time < (1-negligible)*bestTime {
			best, bestTime = piece, time
		}
	}
	return best
}

// finish predicts when the last piece has landed and been dealt with.
func (b Backward) finish(subgraphs []load, piece int) float64 {
	type landing struct{ at, after float64 }
	var landings []landing
	free, compute := 0.0, b.End
	for _, l := range subgraphs {
		for scope, bytes := range l.bytes {
			pieces, link := min(bytes, 1), b.Links[scope]
			if piece > 0 {
				pieces = prim.CeilDiv(bytes, piece)
			}
			for range pieces {
				time := link.Time(program.AllReduce, bytes/pieces)
				free, compute = max(free, l.ready)+time, compute+link.Busy*time
				landings = append(landings, landing{free, b.AfterPerByte * float64(bytes/pieces)})
			}
		}
	}
	for _, l := range landings {
		compute = max(compute, l.at) + l.after
	}
	return compute
}
