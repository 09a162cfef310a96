package distribute

import (
	"math"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

const largestFloat16 = 65504

// checks returns, for each parameter, what sets a flag for each of its parts. A
// bad gradient must be found before the average hides whose it was.
func (d *draft) checks() map[*Param][]node {
	checks, flag := map[*Param][]node{}, 0
	for _, b := range d.allBuckets() {
		for s := range segments(b.Params, b.Lo, b.Hi) {
			checks[s.Param] = append(checks[s.Param], d.check(s, b, flag)...)
			flag++
		}
	}
	return checks
}

// check sets a flag whose magnitude is past bound, or NaN, if an element is past limit.
//
// The largest magnitude says so exactly, but takes two passes. Where the limit is
// huge one pass does: Σ x·c, with c = 2·largest/limit, overflows at any x past the
// limit, since no finite sum before it can cancel more than half of that term. It
// may also overflow when a hundred million smaller x, of 1e10 or more, add up.
func (d *draft) check(s segment, b *Bucket, flag int) []node {
	if !d.CheckFinite {
		return nil
	}
	in, gradient := program.NewMap(), d.gradientOf(s)
	x, to, limit := in.Load(gradient), scalar(d.Flags, flag).Expand(gradient.Shape), d.limit(s.Param)
	switch {
	case d.checksExactly(s.Param):
		in.Yield(to, in.Apply(prim.Abs, x), program.ReduceMax)
	case limit == d.largest(): // x·0 is NaN for NaN and the infinities
		in.Yield(to, in.Apply(prim.Mul, x, in.Const(0)), program.ReduceSum)
	default:
		in.Yield(to, in.Apply(prim.Mul, x, in.Const(2*(d.largest()/limit))), program.ReduceSum)
	}
	return tag{checking, program.Sync, s.Name, b, s.Param}.on(in)
}

func (l *Layout) checksExactly(p *Param) bool {
	return p.ByRows() || !p.Ignored && l.Scopes[p.Scope()].Size > 1 && (l.Wire == prim.Float16 || l.LowRank > 0)
}

// bound returns the largest magnitude of a flag that is not raised.
func (l *Layout) bound(p *Param) float64 {
	if l.checksExactly(p) {
		return l.limit(p)
	}
	return l.largest()
}

func (l *Layout) largest() float64 {
	if l.DType == prim.Float32 {
		return math.MaxFloat32
	}
	return math.MaxFloat64
}

// limit returns the largest magnitude that a rank's gradient may have if nothing
// that the step makes from it is to overflow. Only a run that has diverged comes near.
func (l *Layout) limit(p *Param) float64 {
	largest := l.largest()
	// Momentum and error feedback add a gradient up over many steps.
	const steps = 1024
	limit := largest
	unclipped := l.Optimizer && (l.ClipNorm == 0 || p.Ignored)
	switch {
	case unclipped && l.Squares: // an infinite second moment would freeze the weight for good
		limit = math.Sqrt(largest) / 2
	case unclipped && l.Moments > 0:
		limit = largest / steps
	}
	ranks := float64(l.Scopes[p.Scope()].Size)
	if p.Ignored || ranks == 1 {
		return limit
	}
	limit = min(limit, largest/(2*ranks)) // the sum comes before the division
	switch {
	case p.ByRows():
	case l.Wire == prim.Float16:
		limit = min(limit, largestFloat16)
	case l.Wire == prim.BFloat16:
		limit = min(limit, math.MaxFloat32/(2*ranks))
	}
	if l.LowRank > 0 { // sums of squares over whole matrices, of which none may fail once the residuals have changed
		limit = min(limit, math.Sqrt(largest/float64(l.flat.gradients.Len))/steps)
	}
	return limit
}

// judge turns each flag into 0, or NaN if it is past its bound. It then makes the
// scale 1 on all ranks, or NaN on all if any flag of any rank is.
func (d *draft) judge() (nodes []node) {
	t, scale := tag{role: judging, phase: program.Sync, label: "finite check"}, scalar(d.Verdict, VerdictScale)
	if !d.CheckFinite {
		return t.on(program.Fill(scale, 1))
	}
	mode := program.Overwrite
	for start, end := 0, 0; start < len(d.Flagged); start, mode = end, program.Add {
		bound := d.bound(d.Flagged[start])
		for end < len(d.Flagged) && d.bound(d.Flagged[end]) == bound {
			end++
		}
		in, flags := program.NewMap(), program.Contiguous(d.Flags, start, end-start)
		raised := in.Apply(prim.Div, in.Const(0), in.Apply(prim.LessEq, in.Apply(prim.Abs, in.Load(flags)), in.Const(bound))) // 0/0 if it is not
		in.Yield(flags, raised, program.NoReduce).Yield(scale.With(mode).Expand(flags.Shape), raised, program.ReduceSum)
		nodes = append(nodes, t.on(in)...)
	}
	nodes = append(nodes, t.on(program.Exchange(&program.Collective{Scope: program.World, Name: t.label}, scale))...)
	in := program.NewMap()
	return append(nodes, t.on(in.Yield(scale, in.Apply(prim.Add, in.Load(scale), in.Const(1)), program.NoReduce))...)
}
