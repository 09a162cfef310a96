package schedule

import (
	"math"

	"github.com/lockstep/lockstep/internal/compile/cost"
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

// Slowest is how many times longer than measured compute may take before a plan
// loses overlap. Instructions are timed alone and at their best, while a step
// shares its core with the network and waits for the slowest rank.
const Slowest = 2.25

// course follows the link through a backward pass at one pace of compute.
type course struct {
	pace float64
	// free is when the link has sent the closed groups. prompt is when it would
	// have sent the open one too, had no gradient waited for a later one.
	free, prompt float64
}

// Merge returns how many consecutive gradients each collective should carry.
// One joins the group before it unless, at some pace of compute, the link would
// then lag by more than is tolerated. The lag is that of all merges so far, or
// many small ones would add up to any delay.
func (b Backward) Merge() (counts []int) {
	var open Gradient
	courses := []course{{pace: 1}, {pace: math.Sqrt(Slowest)}, {pace: Slowest}}
	tolerated := b.toleratedLag()
	for _, g := range b.Gradients {
		link := b.Links[g.Scope]
		joins := len(counts) > 0 && g.Scope == open.Scope && (b.MaxBytes == 0 || open.Bytes < b.MaxBytes)
		for i := range courses {
			c := &courses[i]
			c.prompt = max(c.prompt, c.pace*g.Ready) + link.Time(program.AllReduce, g.Bytes)
			merged := max(c.free, c.pace*g.Ready) + link.Time(program.AllReduce, open.Bytes+g.Bytes)
			joins = joins && merged <= c.prompt+max(link.Latency, tolerated)
		}
		for i := range courses {
			if c := &courses[i]; joins {
				c.prompt -= link.Latency
			} else if len(counts) > 0 {
				c.free = max(c.free, c.pace*open.Ready) + b.Links[open.Scope].Time(program.AllReduce, open.Bytes)
			}
		}
		if joins {
			open.Bytes, open.Ready = open.Bytes+g.Bytes, g.Ready
			counts[len(counts)-1]++
		} else {
			open, counts = g, append(counts, 1)
		}
	}
	return counts
}

// toleratedLag weighs lag against latency. Groups that lag by d cut a time T
// on the wire into T/d collectives, and d + latency·T/d is least at √(latency·T).
func (b Backward) toleratedLag() float64 {
	var latency, wire float64
	for _, g := range b.Gradients {
		link := b.Links[g.Scope]
		latency, wire = max(latency, link.Latency), wire+link.PerByte*float64(g.Bytes)
	}
	return max(negligible*b.End, math.Sqrt(latency*min(wire, b.End)))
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
