package schedule

import (
	"github.com/lockstep/lockstep/internal/cost"
	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// negligible is the share of a step that is not worth another collective.
const negligible = 0.002

// Gradient is one parameter's gradient: its size on the wire, and how far into
// the step it is complete.
type Gradient struct {
	Bytes int
	Ready float64
	Scope program.Scope
}

// Backward is what automatic bucketing knows of a step.
type Backward struct {
	// Gradients are in the order that they become ready.
	Gradients []Gradient
	// End is when the backward pass ends.
	End   float64
	Links [program.ScopeCount]cost.Link
	// AfterPerByte is the compute that each byte still needs once it has
	// landed: the optimizer's update, if that is in the plan.
	AfterPerByte float64
	// MaxBytes, if not zero, closes a group that has reached it.
	MaxBytes int
}

// Merge returns how many consecutive gradients each collective should carry.
// One joins the next unless sending it alone would finish both sooner, by more
// than the latency of the extra collective and a negligible share of the step.
func (b Backward) Merge() (counts []int) {
	var open Gradient
	free := 0.0 // when the link has sent the closed groups
	for _, g := range b.Gradients {
		link := b.Links[g.Scope]
		if len(counts) > 0 {
			alone := max(free, open.Ready) + b.Links[open.Scope].Time(program.AllReduce, open.Bytes)
			apart := max(alone, g.Ready) + link.Time(program.AllReduce, g.Bytes)
			merged := max(free, g.Ready) + link.Time(program.AllReduce, open.Bytes+g.Bytes)
			if g.Scope == open.Scope && merged <= apart+max(link.Latency, negligible*b.End) && (b.MaxBytes == 0 || open.Bytes < b.MaxBytes) {
				open.Bytes, open.Ready = open.Bytes+g.Bytes, g.Ready
				counts[len(counts)-1]++
				continue
			}
			free = alone
		}
		open, counts = g, append(counts, 1)
	}
	return counts
}

// Piece returns the size to cut groups into, or 0 to leave them whole. Pieces
// let one be updated while the next is on the wire, at a latency apiece.
func (b Backward) Piece(counts []int) int {
	const smallest = 128 << 10
	best, bestTime := 0, b.finish(counts, 0)
	for piece := 64 << 20; piece >= smallest; piece /= 2 {
		if time := b.finish(counts, piece); time < (1-negligible)*bestTime {
			best, bestTime = piece, time
		}
	}
	return best
}

// finish predicts when the last piece has landed and been dealt with.
func (b Backward) finish(counts []int, piece int) float64 {
	type landing struct{ at, after float64 }
	var landings []landing
	free, compute, rest := 0.0, b.End, b.Gradients
	for _, count := range counts {
		last, bytes := rest[count-1], 0
		for _, g := range rest[:count] {
			bytes += g.Bytes
		}
		rest = rest[count:]
		pieces, link := 1, b.Links[last.Scope]
		if piece > 0 {
			pieces = prim.CeilDiv(bytes, piece)
		}
		for range pieces {
			time := link.Time(program.AllReduce, bytes/pieces)
			free, compute = max(free, last.Ready)+time, compute+link.Busy*time
			landings = append(landings, landing{free, b.AfterPerByte * float64(bytes/pieces)})
		}
	}
	for _, l := range landings {
		compute = max(compute, l.at) + l.after
	}
	return compute
}
